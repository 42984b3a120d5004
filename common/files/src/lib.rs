//! The user's files: those that a run writes for them, and those that it must leave alone.
//!
//! They often lie where a confined program could write during an earlier run, so every name here may
//! be a trap. The launcher and the supervisor must judge them alike, and so share this code.

pub mod blocking;
pub mod destinations;
pub mod mount_table;
pub mod repository;
pub mod route;

/// The system's programs, among which no run can have left one of its own.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
