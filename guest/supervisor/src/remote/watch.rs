//! The supervisor's side of a run on a worker: it takes the reports, and holds the limits on time.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use vmpl_abi::device::{PROTECTION_OFF, STATUS_OVER_CPU, STATUS_OVER_DISK};
use vmpl_error::Error;
use vmpl_files::destinations::Sink;
use vmpl_policy::{Limits, Policy};
use vmpl_process::exit::{self, Exit};
use vmpl_process::message::say;
use vmpl_wire::plan::Outputs;

use crate::closing::Closing;
use crate::enclave::Reports;
use crate::foreground::{Child, exit_after, time_left};
use crate::log::Context;
use crate::mapper::Files;
use crate::observer::Observer;
use crate::outcome::{Outcome, Seen, Signs, seconds};
use crate::resources;
use crate::watchdog::Watchdog;

const NEVER_STARTED: &str = "the time limit was reached before the worker took the job";

/// The server's process, by a descriptor that no other can come to have. It ends when this is dropped.
struct ServerProcess(Arc<OwnedFd>);

impl ServerProcess {
    fn watchdog(&self, deadline: Option<Instant>) -> Result<Option<Watchdog>, Error> {
        let process = self.0.clone();
        Watchdog::arm(deadline, move || {
            // It fails only if the server has ended.
            let _ = process::pidfd_send_signal(process, Signal::KILL);
            true
        })
    }

    fn end(&self) {
        if process::pidfd_send_signal(&self.0, Signal::KILL).is_ok() {
            let id = WaitId::PidFd(self.0.as_fd());
            let _ = process::waitid(id, WaitIdOptions::EXITED);
        }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        self.end();
    }
}

pub struct Watch {
    server: ServerProcess,
    policy: Policy,
    observer: Observer,
    outputs: Outputs<Sink>,
    reports: Reports,
    /// The server has closed its end of the reports.
    is_silent: bool,
    /// When the worker took the job.
    started: Option<Instant>,
}

impl Watch {
    pub fn new(
        server: Pid,
        policy: Policy,
        observer: Observer,
        outputs: Outputs<Sink>,
        reports: Reports,
    ) -> Result<Self> {
        let server = process::pidfd_open(server, PidfdFlags::empty());
        Ok(Self {
            server: ServerProcess(server.context("cannot watch the server")?.into()),
            policy,
            observer,
            outputs,
            reports,
            is_silent: false,
            started: None,
        })
    }

    /// The time in the queue counts toward `deadline`, but not toward the policy's `wall_time`.
    pub fn follow(
        mut self,
        mut child: Child,
        signals: &SignalFd,
        mut deadline: Option<Instant>,
        on_start: impl FnOnce(),
    ) -> Result<Exit> {
        let mut _watchdog = self.server.watchdog(deadline)?;
        let mut on_start = Some(on_start);
        let ended = loop {
            let signalled = self.wait(signals, time_left(deadline))?;
            if let Some(start) = self.started
                && let Some(on_start) = on_start.take()
            {
                on_start();
                let own = (self.policy.limits.wall_time).and_then(|it| start.checked_add(it));
                deadline = deadline.into_iter().chain(own).min();
                _watchdog = self.server.watchdog(deadline)?;
            }
            if time_left(deadline) == Some(Duration::ZERO) || self.flags() != 0 {
                break None;
            }
            if signalled && let Some(status) = child.attend(signals)? {
                break Some(status);
            }
        };
        let was_interrupted = child.part(ended);
        self.server.end();
        while self.take_report()? {}
        match self.started {
            Some(start) => self.finish(start.elapsed(), ended, was_interrupted),
            None => Ok(match ended {
                _ if was_interrupted => Exit::Interrupted,
                Some(status) => Exit::Status(exit::of(status)),
                None => {
                    say(NEVER_STARTED);
                    Exit::Status(exit::TIMED_OUT)
                }
            }),
        }
    }

    /// Waits for a report, for a signal or at most for `timeout`. Returns whether there is a signal.
    fn wait(&mut self, signals: &SignalFd, timeout: Option<Duration>) -> Result<bool> {
        let mut fds = vec![PollFd::new(signals, PollFlags::IN)];
        fds.extend((!self.is_silent).then(|| PollFd::new(&self.reports, PollFlags::IN)));
        let timeout = timeout.into_iter().chain(self.observer.patience()).min();
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))
            .context("cannot wait for the server")?;
        let signalled = !fds[0].revents().is_empty();
        self.is_silent |= fds.iter().any(|it| it.revents().contains(PollFlags::HUP));
        self.take_report()?;
        Ok(signalled)
    }

    /// Takes one, so that a flood delays nothing else. Returns whether there was any.
    fn take_report(&mut self) -> Result<bool, Error> {
        let (policy, files) = (&self.policy, &Files::default());
        let waits = self
            .reports
            .take(&mut self.observer, Context { policy, files });
        if self.reports.has_started && self.started.is_none() {
            self.started = Some(Instant::now());
            self.outputs.iter().try_for_each(Sink::release)?;
        }
        // First, so that a line of the trace comes before the output of the calls after it.
        self.observer.flush()?;
        if waits == Some(true) {
            self.reports.release();
        }
        Ok(waits.is_some())
    }

    fn cpu_time(&self) -> Duration {
        Duration::from_nanos(self.reports.usage.unwrap_or_default().cpu_nanoseconds)
    }

    /// The limit that has been reached, as the module would say it.
    fn flags(&self) -> u32 {
        match self.policy.limits.cpu_time {
            Some(limit) if self.cpu_time() >= limit => STATUS_OVER_CPU,
            _ if self.reports.is_over_disk => STATUS_OVER_DISK,
            _ => 0,
        }
    }

    /// `ended` is the server's status, unless a limit has ended it.
    fn finish(
        self,
        wall_time: Duration,
        mut ended: Option<ExitStatus>,
        was_interrupted: bool,
    ) -> Result<Exit> {
        let ending = self.reports.ending;
        // It takes every signal for the program, so it has crashed, or has got SIGKILL.
        if let Some(signal) = ended.and_then(|it| it.signal())
            && ending.is_none()
            && !was_interrupted
        {
            say(format_args!(
                "the worker's server here was killed by signal {signal}"
            ));
            ended = Some(ExitStatus::from_raw(i32::from(exit::FAILURE) << 8));
        }
        let signs = Signs {
            seen: ended.map_or(Seen::TimeLimit, Seen::Status),
            flags: self.flags(),
            lacked_memory: false,
            enclave: ending,
        };
        let (cause, status) = signs.verdict().unzip();
        let limits = self.policy.limits;
        let lines = [
            resources::describe_refused_tasks(limits, self.reports.refused_tasks),
            cause.and_then(|it| resources::describe_limit(it, limits, Limits::default())),
        ];
        let closing = Closing {
            outcome: Outcome {
                status,
                cause,
                wall_seconds: seconds(wall_time),
                cpu_seconds: seconds(self.cpu_time()),
                peak_memory_bytes: self.reports.usage.map(|it| it.peak_memory),
            },
            lost: 0,
            lines: lines.into_iter().flatten().collect(),
            protection: PROTECTION_OFF,
        };
        let (policy, files) = (&self.policy, &Files::default());
        let context = Context { policy, files };
        let outcome = closing.write(self.observer, context, self.outputs.report)?;
        Ok(exit_after(&outcome, was_interrupted))
    }
}
