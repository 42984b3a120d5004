//! The task's slot in its sandbox's hotcall ring.

use core::mem::offset_of;
use core::sync::atomic::Ordering::{self, Relaxed};
use core::sync::atomic::{AtomicU32, AtomicU64};

use proxy_kernel::Call;
use proxy_kernel::hotcall::Slot;
use vmpl_abi::hotcall::{HotRing, HotSlot};
use vmpl_abi::run::Setting;
use vmpl_bare_metal::kernel::Host;

use crate::cpu::pkru;

/// A [`HotSlot`], which the worker shares.
#[repr(C)]
struct Shared {
    state: AtomicU32,
    pkru: AtomicU32,
    number: AtomicU64,
    args: [AtomicU64; 4],
    result: AtomicU64,
}

const _: () = assert!(offset_of!(Shared, args) == offset_of!(HotSlot, args));
const _: () = assert!(offset_of!(Shared, result) == offset_of!(HotSlot, result));

pub struct RingSlot<'a> {
    slot: &'a Shared,
    polling: &'a AtomicU64,
    host: &'a Host,
}

impl<'a> RingSlot<'a> {
    /// # Safety
    ///
    /// The request with this `setting` must stay open, and its task loaded, while this lives.
    pub unsafe fn of(setting: &Setting, host: &'a Host) -> Option<Self> {
        let ring = setting.ring as *mut HotRing;
        // SAFETY: the module has mapped the ring, and both sides access it atomically.
        (!ring.is_null()).then(|| unsafe {
            Self {
                slot: &*(&raw const (*ring).slots[setting.ring_slot as usize]).cast(),
                polling: AtomicU64::from_ptr(&raw mut (*ring).polling),
                host,
            }
        })
    }
}

impl Slot for RingSlot<'_> {
    fn state(&self, order: Ordering) -> u32 {
        self.slot.state.load(order)
    }

    fn set_state(&self, state: u32, order: Ordering) {
        self.slot.state.store(state, order);
    }

    fn exchange_state(&self, old: u32, new: u32) -> bool {
        let state = &self.slot.state;
        state.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }

    fn write_call(&self, call: &Call) {
        self.slot.pkru.store(pkru(), Relaxed);
        self.slot.number.store(call.number.into(), Relaxed);
        for (shared, value) in self.slot.args.iter().zip(call.args) {
            shared.store(value, Relaxed);
        }
    }

    fn read_result(&self) -> u64 {
        self.slot.result.load(Relaxed)
    }

    fn worker_is_polling(&self) -> bool {
        self.polling.load(Relaxed) != 0
    }

    fn take_worker_for_absent(&self) {
        self.polling.store(0, Relaxed);
    }

    fn slice_is_over(&self) -> bool {
        self.host.has_rung()
    }

    fn pause(&self) {
        core::hint::spin_loop();
    }
}
