//! The #HV doorbell page, through which a level with restricted injection gets its interrupts.

use core::num::NonZeroU8;
use core::sync::atomic::{AtomicU8, AtomicU16, Ordering::SeqCst};

const NMI: u16 = 1 << 8;
const MACHINE_CHECK: u16 = 1 << 9;

/// The start of the page.
#[derive(Default)]
#[repr(C)]
pub struct Doorbell {
    events: AtomicU16,
    no_eoi_required: AtomicU8,
}

/// What the host claims has happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Events {
    pub vector: Option<NonZeroU8>,
    pub nmi: bool,
    pub machine_check: bool,
}

impl Doorbell {
    /// # Safety
    ///
    /// `page` must stay a writable mapping of a whole page, accessed only through this type.
    pub unsafe fn new(page: *mut u8) -> &'static Self {
        // SAFETY: the caller's promise. Atomics allow for the host's writes.
        unsafe { &*page.cast() }
    }

    /// Whether the host has rung since the last [`Self::take`].
    pub fn is_pending(&self) -> bool {
        self.events.load(SeqCst) != 0
    }

    /// Empties the doorbell. The host sends no further #HV until then.
    pub fn take(&self) -> Events {
        let events = self.events.swap(0, SeqCst);
        Events {
            vector: NonZeroU8::new(events as u8),
            nmi: events & NMI != 0,
            machine_check: events & MACHINE_CHECK != 0,
        }
    }

    /// Ends the interrupt just taken. True if the APIC's EOI register must be written as well.
    #[must_use]
    pub fn end_interrupt(&self) -> bool {
        self.no_eoi_required.swap(0, SeqCst) & 1 == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taking_events_rearms_the_doorbell() {
        let doorbell = Doorbell {
            events: 0x8120.into(),
            no_eoi_required: 1.into(),
        };
        let events = doorbell.take();
        assert_eq!(events.vector, NonZeroU8::new(0x20));
        assert!(events.nmi && !events.machine_check);
        assert!(!doorbell.is_pending());
        assert!(!doorbell.end_interrupt());
        assert!(doorbell.end_interrupt());
    }
}
