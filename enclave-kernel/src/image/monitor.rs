//! Calls to the monitor. Its answers, in memory that only it and this kernel can write, are the only
//! proof that a page is ours: Linux can give us *rights* on any page of its own.

use core::hint::spin_loop;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use vmpl_abi::enclave::{KernelCall, RUN_PAGES, RUN_SIZE, SERVICE_OFFSET, Service, kernel_call};
use vmpl_abi::proxy::block;
use vmpl_snp::{Gpa, PAGE_SIZE, Vmpl, msr_protocol};

/// One vCPU's calling area.
#[derive(Clone, Copy)]
pub struct Monitor(*mut KernelCall);

impl Monitor {
    /// # Safety
    ///
    /// `block` must be this vCPU's, and the result be used on no other.
    pub unsafe fn new(block: *mut u8) -> Self {
        Self(
            block
                .wrapping_add(block::CALLING_AREA.start as usize)
                .cast(),
        )
    }

    fn call(self, call: u64, start: u64, pages: u64) -> bool {
        // SAFETY: the area is mapped for good. The monitor writes it only while a call is pending.
        unsafe {
            let pending = AtomicU64::from_ptr(&raw mut (*self.0).pending);
            self.0.write_volatile(KernelCall {
                pending: 0,
                call,
                start,
                pages,
                status: 0,
            });
            pending.store(1, SeqCst);
            // The host may skip the switch.
            while pending.load(SeqCst) != 0 {
                let _ = msr_protocol::run_vmpl(Vmpl::Zero);
                spin_loop();
            }
            // The host has chosen what is in the MSR, and the program can run VMGEXIT.
            msr_protocol::make_inert();
            (&raw const (*self.0).status).read_volatile() == 0
        }
    }

    /// Takes the run that Linux says that it has donated, less the guard page in front. Its pages are
    /// zeroed, and the monitor gives each only once.
    pub fn accept_run(self, run: u64) -> Option<Gpa> {
        let is_ours = run.is_multiple_of(RUN_SIZE)
            && self.call(kernel_call::ACCEPT, run + PAGE_SIZE, RUN_PAGES - 1);
        is_ours.then_some(Gpa(run))
    }

    /// The same for a ring, which stays open to Linux, and is no enclave's memory.
    pub fn accept_ring(self, run: u64) -> Option<Gpa> {
        (run.is_multiple_of(RUN_SIZE) && self.call(kernel_call::ACCEPT_RING, run, RUN_PAGES))
            .then_some(Gpa(run))
    }

    /// # Safety
    ///
    /// Nothing may use the run again.
    pub unsafe fn release_run(self, run: Gpa) {
        assert!(self.call(kernel_call::RELEASE, run.0 + PAGE_SIZE, RUN_PAGES - 1));
    }

    /// # Safety
    ///
    /// Nothing may use the ring again.
    pub unsafe fn release_ring(self, run: Gpa) {
        assert!(self.call(kernel_call::RELEASE, run.0, RUN_PAGES));
    }

    pub fn claim(self, bundle: Option<&Service>) -> bool {
        let Some(&service) = bundle else {
            return self.call(kernel_call::CLAIM_PLAIN, 0, 0);
        };
        // SAFETY: it lies in the area, which the monitor reads only while a call is pending.
        unsafe {
            (self.0.byte_add(SERVICE_OFFSET as usize).cast::<Service>()).write_volatile(service)
        };
        self.call(kernel_call::CLAIM_BUNDLE, 0, 0)
    }

    /// Empties every vCPU's TLB. Not all processors let a lower level do that itself.
    pub fn flush(self) {
        assert!(self.call(kernel_call::FLUSH, 0, 0));
    }
}
