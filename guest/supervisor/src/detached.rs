//! The supervisor of a program that confines itself with `libvmpl.so`.
//!
//! [`vmpl_handoff::library`] describes how the library starts it.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::{Pid, Signal, getpid, pidfd_send_signal};

use vmpl_error::Error;
use vmpl_files::destinations::{Destinations, Sink};
use vmpl_handoff::library::{Answer, Handover, Supervise, TIME_IS_UP};
use vmpl_policy::{Call, ExecuteOnly, Policy, Source};
use vmpl_process::exit;
use vmpl_process::message::say;
use vmpl_wire::plan::{self, Outputs};

use super::foreground::{TIME_LIMIT_REACHED, time_left};
use super::outcome::Seen;
use super::{Supervisor, descriptors};

/// The device does not say when its last task has gone. Whoever reads the program's stderr waits
/// for us too, so we ask often at first, and seldom once the sandbox has outlived its client.
const FIRST_INTERVAL: Duration = Duration::from_millis(5);
const LAST_INTERVAL: Duration = Duration::from_millis(500);
/// How long the client may take to exit by itself when its time is up.
const GRACE: Duration = Duration::from_secs(1);

pub fn main(request: Supervise) -> anyhow::Result<u8> {
    let mut supervisor = match start(request) {
        Ok(supervisor) => supervisor,
        Err(error) => {
            // Before the answer, on which the program may exit.
            say(&error);
            answer(&Err(error.errno))?;
            return Ok(exit::FAILURE);
        }
    };
    if let Some(client) = client_pid() {
        supervisor.resources.pin(client);
    }
    let time_limit = supervisor.policy.limits.wall_time;
    let deadline = time_limit.and_then(|limit| Instant::now().checked_add(limit));
    let _watchdog = supervisor.watchdog(deadline)?;
    answer(&Ok(supervisor.handover()))?;
    let seen = supervisor.outlast_client(deadline)?;
    supervisor.finish(seen)?;
    Ok(0)
}

#[expect(unsafe_code, reason = "closes descriptors that it does not own")]
fn start(request: Supervise) -> Result<Supervisor, Error> {
    // First, since the paths may be relative, or name one of the descriptors.
    let path = request.policy.map(PathBuf::from);
    let policy = path.as_deref().map_or(Ok(Policy::built_in()), |path| {
        Source::read(path)?.parse_for_sandbox()
    });
    let policy =
        policy.map_err(|e| Error::new(e.raw_os_error().unwrap_or(libc::EINVAL), e.to_string()))?;
    let (mut destinations, mut protected) = (Destinations::default(), Vec::new());
    if let Some(path) = &path {
        destinations.spare("the policy", path)?;
        protected.extend(std::path::absolute(path));
    }
    if let Some(client) = client_pid() {
        let program = format!("/proc/{}/exe", client.as_raw_pid());
        destinations.spare("the program", program.as_ref())?;
    }
    let mut claim =
        |path: Option<OsString>| path.map(|it| destinations.claim(it.as_ref())).transpose();
    let outputs = Outputs {
        log: claim(request.log)?.map(Sink::lines),
        report: claim(request.report)?.map(Sink::one_line),
        trace: None,
        learned: None,
        missed: None,
    };
    protected.extend_from_slice(destinations.paths());
    if outputs.iter().any(Sink::is_stdout) {
        let message =
            "the supervisor does not have the program's stdout; use a file or /dev/stderr";
        return Err(Error::new(libc::EINVAL, message));
    }
    // SAFETY: this process has nothing else of its own open; they are all the program's.
    let closed =
        unsafe { descriptors::close_others(outputs.iter().flat_map(Sink::descriptors).collect()) };
    closed
        .and_then(|()| std::env::set_current_dir("/"))
        .map_err(|error| Error::os("detach the supervisor", error))?;
    let mut supervisor = Supervisor::new(policy, &plan::Sandbox::default(), outputs, None)?;
    supervisor.protect(&protected)?;
    supervisor.outputs.iter().try_for_each(Sink::release)?;
    Ok(supervisor)
}

fn answer(answer: &Answer) -> anyhow::Result<()> {
    vmpl_handoff::write(io::stdout(), answer).context("cannot answer libvmpl.so")
}

fn client_pid() -> Option<Pid> {
    let details = std::fs::read_to_string("/proc/self/fdinfo/0").ok()?;
    let number = details.lines().find_map(|line| line.strip_prefix("Pid:"))?;
    Pid::from_raw(number.trim().parse::<i32>().ok()?.max(0))
}

impl Supervisor {
    fn handover(&self) -> Handover {
        Handover {
            ticket: self.sandbox.ticket,
            execute_only: self.policy.code.execute_only != ExecuteOnly::Off,
            may_close: self.policy.always_allows(Call::CLOSE),
            timekeeper: self.policy.limits.wall_time.map(|_| getpid().as_raw_pid()),
            restrictions: self.resources.restrictions(),
        }
    }

    /// Takes events until the sandbox is empty and nobody can enter it any more, or until `deadline`.
    fn outlast_client(&mut self, deadline: Option<Instant>) -> Result<Seen, Error> {
        self.wait_for_client(deadline)?;
        let mut interval = FIRST_INTERVAL;
        while self.sandbox.status()?.tasks > 0 {
            let left = time_left(deadline).unwrap_or(interval);
            if left.is_zero() {
                return self.call_time().map(|()| Seen::TimeLimit);
            }
            self.wait(None, Some(interval.min(left)))?;
            interval = LAST_INTERVAL.min(interval * 2);
        }
        Ok(Seen::Nothing)
    }

    fn wait_for_client(&mut self, deadline: Option<Instant>) -> Result<(), Error> {
        let client = io::stdin();
        while time_left(deadline) != Some(Duration::ZERO)
            && !self.wait(Some(client.as_fd()), time_left(deadline))?
            && self.sandbox.status()?.flags == 0
        {}
        Ok(())
    }

    /// Only the client itself can exit with 124.
    fn call_time(&mut self) -> Result<(), Error> {
        let signal = Signal::from_named_raw(TIME_IS_UP).expect("it has a name");
        let _ = pidfd_send_signal(io::stdin(), signal);
        self.wait_for_client(Some(Instant::now() + GRACE))?;
        // First, since a full pipe on stderr would hold us up.
        self.sandbox.end()?;
        say(TIME_LIMIT_REACHED);
        Ok(())
    }
}
