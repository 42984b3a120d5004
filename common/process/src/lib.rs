//! Starting and ending a process as the user's shell would expect, on a host or in a guest.

pub mod background;
pub mod exec;
pub mod executable;
pub mod exit;
mod fork;
pub mod inherited;
pub mod interfaces;
pub mod message;
pub mod signals;

pub use fork::{exit_child, fork};

/// Sets how readily Linux kills this process and its new children for want of memory.
pub fn set_oom_score(adjustment: i16) -> std::io::Result<()> {
    std::fs::write("/proc/self/oom_score_adj", adjustment.to_string())
}
