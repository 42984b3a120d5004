//! What it takes to run Rust at CPL0 in an SNP guest, with no firmware and no operating system.
//!
//! The monitor uses [`descriptors`] and [`exception`]. A kernel at a lower level, which also runs
//! programs and needs a timer, starts from [`kernel`]. The GHCB protocol itself is in `vmpl-snp`.

#![no_std]

#[expect(unsafe_code, reason = "loads the descriptor tables")]
pub mod descriptors;
pub mod exception;
#[expect(
    unsafe_code,
    reason = "enters and leaves user mode, and shares pages with the host"
)]
pub mod kernel;
