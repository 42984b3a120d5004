//! Puts a task on the CPU and takes it off again.
//!
//! The proxy is built without floating point and uses no segment base, so between [`Cpu::load`] and
//! [`Cpu::unload`] all but the general registers simply stay the program's.

use core::arch::asm;

use vmpl_abi::proxy::Boot;
use vmpl_abi::run::{Regs, Setting};
use vmpl_bare_metal::exception::Stop;
use vmpl_bare_metal::kernel::UserMode;
use x86_64::VirtAddr;
use x86_64::registers::control::Cr4;
use x86_64::registers::debug::{DebugAddressRegister, Dr0, Dr1, Dr2, Dr3, Dr7};
use x86_64::registers::segmentation::{DS, ES, FS, GS, Segment, Segment64, SegmentSelector};
use x86_64::registers::xcontrol::XCr0;
use zerocopy::FromZeros;

use crate::run_page::Request;

pub struct Cpu {
    user: UserMode,
    idle_root: u64,
    root: u64,
    /// What the registers hold. Some are slow to write, and they seldom change.
    setting: Setting,
}

impl Cpu {
    pub fn new(user: UserMode, boot: &Boot) -> Self {
        Self {
            user,
            idle_root: boot.idle_root,
            root: boot.idle_root,
            setting: Setting::new_zeroed(),
        }
    }

    /// # Safety
    ///
    /// `request` must be open and `xsave_area` its run page's. The module has checked both.
    pub unsafe fn load(&mut self, request: &Request, xsave_area: *const u8) {
        let Request {
            setting: new, regs, ..
        } = request;
        let old = core::mem::replace(&mut self.setting, *new);

        // SAFETY: the values are those of Linux's own CPU. The root maps the proxy as ours does, and
        // the proxy depends on none of the other registers.
        unsafe {
            if old.cr4 != new.cr4 {
                Cr4::write_raw(new.cr4);
            }
            if old.xcr0 != new.xcr0 {
                XCr0::write_raw(new.xcr0);
            }
            if (old.dr7, old.breakpoints) != (new.dr7, new.breakpoints) {
                let [dr0, dr1, dr2, dr3] = new.breakpoints;
                Dr7::write_raw(0);
                Dr0::write(dr0);
                Dr1::write(dr1);
                Dr2::write(dr2);
                Dr3::write(dr3);
                Dr7::write_raw(new.dr7);
            }
            self.user.set_cpu_descriptor(new.cpu_descriptor);
            load_selector::<DS>(regs.ds);
            load_selector::<ES>(regs.es);
            load_selector::<FS>(regs.fs);
            load_selector::<GS>(regs.gs);
            FS::write_base(VirtAddr::new(regs.fs_base));
            GS::write_base(VirtAddr::new(regs.gs_base));
            asm!("xrstor64 [{}]", in(reg) xsave_area, in("eax") u32::MAX, in("edx") u32::MAX);
            self.set_root(new.root);
        }
        self.close_keys();
    }

    /// # Safety
    ///
    /// `xsave_area` must be that of the run page whose request is open.
    pub unsafe fn unload(&mut self, regs: &mut Regs, xsave_area: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.save(regs, xsave_area) };
        self.leave_root();
    }

    /// Copies the task's state, and leaves it loaded.
    ///
    /// # Safety
    ///
    /// As for [`Self::unload`].
    pub unsafe fn save(&mut self, regs: &mut Regs, xsave_area: *mut u8) {
        regs.fs_base = FS::read_base().as_u64();
        regs.gs_base = GS::read_base().as_u64();
        regs.ds = DS::get_reg().0;
        regs.es = ES::get_reg().0;
        regs.fs = FS::get_reg().0;
        regs.gs = GS::get_reg().0;
        // SAFETY: the module has checked that the state fits the area.
        unsafe { asm!("xsave64 [{}]", in(reg) xsave_area, in("eax") u32::MAX, in("edx") u32::MAX) };
    }

    /// Linux may free the task's root as soon as we yield, and flushes nothing for us from then on.
    pub fn leave_root(&mut self) {
        // SAFETY: the idle root maps all that we use.
        unsafe { self.set_root(self.idle_root) };
    }

    /// # Safety
    ///
    /// `root` must map the proxy and the window.
    unsafe fn set_root(&mut self, root: u64) {
        // Loading it again would empty the TLB.
        if core::mem::replace(&mut self.root, root) != root {
            // SAFETY: the caller's promise.
            unsafe { asm!("mov cr3, {}", in(reg) root) };
        }
    }

    /// Runs the loaded task until it stops.
    pub fn resume(&mut self, regs: &mut Regs) -> Stop {
        // SAFETY: both roots map the proxy and the window for CPL0 alone, and the module lets a task
        // have only the flags that it could set itself.
        let stop = unsafe { self.user.run(regs) };
        self.close_keys();
        stop
    }

    /// A program that opens the key of execute-only code and reads it gets nothing from the RMP, and
    /// the host retries the load for ever. Once the next tick has closed the key, the load faults.
    fn close_keys(&self) {
        let open = pkru();
        let closed = open | self.setting.closed_keys;
        // Writing the register is slow, and a program seldom opens the key.
        if closed != open {
            // SAFETY: no key guards a page of the proxy.
            unsafe { asm!("wrpkru", in("eax") closed, in("ecx") 0, in("edx") 0) };
        }
    }
}

/// The keys of the task that is loaded.
pub fn pkru() -> u32 {
    let pkru;
    // SAFETY: it only reads. A task's CR4 has keys on, or the module would not have loaded.
    unsafe { asm!("rdpkru", in("ecx") 0, out("eax") pkru, out("edx") _) };
    pkru
}

/// # Safety
///
/// `selector` must be null or name a user segment in our GDT.
unsafe fn load_selector<S: Segment>(selector: u16) {
    if S::get_reg().0 != selector {
        // SAFETY: the caller's promise.
        unsafe { S::set_reg(SegmentSelector(selector)) };
    }
}
