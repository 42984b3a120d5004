//! Runs a process under a time limit, on the host or in the guest.

use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

/// What a command left behind.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Output {
    /// The exit status as a shell gives it: 128 + N after signal N.
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Output {
    /// Standard output as text.
    pub fn out(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Standard error as text.
    pub fn err(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }

    /// Fails the test unless the command ended with `status`.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert!(
            self.status == status,
            "expected status {status}, got {self:?}"
        );
        self
    }

    /// Fails the test unless the command succeeded, and returns its standard output.
    #[track_caller]
    pub fn expect_success(self) -> String {
        self.exits(0).out()
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4096;
        writeln!(f, "status {}", self.status)?;
        for (name, bytes) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let tail = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(SHOWN)..]);
            writeln!(f, "--- {name} ({} bytes)\n{}", bytes.len(), tail.trim_end())?;
        }
        Ok(())
    }
}

/// How a run ended.
#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub output: Output,
    pub timed_out: bool,
}

impl Outcome {
    /// Fails the test if `what` ran out of time.
    #[track_caller]
    pub(crate) fn in_time(self, what: impl fmt::Display) -> Output {
        assert!(
            !self.timed_out,
            "`{what}` ran out of time: {:?}",
            self.output
        );
        self.output
    }
}

/// Runs `command` until it has exited and both its outputs are closed, as a shell's `$(…)` does.
///
/// Its process group is killed only at `limit`, so a test can see what a command leaves running.
pub fn run(command: &mut Command, input: &[u8], limit: Duration) -> io::Result<Outcome> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()?;
    let mut output = Output::default();
    let finished = pump(&mut child, input, &mut output, Instant::now() + limit);
    if !matches!(finished, Ok(true)) {
        // The child is not reaped yet, so the group id cannot have been reused.
        kill_process_group(Pid::from_child(&child), Signal::KILL)?;
    }
    let status = child.wait()?;
    output.status = status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
    Ok(Outcome {
        output,
        timed_out: !finished?,
    })
}

/// Feeds and drains the child's pipes. Returns whether it finished before `deadline`.
fn pump(
    child: &mut Child,
    mut input: &[u8],
    output: &mut Output,
    deadline: Instant,
) -> io::Result<bool> {
    let mut running = Some(pidfd_open(Pid::from_child(child), PidfdFlags::empty())?);
    let mut stdin = nonblocking(child.stdin.take())?;
    let mut sinks = [
        (nonblocking(child.stdout.take())?, &mut output.stdout),
        (nonblocking(child.stderr.take())?, &mut output.stderr),
    ];
    loop {
        let mut fds: Vec<PollFd> = (running.iter().map(AsFd::as_fd))
            .chain(
                sinks
                    .iter()
                    .filter_map(|(pipe, _)| pipe.as_ref().map(AsFd::as_fd)),
            )
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        if fds.is_empty() {
            return Ok(true);
        }
        fds.extend(stdin.iter().map(|pipe| PollFd::new(pipe, PollFlags::OUT)));
        let Some(left) = deadline.checked_duration_since(Instant::now()) else {
            return Ok(false);
        };
        match poll(&mut fds, Timespec::try_from(left).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        if running.is_some() && !fds[0].revents().is_empty() {
            running = None;
        }

        if let Some(pipe) = &mut stdin {
            match pipe.write(input) {
                Ok(written) => input = &input[written..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) if error.kind() == ErrorKind::BrokenPipe => input = &[],
                Err(error) => return Err(error),
            }
            if input.is_empty() {
                stdin = None;
            }
        }
        for (slot, bytes) in &mut sinks {
            let Some(pipe) = slot else { continue };
            // Bounded, or a command that never stops printing would outrun the deadline.
            match pipe.take(1 << 16).read_to_end(bytes) {
                Ok(0) => *slot = None,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        }
    }
}

fn nonblocking(pipe: Option<impl Into<OwnedFd>>) -> io::Result<Option<File>> {
    let Some(pipe) = pipe.map(Into::into) else {
        return Ok(None);
    };
    ioctl_fionbio(&pipe, true)?;
    Ok(Some(pipe.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(script: &str, input: &[u8], limit: Duration) -> Outcome {
        run(Command::new("sh").args(["-c", script]), input, limit).unwrap()
    }

    const AMPLE: Duration = Duration::from_secs(60);

    #[test]
    fn streams_larger_than_a_pipe_stay_apart() {
        let input: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
        let output = sh("cat; echo oh >&2; exit 3", &input, AMPLE).in_time("cat");
        assert_eq!(
            output,
            Output {
                status: 3,
                stdout: input,
                stderr: b"oh\n".to_vec()
            }
        );
    }

    #[test]
    fn a_signal_reads_as_in_a_shell_and_unread_input_is_dropped() {
        assert_eq!(sh("kill -SEGV $$", &[0; 1 << 20], AMPLE).output.status, 139);
    }

    #[test]
    fn the_limit_covers_a_child_that_keeps_the_output_open() {
        let outcome = sh("sleep 60 & echo started", b"", Duration::from_secs(1));
        assert!(outcome.timed_out);
        assert_eq!(outcome.output.out(), "started\n");
    }
}
