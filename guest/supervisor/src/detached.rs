//! `vmpl supervise`: the supervisor of a program that confines itself with `libvmpl.so`.
//!
//! [`vmpl_device::handover`] describes how the library calls it.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::builder::{OsStringValueParser, TypedValueParser};
use rustix::process::{Pid, Signal, getpid, pidfd_send_signal};
use vmpl_abi::device::STATUS_KILLED;
use vmpl_device::Error;
use vmpl_device::handover::{self, Answer, Handover, TIME_IS_UP};
use vmpl_policy::{Call, ExecuteOnly, Policy, Source};

use super::foreground::{TIME_LIMIT_REACHED, time_left};
use super::{OutputPaths, Supervisor, Watch, say, sys};
use crate::destinations::{Destinations, Sink};
use crate::exit;

/// The device does not say when its last task has gone. Whoever reads the program's stderr waits
/// for us too, so we ask often at first, and seldom once the sandbox has outlived its client.
const FIRST_INTERVAL: Duration = Duration::from_millis(5);
const LAST_INTERVAL: Duration = Duration::from_millis(500);
/// How long the client may take to exit by itself when its time is up.
const GRACE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    // Any text, so that the library gets an answer whatever its caller passed.
    #[arg(long, allow_hyphen_values = true, value_parser = OsStringValueParser::new().map(PathBuf::from))]
    policy: Option<PathBuf>,

    #[command(flatten)]
    outputs: OutputPaths,
}

pub fn main(args: Args) -> anyhow::Result<u8> {
    let mut supervisor = match start(&args) {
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
    let _backstop = supervisor.backstop(deadline)?;
    answer(&Ok(supervisor.handover()))?;
    supervisor.outlast_client(deadline)?;
    supervisor.finish()?;
    Ok(0)
}

#[expect(unsafe_code, reason = "closes descriptors that it does not own")]
fn start(args: &Args) -> Result<Supervisor, Error> {
    // First, since the paths may be relative, or name one of the descriptors.
    let policy = args.policy.as_deref();
    let policy = policy.map_or(Ok(Policy::built_in()), |path| Source::read(path)?.parse());
    let mut policy =
        policy.map_err(|e| Error::new(e.raw_os_error().unwrap_or(libc::EINVAL), e.to_string()))?;
    crate::boot::toolchain::admit(&mut policy);
    let (mut destinations, mut protected) = (Destinations::default(), Vec::new());
    if let Some(path) = &args.policy {
        destinations.spare("the policy", path)?;
        protected.extend(std::path::absolute(path));
    }
    if let Some(client) = client_pid() {
        let program = format!("/proc/{}/exe", client.as_raw_pid());
        destinations.spare("the program", program.as_ref())?;
    }
    let outputs = args.outputs.claim(&mut destinations)?;
    protected.extend_from_slice(destinations.paths());
    let held = Vec::from_iter(outputs.iter().cloned());
    held.iter().try_for_each(Sink::hold)?;
    if held.iter().any(Sink::is_stdout) {
        let message =
            "the supervisor does not have the program's stdout; use a file or /dev/stderr";
        return Err(Error::new(libc::EINVAL, message));
    }
    // SAFETY: this process has nothing else of its own open; they are all the program's.
    let closed = unsafe { sys::close_others(held.iter().flat_map(Sink::descriptors).collect()) };
    closed
        .and_then(|()| std::env::set_current_dir("/"))
        .map_err(|error| Error::os("detach the supervisor", error))?;
    let mut supervisor = Supervisor::new(policy, None, outputs, Watch::default())?;
    supervisor.protect(&protected)?;
    held.iter().try_for_each(Sink::release)?;
    Ok(supervisor)
}

fn answer(answer: &Answer) -> anyhow::Result<()> {
    handover::send(io::stdout(), answer).context("cannot answer libvmpl.so")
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
    fn outlast_client(&mut self, deadline: Option<Instant>) -> Result<(), Error> {
        self.wait_for_client(deadline)?;
        let mut interval = FIRST_INTERVAL;
        while self.sandbox.status()?.tasks > 0 {
            let left = time_left(deadline).unwrap_or(interval);
            if left.is_zero() {
                return self.call_time();
            }
            self.wait(None, Some(interval.min(left)))?;
            interval = LAST_INTERVAL.min(interval * 2);
        }
        Ok(())
    }

    fn wait_for_client(&mut self, deadline: Option<Instant>) -> Result<(), Error> {
        let client = io::stdin();
        while time_left(deadline) != Some(Duration::ZERO)
            && !self.wait(Some(client.as_fd()), time_left(deadline))?
            && self.sandbox.status()?.flags & STATUS_KILLED == 0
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
