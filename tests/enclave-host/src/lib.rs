//! An enclave on the host: the real kernel and the real server, on a made-up machine.
//!
//! No program code runs. The caller plays the program, by passing syscalls, faults and ticks to the
//! kernel, and reaches the program's memory through its page tables. The outside's `/` is a temporary
//! directory, and no socket is real.

mod bundle;
pub mod elf;
mod enclave;
mod fence;
pub mod fuzz;
#[expect(unsafe_code, reason = "is the allocator, and follows page tables")]
mod heap;
mod machine;
mod outside;
pub mod queue;
mod relay;

pub use bundle::{Bundle, Visitor};
pub use enclave::{Enclave, Setup};
pub use heap::frames;
pub use outside::{Outside, Silent};
pub use relay::Relay;
