//! Restartable sequences. A program's CPUs are the enclave's carriers.

use linux_raw_sys::general::{SI_KERNEL, SIGSEGV};

use crate::prelude::*;
use crate::signal::{Info, Signal};

const SIZE: u32 = 32;
const UNREGISTER: u32 = 1;

#[derive(Default)]
pub struct Rseq {
    /// With the signature that must come before an abort handler.
    area: Cell<Option<(Address, u32)>>,
    is_due: Cell<bool>,
}

impl Rseq {
    pub fn preempt(&self) {
        self.is_due.set(self.area.get().is_some());
    }

    pub fn is_due(&self) -> bool {
        self.is_due.get()
    }

    pub(super) fn inherit(&self, parent: &Self) {
        self.area.set(parent.area.get());
    }

    pub(super) fn clear(&self) {
        self.area.set(None);
    }
}

impl Task<'_> {
    pub fn sys_rseq(&self, area: Address, size: u32, flags: u32, signature: u32) -> Result {
        let rseq = &self.thread.rseq;
        match (flags, rseq.area.get()) {
            (0, None) if size >= SIZE && area.0.is_multiple_of(SIZE.into()) => {
                rseq.area.set(Some((area, signature)))
            }
            (0 | UNREGISTER, Some(old)) if old.0 == area => {
                require(old.1 == signature, EPERM)?;
                require(flags == UNREGISTER, EBUSY)?;
                self.put(area, &[0, u32::MAX])?;
                rseq.clear();
            }
            _ => return Err(EINVAL),
        }
        rseq.preempt();
        Ok(())
    }

    /// Aborts the sequence that the thread is in, and tells it which CPU it has.
    pub fn update_rseq(&self) {
        self.thread.rseq.is_due.set(false);
        let Some((area, signature)) = self.thread.rseq.area.get() else {
            return;
        };
        let update = || {
            let (cpu, mut regs) = (
                self.thread.carrier.get() as u32,
                self.thread.regs.borrow_mut(),
            );
            if let Some([_, start, len, abort]) =
                self.get_optional::<[u64; 4]>(self.get(area + 8)?)?
                && regs.rip.wrapping_sub(start) < len
            {
                require(
                    self.get::<u32>(Address(abort.wrapping_sub(4)))? == signature,
                    EINVAL,
                )?;
                regs.rip = abort;
            }
            // The CPU twice, no sequence, no flags, node 0, and an id that no running thread shares.
            self.put(area, &[cpu, cpu, 0, 0, 0, 0, cpu])
        };
        if update().is_err() {
            self.thread.rseq.clear();
            self.force_signal(Info::new(Signal::of(SIGSEGV), SI_KERNEL.cast_signed()));
        }
    }
}
