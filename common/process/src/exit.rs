//! Exit statuses that are not the program's own.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::{Signal, kill_current_process_group};

pub const TIMED_OUT: u8 = 124;
/// A usage error, or a failure of vmpl itself.
pub const FAILURE: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;
pub const KILLED_BY_POLICY: u8 = signaled(libc::SIGSYS);

/// What a shell reports for a program that `signal` ended.
pub const fn signaled(signal: i32) -> u8 {
    128 | signal.cast_unsigned() as u8
}

/// What a shell reports for a program that ended with `status`.
pub fn of(status: ExitStatus) -> u8 {
    match (status.code(), status.signal()) {
        (Some(code), _) => code.cast_unsigned() as u8,
        (None, Some(signal)) => signaled(signal),
        (None, None) => FAILURE,
    }
}

/// How this process is to end, once it has nothing left to do.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Status(u8),
    /// We got SIGINT, and the program died of it.
    Interrupted,
    /// The same, but only the guest's terminal saw Ctrl-C, so our caller has had no signal.
    InterruptedByKey,
}

impl Exit {
    pub fn status(self) -> u8 {
        match self {
            Self::Status(status) => status,
            Self::Interrupted | Self::InterruptedByKey => signaled(libc::SIGINT),
        }
    }

    /// Returns the status to exit with, or does not return: after Ctrl-C, a shell leaves its loop
    /// or script only if it got the signal and its child died of it.
    pub fn conclude(self) -> u8 {
        if self == Self::InterruptedByKey {
            let _ = kill_current_process_group(Signal::INT);
        }
        if !matches!(self, Self::Status(_)) {
            crate::signals::suffer(libc::SIGINT);
        }
        self.status()
    }
}
