//! What the monitor, the module, the proxy and user space agree on.
//!
//! Each structure and number is defined here once. [`c_header`] renders those that the module needs,
//! and a test fails when the checked-in header differs.

#![no_std]

#[macro_use]
mod c_export;

pub mod boot;
pub mod cpuid;
pub mod device;
pub mod enclave;
pub mod monitor;
pub mod pool;
pub mod proxy;
pub mod rules;
pub mod run;
pub mod services;

pub use c_export::c_header;

/// A privilege level below Linux: VMPL2 or VMPL3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum LowerLevel {
    Two = 2,
    Three = 3,
}

impl LowerLevel {
    pub const ALL: [Self; 2] = [Self::Two, Self::Three];

    pub const fn new(vmpl: u64) -> Option<Self> {
        match vmpl {
            2 => Some(Self::Two),
            3 => Some(Self::Three),
            _ => None,
        }
    }

    pub const fn vmpl(self) -> u8 {
        self as u8
    }

    /// The position in [`Self::ALL`].
    pub const fn index(self) -> usize {
        self as usize - 2
    }
}
