//! The ways to serve an allowed call without leaving the level.

use proxy_kernel::pool::Allocator;
use proxy_kernel::{Call, Served, hotcall};
use vmpl_abi::run::Setting;
use vmpl_bare_metal::kernel::Host;

use crate::pool_pages::PoolPages;
use crate::ring::RingSlot;

pub struct FastPaths<'a> {
    setting: &'a Setting,
    pub pool: Allocator<PoolPages>,
    slot: Option<RingSlot<'a>>,
}

impl<'a> FastPaths<'a> {
    /// # Safety
    ///
    /// The request with this `setting` must stay open, and its task loaded, while this serves.
    pub unsafe fn new(setting: &'a Setting, host: &'a Host) -> Self {
        // SAFETY: the caller's promise.
        let (pages, slot) = unsafe { (PoolPages::new(setting.pool), RingSlot::of(setting, host)) };
        Self {
            setting,
            pool: Allocator::new(&setting.pool, pages),
            slot,
        }
    }

    pub fn serve(&mut self, call: &Call) -> Served {
        if let Some(result) = call.answer(self.setting).or_else(|| self.pool.serve(call)) {
            return Served::Result(result);
        }
        match &self.slot {
            // The worker is part of Linux, which must first catch up with the pool.
            Some(slot) if self.pool.top() == 0 => hotcall::post(slot, call),
            _ => Served::No,
        }
    }
}
