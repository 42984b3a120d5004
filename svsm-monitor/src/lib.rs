//! The VMPL0 monitor: boots Linux at VMPL1, serves its SVSM calls, and sets every RMP right.
//!
//! It protects itself, its attestation key and the proxy from Linux, and each level from the others. It
//! believes neither Linux nor the host. Every other promise of vmpl rests on it.
//!
//! Every decision is made here, behind [`Platform`], so that tests can run it on the host.

#![no_std]
#![forbid(unsafe_code)]

mod boot;
mod calls;
pub mod launch;
pub mod layout;
mod levels;
mod memory;
pub mod paging;
mod platform;
mod psp;
mod ram;
mod stop;
mod tenant;
mod vcpu;

use arrayvec::ArrayVec;
use spin::mutex::SpinMutex;
use vmpl_abi::monitor::MAX_VCPUS;

pub use boot::boot;
pub use memory::Region;
pub use platform::Platform;
pub use stop::{Reason, Stop};
pub use vcpu::Vcpu;

/// What all vCPUs share.
pub struct Monitor {
    ram: ram::Ram,
    levels: levels::Levels,
    psp: SpinMutex<psp::Channel>,
    /// No other lock is taken while this is held.
    tenant: SpinMutex<tenant::Tenant>,
    /// The boot vCPU is first.
    slots: ArrayVec<vcpu::VcpuSlot, MAX_VCPUS>,
}
