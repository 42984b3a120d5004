//! The proxy's life on one vCPU and level: take a task from the run page, run it, give it back.

#![no_std]
#![no_main]
#![expect(
    unsafe_code,
    reason = "a kernel: it loads the CPU's registers and tables"
)]

mod cpu;
mod fast_paths;
mod pool_pages;
mod ring;
mod run_page;

use proxy_kernel::Slice;
use vmpl_abi::run::WORK_JUDGE;
use vmpl_bare_metal::kernel::Vcpu;

use cpu::Cpu;
use fast_paths::FastPaths;
use run_page::RunPage;

vmpl_bare_metal::kernel_entry!(main);

fn main(vcpu: Vcpu) -> ! {
    let (mut cpu, mut host) = (Cpu::new(vcpu.user, &vcpu.boot), vcpu.host);
    // SAFETY: `boot` is this vCPU's.
    let page = unsafe { RunPage::of(&vcpu.boot) };

    loop {
        // The host may run us when Linux has not asked.
        if let Some(mut request) = page.request() {
            // SAFETY: the slice is dropped when the request is finished.
            let mut slice = Slice::new(unsafe { request.filter() }, &request.setting);
            let exit = if request.work == WORK_JUDGE {
                slice.judge_again(&mut request.regs)
            } else {
                // SAFETY: the request is open, and this is its area.
                unsafe { cpu.load(&request, page.xsave_area()) };
                host.begin_slice(request.setting.slice_ns, request.setting.tsc_aux);
                // SAFETY: the request is open, and the task stays loaded while it runs.
                let mut fast = unsafe { FastPaths::new(&request.setting, &host) };
                let resume = |regs: &mut _| cpu.resume(regs);
                let mut exit = slice.run(&mut request.regs, resume, |call| fast.serve(call));
                exit.pool_top = fast.pool.top();
                // SAFETY: as above.
                unsafe { cpu.unload(&mut request.regs, page.xsave_area()) };
                exit
            };
            page.finish(&request, exit, slice.events());
        }
        host.yield_to_linux();
    }
}
