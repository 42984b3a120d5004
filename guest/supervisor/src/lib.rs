//! The process that owns a sandbox from outside: it compiles the policy, reads the events, and takes
//! the sandbox with it when it dies.
//!
//! It is trusted to set the sandbox up as the policy says. After that no verdict depends on it, so a
//! program gains nothing by racing it. It does read the program's memory and files, all of which are
//! hostile, in order to explain what was refused.
//!
//! `vmpl run` gives it a [`Job`]; `libvmpl.so` starts a [`detached`] one. A [`remote`] one has no sandbox,
//! but a program on a worker.

mod address;
mod audit;
mod closing;
mod decode;
mod denials;
mod descriptors;
pub mod detached;
mod enclave;
mod foreground;
mod harmless;
mod helper;
mod incident;
mod job;
mod json;
mod learner;
mod log;
mod mapper;
mod net;
mod observer;
mod outcome;
mod probe;
mod program;
pub mod records;
mod refusal;
pub mod remote;
mod report;
pub mod resources;
mod signal_witness;
mod summary;
mod tally;
mod task;
mod text;
mod toolchains;
mod trace;
mod tree;
mod uses;
mod watchdog;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vmpl_abi::device::{Event, PROTECTION_KEYS, PROTECTION_RMP};
use vmpl_device::{Device, Sandbox, Settings};
use vmpl_error::Error;
use vmpl_files::destinations::Sink;
use vmpl_policy::{Code, ExecuteOnly, Policy};
use vmpl_process::message::say;
use vmpl_wire::plan::{self, Mode, Outputs};
use zerocopy::FromZeros;

use closing::Closing;
use enclave::{Enclave, Reports};
pub use job::{Job, Origin};
use log::Context;
use mapper::{Files, Mapper};
use net::resolver::{self, Resolver};
use observer::Observer;
use outcome::{Outcome, Seen, Signs};
use resources::Resources;
use watchdog::Watchdog;

const _: () = assert!(vmpl_filter::MAX_SIZE == vmpl_abi::device::MAX_FILTER_SIZE as usize);

const EVENT_BATCH: usize = 256;

struct Supervisor {
    sandbox: Arc<Sandbox>,
    /// `None` if no code is protected.
    mapper: Option<Mapper>,
    /// `None` if `[net]` lists no name.
    resolver: Option<Resolver>,
    /// When the program was started.
    started: Instant,
    /// The first process is our child, so we learn its status.
    has_program: bool,
    /// For an enclave: what its server needs, until that has started, and what it reports.
    enclave: Option<Enclave>,
    reports: Option<Reports>,
    policy: Policy,
    files: Files,
    observer: Observer,
    /// They hold their lines back until the program has started.
    outputs: Outputs<Sink>,
    /// Last, since its cgroup can go only after the sandbox.
    resources: Resources,
}

impl Supervisor {
    /// Creates a sandbox that has no task yet. Every entry comes through here, so here the image's
    /// policy is bound.
    fn new(
        mut policy: Policy,
        options: &plan::Sandbox,
        outputs: Outputs<Sink>,
        program: Option<PathBuf>,
    ) -> Result<Self, Error> {
        outputs.iter().try_for_each(Sink::hold)?;
        toolchains::admit(&mut policy);
        let device = Device::open()?;
        if let Some(image) = records::image_policy()? {
            policy.bind(image);
        }
        if options.enclave {
            enclave::check_code(&policy, options.execute_only)?;
            (policy.code.execute_only, policy.speed) =
                (ExecuteOnly::Off, vmpl_policy::Speed::PLAIN);
        }
        let resources = Resources::prepare(&policy, options, outputs.report.is_some())?;
        let probes = probe::find_all(&options.probes)
            .map_err(|error| Error::new(libc::EINVAL, format!("{error:#}")))?;
        let filter = compile(&policy, options.mode);
        let mut observer = Observer::new(&policy, options, outputs.clone(), program)?;
        let execute_only = policy.code.execute_only != ExecuteOnly::Off;
        let settings = Settings {
            level: options.level,
            execute_only,
            inspect: observer.needs_inspection(),
            trace: observer.needs_trace && !options.enclave,
            hotcalls: policy.has_hotcalls(),
            memory_pool: policy.speed.memory_pool,
            cpu_time: policy.limits.cpu_time,
            disk: policy.limits.disk,
        };
        let sandbox = device.create(&filter, settings)?;
        let own = Some(&policy).filter(|_| options.mode == Mode::Enforce);
        for enforced in own.into_iter().chain(policy.image()) {
            resources::enforce_deny_list(&sandbox, enforced)?;
        }
        if let Some(failures) = observer.failures_to_watch() {
            sandbox.watch(failures)?;
        }
        for (file, offset) in probes {
            sandbox.add_probe(&file, offset)?;
        }
        if execute_only {
            check_protection(sandbox.protection, &policy.code)?;
        }
        let layers = net::layers(&policy, options.mode == Mode::Enforce);
        let enforced = layers.iter().try_for_each(|it| it.enforce(&sandbox));
        enforced.map_err(|error| Error::os("enforce [net]", error))?;
        let files = Files::default();
        let context = Context {
            policy: &policy,
            files: &files,
        };
        let resolver = resolver::start(&sandbox, &policy, &layers, |news| {
            observer.hear(news, context)
        })?;
        let mapper = execute_only.then(|| mapper::start(&sandbox, &policy.code));
        let mapper = mapper.transpose();
        let pair = options.enclave.then(Reports::pair).transpose();
        let (reports, reporter) = pair
            .map_err(|error| Error::os("start the enclave", error))?
            .unzip();
        let disclosure = observer.disclosure();
        let mut supervisor = Self {
            enclave: reporter.map(|reporter| Enclave::new(&policy, filter, disclosure, reporter)),
            reports,
            sandbox: Arc::new(sandbox),
            mapper: mapper.map_err(|error| Error::os("start the code mapper", error))?,
            resolver,
            started: Instant::now(),
            has_program: false,
            policy,
            files,
            observer,
            outputs,
            resources,
        };
        if supervisor.resolver.is_some() {
            supervisor.protect(&resolver::SETTINGS.map(PathBuf::from))?;
        }
        Ok(supervisor)
    }

    /// Keeps the sandbox from changing, creating, moving or redirecting `paths`, whatever its policy.
    fn protect(&mut self, paths: &[PathBuf]) -> Result<(), Error> {
        paths.iter().try_for_each(|path| {
            let protected = vmpl_confine::protect(&self.sandbox, path);
            protected.map_err(|error| Error::os(format_args!("protect {}", path.display()), error))
        })?;
        self.observer.protect(paths);
        self.watch_failures()
    }

    /// The same for whatever marks a repository, at any depth beneath `top`.
    fn protect_work_tree(&mut self, top: &Path) -> Result<(), Error> {
        let protected =
            vmpl_confine::protect_names(&self.sandbox, top, &vmpl_files::repository::MARKS);
        protected.map_err(|error| Error::os(format_args!("protect {}", top.display()), error))?;
        self.observer.protect_repositories(top);
        self.watch_failures()
    }

    /// Has the summary and the log name what the host's file servers refuse: `paths`, and repositories.
    fn explain_the_hosts_refusals(&mut self, paths: &[PathBuf]) -> Result<(), Error> {
        self.observer.protect(paths);
        self.observer.protect_repositories("/".as_ref());
        self.watch_failures()
    }

    fn watch_failures(&self) -> Result<(), Error> {
        let failures = self.observer.failures_to_watch();
        failures.map_or(Ok(()), |failures| self.sandbox.watch(failures))
    }

    fn watchdog(&self, deadline: Option<Instant>) -> Result<Option<Watchdog>, Error> {
        let sandbox = Arc::downgrade(&self.sandbox);
        Watchdog::arm(deadline, move || {
            sandbox.upgrade().is_none_or(|it| it.end().is_ok())
        })
    }

    /// Waits for events, for `other` or at most for `timeout`. Returns whether `other` is readable.
    fn wait(
        &mut self,
        other: Option<BorrowedFd>,
        timeout: Option<Duration>,
    ) -> Result<bool, Error> {
        let ours = [
            Some(self.sandbox.as_fd()),
            self.mapper.as_ref().map(AsFd::as_fd),
            self.resolver.as_ref().map(AsFd::as_fd),
            self.reports.as_ref().map(AsFd::as_fd),
        ];
        let fds = other.into_iter().chain(ours.into_iter().flatten());
        let mut fds = Vec::from_iter(fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let timeout = timeout.into_iter().chain(self.observer.patience()).min();
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))
            .map_err(|errno| Error::os("wait for the sandbox", errno.into()))?;
        let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
        let other = other.is_some() && ready.next() == Some(true);
        let events = ready.any(|ready| ready);
        if events {
            self.take_events()?;
        } else {
            self.observer.flush()?;
        }
        Ok(other)
    }

    /// Takes one batch, so that a flood delays nothing else. Returns whether there were any.
    fn take_events(&mut self) -> Result<bool, Error> {
        let mut buffer = [Event::new_zeroed(); EVENT_BATCH];
        let events = self.sandbox.read_events(&mut buffer)?;
        // Second, so that we know every file that the events name.
        if let Some(mapper) = &self.mapper {
            self.files.collect(mapper)?;
        }
        let context = Context {
            policy: &self.policy,
            files: &self.files,
        };
        // An address is known here before the program can use it.
        let mut news = 0;
        while let Some(resolver) = self.resolver.as_ref().filter(|_| news < EVENT_BATCH)
            && let Some(next) = resolver.receive()?
        {
            self.observer.hear(next, context);
            news += 1;
        }
        for event in events {
            self.observer.take(event, context);
        }
        let reported = self
            .reports
            .as_mut()
            .and_then(|it| it.take(&mut self.observer, context));
        // First, so that a line of the trace comes before the output of the calls after it.
        self.observer.flush()?;
        match &self.reports {
            Some(reports) if reported == Some(true) => reports.release(),
            Some(_) => {}
            None => self.sandbox.release()?,
        }
        Ok(!events.is_empty() || reported.is_some() || news > 0)
    }

    /// Ends the sandbox and writes the outputs.
    fn finish(mut self, seen: Seen) -> Result<Outcome, Error> {
        let wall_time = self.started.elapsed();
        let status = self.sandbox.end()?;
        // Any process of the guest could keep it talking.
        let resolver_limit = Instant::now() + Duration::from_secs(1);
        while self.take_events()? {
            self.resolver.take_if(|_| Instant::now() > resolver_limit);
        }
        let reached = self.sandbox.protection;
        drop((self.mapper, self.resolver, self.sandbox));
        let signs = Signs {
            seen,
            flags: status.flags,
            lacked_memory: self.resources.lacked_memory(),
            enclave: self.reports.as_ref().and_then(|it| it.ending),
        };
        let (cause, exit_status) = signs.verdict().unzip();
        let outcome = Outcome {
            // A program that confined itself may have ended in any way.
            status: exit_status.filter(|_| self.has_program),
            cause,
            wall_seconds: outcome::seconds(wall_time),
            cpu_seconds: outcome::seconds(Duration::from_nanos(status.cpu_ns)),
            peak_memory_bytes: self.resources.peak_memory(),
        };
        let context = Context {
            policy: &self.policy,
            files: &self.files,
        };
        if let Some((reports, file)) = self.reports.as_ref().zip(self.outputs.missed) {
            // It is only advice.
            let _ = reports.missed.write(file);
        }
        let limit = cause.and_then(|it| self.resources.describe(it));
        let refused_tasks = self.reports.map_or(0, |it| it.refused_tasks);
        let closing = Closing {
            outcome,
            lost: status.dropped_events,
            lines: Vec::from_iter(
                self.resources
                    .finish(refused_tasks)
                    .into_iter()
                    .chain(limit),
            ),
            protection: reached,
        };
        closing.write(self.observer, context, self.outputs.report)
    }
}

fn compile(policy: &Policy, mode: Mode) -> Vec<u8> {
    match mode {
        Mode::Enforce => policy.compile(),
        Mode::Audit | Mode::Learn => policy.compile_audit(),
    }
}

fn check_protection(reached: u32, code: &Code) -> Result<(), Error> {
    const KEYS: &str = "this machine refuses execute-only pages in the RMP";
    let refuse = |message| Err(Error::new(libc::EOPNOTSUPP, message));
    match reached {
        PROTECTION_RMP => Ok(()),
        PROTECTION_KEYS if code.require_rmp => {
            refuse(format!("{KEYS}, and the policy has require_rmp"))
        }
        PROTECTION_KEYS if code.execute_only == ExecuteOnly::Strict => refuse(format!(
            "{KEYS}, and execute_only = \"strict\" does not accept a protection key, which the \
             program can open; \"auto\" does"
        )),
        PROTECTION_KEYS => {
            say(format_args!(
                "{KEYS}; the code is guarded only by protection keys, which the program can open"
            ));
            Ok(())
        }
        _ => refuse("this machine cannot make code execute-only".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use vmpl_abi::device::PROTECTION_OFF;

    use super::*;

    #[test]
    fn a_weaker_protection_passes_only_where_the_policy_accepts_it() {
        let auto = Code::default();
        let (mut required, mut strict) = (auto.clone(), auto.clone());
        required.require_rmp = true;
        strict.execute_only = ExecuteOnly::Strict;
        for (code, accepts_keys) in [(auto, true), (required, false), (strict, false)] {
            assert!(check_protection(PROTECTION_RMP, &code).is_ok());
            assert_eq!(
                check_protection(PROTECTION_KEYS, &code).is_ok(),
                accepts_keys
            );
            assert!(check_protection(PROTECTION_OFF, &code).is_err());
        }
    }
}
