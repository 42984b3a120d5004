//! Supervises a child, and stands in for it: to the caller, `vmpl run` stops, takes signals and ends
//! as the program does.
//!
//! The program stays in the caller's process group, so the terminal and pipelines work unchanged.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions, getpgid, getpgrp, getpid, waitpid};
use vmpl_files::destinations::Sink;
use vmpl_process::exit::{self, Exit};
use vmpl_process::message::say;
use vmpl_process::signals;

use super::Supervisor;
use super::outcome::{Cause, Outcome, Seen};
use super::program::Program;
use super::signal_witness::Witness;

pub(super) const TIME_LIMIT_REACHED: &str = "the program reached the time limit";

pub(super) fn time_left(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}

/// Turns every signal that can be blocked into something to read.
#[expect(unsafe_code, reason = "sets a signal's action")]
pub(super) fn take_over_signals() -> nix::Result<SignalFd> {
    SigSet::all().thread_block()?;
    // If it were ignored, Linux would throw the program's exit status away.
    // SAFETY: the default action runs none of our code.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    SignalFd::with_flags(
        &SigSet::all(),
        SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
    )
}

impl Supervisor {
    /// Runs `program` in the sandbox, ends the sandbox with it, and returns how to exit.
    pub(crate) fn run(
        mut self,
        program: &Program,
        time_limit: Option<Duration>,
    ) -> anyhow::Result<Exit> {
        let time_limit = time_limit
            .into_iter()
            .chain(self.policy.limits.wall_time)
            .min();
        (self.started, self.has_program) = (Instant::now(), true);
        let deadline = time_limit.and_then(|limit| self.started.checked_add(limit));
        // The children drop `self`. Were it the last holder, that would remove a new output file.
        let outputs = self.outputs.clone();
        let signals = take_over_signals().context("cannot take over signals")?;
        let (failure, report) = io::pipe().context("cannot start the program")?;
        let enclave = self.enclave.take();
        let Some(pid) = vmpl_process::fork().context("cannot start the program")? else {
            let (ticket, restrictions) = (self.sandbox.ticket, self.resources.restrictions());
            // If the supervisor dies now, the sandbox must be gone before we enter it.
            drop(self);
            let mut report = Some(report);
            let status = match enclave {
                Some(enclave) => enclave.serve(program, ticket, restrictions, || report = None),
                None => program.exec(ticket, restrictions),
            };
            let _ = report.map(|mut it| it.write_all(&[status]));
            vmpl_process::exit_child(status);
        };
        drop(report);
        // Its end of the socket stays open here, or ours would be readable for ever once it has ended.
        let _enclave = enclave;
        self.resources.pin(pid);
        let (witness, mut supervisor) =
            Witness::start(pid, self).context("cannot start the supervisor's helper")?;
        let _watchdog = supervisor.watchdog(deadline)?;
        if let Some(status) = supervisor.await_exec(pid, failure, &signals, deadline)? {
            waitpid(Some(pid), WaitOptions::empty()).context("cannot wait for the program")?;
            if status == exit::CANNOT_RUN {
                supervisor.observer.explain_launch();
            }
            return Ok(Exit::Status(status));
        }
        outputs.iter().try_for_each(Sink::release)?;
        let mut child = Child::new(pid, witness);
        let ended = loop {
            let signalled = supervisor.wait(Some(signals.as_fd()), time_left(deadline))?;
            if time_left(deadline) == Some(Duration::ZERO) {
                break None;
            }
            if signalled && let Some(status) = child.attend(&signals)? {
                break Some(status);
            }
        };
        let was_interrupted = child.part(ended);
        let outcome = supervisor.finish(ended.map_or(Seen::TimeLimit, Seen::Status))?;
        Ok(exit_after(&outcome, was_interrupted))
    }

    /// Returns the child's status if the program never ran. Exec closes `failure`; anything else
    /// that needs the supervisor ends the wait too.
    fn await_exec(
        &self,
        child: Pid,
        mut failure: PipeReader,
        signals: &SignalFd,
        deadline: Option<Instant>,
    ) -> anyhow::Result<Option<u8>> {
        let fds = [failure.as_fd(), signals.as_fd(), self.sandbox.as_fd()];
        let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let timeout = time_left(deadline).and_then(|left| Timespec::try_from(left).ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))
            .context("cannot wait for the program")?;
        // A child that is still on its way in would outlive the sandbox, and complain of that.
        if fds[0].revents().is_empty() && time_left(deadline) == Some(Duration::ZERO) {
            signals::send(child.as_raw_pid(), libc::SIGKILL);
        }
        let (has_failed, mut status) = (fds[0].revents().contains(PollFlags::IN), [0]);
        Ok((has_failed && failure.read_exact(&mut status).is_ok()).then_some(status[0]))
    }
}

/// How to end as the program has.
pub(super) fn exit_after(outcome: &Outcome, was_interrupted: bool) -> Exit {
    match outcome.cause {
        Some(Cause::Time) => say(TIME_LIMIT_REACHED),
        Some(Cause::Signal) if was_interrupted => return Exit::Interrupted,
        _ => {}
    }
    Exit::Status(outcome.status.unwrap_or(exit::FAILURE))
}

pub(super) struct Child {
    pid: Pid,
    witness: Witness,
    /// SIGINT has come from outside.
    interrupted: bool,
}

impl Child {
    pub fn new(pid: Pid, witness: Witness) -> Self {
        Self {
            pid,
            witness,
            interrupted: false,
        }
    }

    /// Passes on the signals that have come. Returns the child's status if it has ended.
    pub fn attend(&mut self, signals: &SignalFd) -> anyhow::Result<Option<ExitStatus>> {
        while let Some(received) = signals.read_signal().context("cannot read a signal")? {
            self.forward(&received);
        }
        self.follow()
    }

    /// Ends the witness. Returns whether the child has died of a SIGINT that we got too.
    pub fn part(self, ended: Option<ExitStatus>) -> bool {
        self.interrupted && ended.is_some_and(|status| status.signal() == Some(libc::SIGINT))
    }

    fn forward(&mut self, received: &siginfo) {
        let signal = received.ssi_signo.cast_signed();
        // `None` for the kernel, and so for the terminal.
        let sender = Pid::from_raw(received.ssi_pid.cast_signed().max(0));
        if signal == libc::SIGCHLD || [Some(getpid()), Some(self.witness.pid)].contains(&sender) {
            return;
        }
        self.interrupted |= signal == libc::SIGINT;
        let has_it = self.witness.saw(signal) && getpgid(Some(self.pid)) == Ok(getpgrp());
        if !has_it {
            signals::send(self.pid.as_raw_pid(), signal);
        }
    }

    /// Stops while the program is stopped. Returns its status if it has ended.
    fn follow(&self) -> anyhow::Result<Option<ExitStatus>> {
        let change = waitpid(Some(self.pid), WaitOptions::NOHANG | WaitOptions::UNTRACED);
        let Some((_, status)) = change.context("cannot wait for the program")? else {
            return Ok(None);
        };
        match status.stopping_signal() {
            Some(signal) => {
                self.witness.stop_supervisor(signal);
                Ok(None)
            }
            None => Ok(Some(ExitStatus::from_raw(status.as_raw()))),
        }
    }
}
