//! How a run has ended, and why.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use serde::Serialize;
use vmpl_abi::device::{STATUS_KILLED, STATUS_OVER_CPU, STATUS_OVER_DISK};
use vmpl_outside::Ending;
use vmpl_process::exit;

/// What the supervisor has seen of the end.
#[derive(Clone, Copy)]
pub enum Seen {
    /// The program, or its enclave's server, ended so.
    Status(ExitStatus),
    TimeLimit,
    /// The sandbox is empty. Its first process was not our child.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Exit,
    Signal,
    Policy,
    Memory,
    Time,
    Cpu,
    Disk,
}

/// All that bears on the cause.
pub struct Signs {
    pub seen: Seen,
    /// The module's `STATUS_*` bits.
    pub flags: u32,
    /// Linux has killed one of the sandbox's processes for want of memory.
    pub lacked_memory: bool,
    pub enclave: Option<Ending>,
}

/// A part of the report. What is unknown is `None`.
#[derive(Debug, PartialEq, Serialize)]
pub struct Outcome {
    pub status: Option<u8>,
    pub cause: Option<Cause>,
    pub wall_seconds: f64,
    pub cpu_seconds: f64,
    pub peak_memory_bytes: Option<u64>,
}

/// To the microsecond, beyond which the digits are noise.
pub fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

impl Signs {
    /// The cause, and the status of `vmpl run`.
    pub fn verdict(&self) -> Option<(Cause, u8)> {
        let status = match (self.flags, self.seen) {
            (STATUS_KILLED, _) => return Some((Cause::Policy, exit::KILLED_BY_POLICY)),
            (STATUS_OVER_CPU, _) => return Some((Cause::Cpu, exit::signaled(libc::SIGXCPU))),
            (STATUS_OVER_DISK, _) => return Some((Cause::Disk, exit::signaled(libc::SIGXFSZ))),
            (_, Seen::TimeLimit) => return Some((Cause::Time, exit::TIMED_OUT)),
            (_, Seen::Nothing) => return None,
            (_, Seen::Status(status)) => status,
        };
        let cause = match self.enclave {
            Some(Ending::KilledByPolicy) => Cause::Policy,
            Some(Ending::OutOfMemory) => Cause::Memory,
            // A shell or `make` outlives its child, and then fails in words of its own.
            _ if self.lacked_memory && !status.success() => Cause::Memory,
            Some(Ending::Signaled(_)) => Cause::Signal,
            _ if status.signal().is_some() => Cause::Signal,
            _ => Cause::Exit,
        };
        Some((cause, exit::of(status)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_cannot_feign_a_cause_by_its_status_nor_hide_one() {
        let exited = |code: i32| Seen::Status(ExitStatus::from_raw(code << 8));
        let killed = Seen::Status(ExitStatus::from_raw(libc::SIGKILL));
        for (seen, flags, lacked_memory, enclave, verdict) in [
            (exited(159), 0, false, None, (Cause::Exit, 159)),
            (
                exited(137),
                0,
                false,
                Some(Ending::Exited(137)),
                (Cause::Exit, 137),
            ),
            (
                exited(139),
                0,
                false,
                Some(Ending::Signaled(11)),
                (Cause::Signal, 139),
            ),
            (killed, 0, false, None, (Cause::Signal, 137)),
            (killed, 0, true, None, (Cause::Memory, 137)),
            (exited(2), 0, true, None, (Cause::Memory, 2)),
            (exited(0), 0, true, None, (Cause::Exit, 0)),
            (exited(0), STATUS_OVER_DISK, false, None, (Cause::Disk, 153)),
            (
                Seen::TimeLimit,
                STATUS_OVER_CPU,
                false,
                None,
                (Cause::Cpu, 152),
            ),
            (Seen::TimeLimit, 0, true, None, (Cause::Time, 124)),
        ] {
            let signs = Signs {
                seen,
                flags,
                lacked_memory,
                enclave,
            };
            assert_eq!(signs.verdict(), Some(verdict));
        }
    }
}
