//! What the monitor does on each vCPU: run Linux, and take its calls.

use core::convert::Infallible;
use core::hint::spin_loop;
use core::mem::offset_of;

use spin::mutex::SpinMutex;
use vmpl_snp::vmsa::{EFER_SVME, EXIT_VMGEXIT, Vmsa};
use vmpl_snp::{Gpa, PageSize, Vmpl};

use crate::calls::{Failure, Progress, Request};
use crate::memory::{Owner, Region};
use crate::{Monitor, Platform, Stop};

/// What other vCPUs know of one.
pub struct VcpuSlot {
    pub apic_id: u32,
    pub linux: SpinMutex<Option<LinuxVcpu>>,
}

#[derive(Clone, Copy)]
pub struct LinuxVcpu {
    pub vmsa: Gpa,
    /// Linux can rescind it at any time, so each access checks its owner.
    pub calling_area: Gpa,
}

pub struct Vcpu<'a, P> {
    pub(crate) monitor: &'a Monitor,
    pub(crate) platform: &'a P,
    pub(crate) slot: usize,
    /// By lower level.
    pub(crate) progress: [Progress; 2],
    /// The level that has made the last call.
    caller: Vmpl,
}

impl<'a, P: Platform> Vcpu<'a, P> {
    /// First helps the boot vCPU to validate RAM, if any is left.
    pub fn join(monitor: &'a Monitor, platform: &'a P, slot: usize) -> Result<Self, Stop> {
        monitor.ram.accept_share(platform)?;
        Ok(Self {
            monitor,
            platform,
            slot,
            progress: [Progress::Absent; 2],
            caller: Vmpl::One,
        })
    }

    pub fn run(&mut self) -> Result<Infallible, Stop> {
        loop {
            self.step()?;
        }
    }

    /// Leaves VMPL0 once, and deals with whatever it finds on its return.
    pub fn step(&mut self) -> Result<(), Stop> {
        let has_linux = self.own_slot().linux.lock().is_some();
        if !has_linux {
            self.platform.halt();
        } else if self.platform.run_vmpl(self.caller).is_err() {
            // Linux has told us of this vCPU, but not yet the host.
            spin_loop();
        }
        if self.serve_enclave_kernel()? {
            self.caller = Vmpl::Two;
            return Ok(());
        }
        self.caller = Vmpl::One;
        self.serve()
    }

    pub(crate) fn own_slot(&self) -> &'a VcpuSlot {
        &self.monitor.slots[self.slot]
    }

    fn serve(&mut self) -> Result<(), Stop> {
        let pages = &self.monitor.ram.pages;
        // The claim keeps another vCPU from deleting the VMSA under us.
        let claimed = self.own_slot().linux.lock().and_then(|linux| {
            let claim = pages.try_claim(linux.vmsa, PageSize::Small, |owner| owner == Owner::Vmsa);
            Some((linux, claim.ok()?))
        });
        let Some((linux, claim)) = claimed else {
            return Ok(());
        };
        let vmsa = claim.region();

        // Otherwise the host could run Linux on another processor in the middle of its own call.
        set_runnable(self.platform, &vmsa, false);
        if let Some(mut request) = self.pending_request(linux) {
            let status = match self.dispatch(&mut request) {
                Ok(()) => 0,
                Err(Failure::Refused(refusal)) => u64::from(refusal.0),
                Err(Failure::Fatal(stop)) => return Err(stop),
            };
            for (offset, value) in [
                (offset_of!(Vmsa, rax), status),
                (offset_of!(Vmsa, rcx), request.rcx),
                (offset_of!(Vmsa, rdx), request.rdx),
                (offset_of!(Vmsa, r8), request.r8),
            ] {
                self.platform.write(&vmsa.at(offset as u64), &value);
            }
            // This fails only if the call took the calling area itself away.
            let _ = self.write_linux(linux.calling_area, &0u8);
        }
        set_runnable(self.platform, &vmsa, true);
        Ok(())
    }

    /// The host can enter VMPL0 whenever it likes. Only private memory shows that Linux asked.
    fn pending_request(&self, linux: LinuxVcpu) -> Option<Request> {
        let register = |offset: usize| self.platform.read::<u64>(linux.vmsa + offset as u64);
        let pending: u8 = self.read_linux(linux.calling_area).ok()?;
        (pending == 1 && register(offset_of!(Vmsa, exit_code)) == EXIT_VMGEXIT).then(|| Request {
            rax: register(offset_of!(Vmsa, rax)),
            rcx: register(offset_of!(Vmsa, rcx)),
            rdx: register(offset_of!(Vmsa, rdx)),
            r8: register(offset_of!(Vmsa, r8)),
        })
    }
}

pub fn set_runnable(platform: &impl Platform, vmsa: &Region, runnable: bool) {
    platform.change_bits(&vmsa.at(offset_of!(Vmsa, efer) as u64), EFER_SVME, runnable);
}
