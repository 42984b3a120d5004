//! The start of a kernel at VMPL2 or VMPL3, from the state that [`vmpl_abi::proxy`] describes.
//!
//! A kernel names its main function in [`kernel_entry!`](crate::kernel_entry), and gets a [`Vcpu`] for
//! each vCPU. It has two enemies. The program may hold anything in any register when it traps, and the
//! host may inject #HV at any instruction. Nothing here is a static, since all levels run the same
//! read-only pages: what a vCPU writes is in its block.

mod entry;
mod host;
mod tables;

use vmpl_abi::proxy::{Boot, Fatal};
use vmpl_snp::msr_protocol::{self, ReasonSet};

pub use entry::UserMode;
pub use host::Host;

pub struct Vcpu {
    pub boot: Boot,
    /// The start of this vCPU's block.
    pub block: *mut u8,
    pub user: UserMode,
    pub host: Host,
}

impl Vcpu {
    /// # Safety
    ///
    /// `block` must be this vCPU's, as the monitor has left it. Call it once.
    pub unsafe fn start(block: *mut u8) -> Self {
        // SAFETY: the monitor has put a `Boot` at the start of the block, which is ours alone. The IDT
        // comes first, since the host may inject #HV as soon as it knows the doorbell.
        unsafe {
            let boot = block.cast::<Boot>().read();
            let user = UserMode::new(block);
            let host = Host::new(block, &boot);
            Self {
                boot,
                block,
                user,
                host,
            }
        }
    }
}

/// Ends the guest. A kernel that went on after any of these could no longer vouch for its programs.
pub fn die(why: Fatal) -> ! {
    msr_protocol::terminate(ReasonSet::Proxy, why as u8)
}

/// Defines the image's first instruction and its panic handler. `$main` is a `fn(Vcpu) -> !`. A panic
/// ends the guest, unless `$on_panic` deals with it and does not return.
#[macro_export]
macro_rules! kernel_entry {
    ($main:path $(, $on_panic:path)?) => {
        core::arch::global_asm!(
            ".section .text.start, \"ax\"",
            ".global start",
            "start:",
            "call {start}",
            ".text",
            start = sym start_vcpu,
        );

        unsafe extern "C" fn start_vcpu(block: *mut u8) -> ! {
            // SAFETY: only `start` calls this, once on each vCPU, with the block that the monitor named.
            $main(unsafe { $crate::kernel::Vcpu::start(block) })
        }

        #[panic_handler]
        fn panic(_info: &core::panic::PanicInfo) -> ! {
            $($on_panic(_info);)?
            $crate::kernel::die(vmpl_abi::proxy::Fatal::Panic)
        }
    };
}
