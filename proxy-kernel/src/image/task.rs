//! Runs a loaded task until it needs Linux.

use proxy_kernel::pool::Allocator;
use proxy_kernel::{Call, Slice};
use vmpl_abi::run::Regs;

use crate::cpu::{self, Cpu};
use crate::pool_pages::PoolPages;
use crate::run_page::{Request, RunPage};

/// Finishes `request`, once `put_away` has saved the task in the page.
///
/// # Safety
///
/// `request` must be open in `page`, and its task loaded.
#[inline]
pub unsafe fn run(
    page: &RunPage,
    request: &mut Request,
    cpu: &mut Cpu,
    put_away: unsafe fn(&mut Cpu, &mut Regs, *mut u8),
) {
    let setting = &request.setting;
    // SAFETY: all three are dropped when the request is finished, and the task is loaded until then.
    let (filter, cpuid, pages) = unsafe {
        (
            request.filter(),
            request.cpuid(),
            PoolPages::new(setting.pool),
        )
    };
    let mut pool = Allocator::new(&setting.pool, pages);
    let mut slice = Slice::new(filter, setting).with_cpuid(cpuid);
    let serve = |call: &Call| call.answer(setting).or_else(|| pool.serve(call));
    let mut exit = slice.run(&mut request.regs, |regs| cpu.resume(regs), serve);
    (exit.pool_top, exit.pkru) = (pool.top(), cpu::pkru().into());
    // SAFETY: the request is open, and this is its area.
    unsafe { put_away(cpu, &mut request.regs, page.xsave_area()) };
    page.finish(request, exit, slice.events());
}
