//! One command, from its checks to its exit status, whether its guest is new or stays.

use std::ffi::OsString;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use vmpl_files::destinations::{Destinations, Sink};
use vmpl_process::exit::{self, Exit};
use vmpl_process::message::say;
use vmpl_process::signals;
use vmpl_wire::plan::{Plan, System};

use super::boot::Setting;
use super::changes::Changes;
use super::kept::{self, Keeper};
use super::link::{Endpoints, Event, Events, Link};
use super::machine::Machine;
use super::publish::Listeners;
use super::session::{Ending, Progress, Session};
use super::stdio::Stdio;
use super::terminal::Terminal;
use super::toolchain::{self, Toolchains};
use super::{EMULATED, Job, Options, diagnosis, plan, rootfs};

pub struct Run {
    pub job: Job,
    pub tools: Toolchains,
    /// In the guest.
    pub directory: PathBuf,
    /// For the process that init starts, which is the supervisor if there is one.
    pub variables: Vec<(OsString, OsString)>,
    pub changes: Option<Changes>,
    listeners: Listeners,
    timeout: Option<Duration>,
}

/// It has this process's standard streams and signals.
pub struct Ready {
    run: Run,
    plan: Plan,
    stdio: Stdio,
    memory_mib: u64,
    notice: Option<&'static str>,
    pub events: Events,
    inbox: mpsc::Receiver<Event>,
}

pub struct Ended {
    ending: Result<Ending>,
    progress: Progress,
    program: OsString,
    programs: Vec<PathBuf>,
    memory_mib: u64,
    leftovers: Keeper<Option<String>>,
    changes: Option<(PathBuf, Keeper<()>)>,
}

impl Run {
    /// Completes the command, and adds its toolchains to the shares. The caller is in `directory`.
    pub fn new(
        options: &Options,
        mut job: Job,
        setting: &mut Setting,
        directory: &Path,
    ) -> Result<Self> {
        if job.bundle().is_some() {
            // It brings its own command, environment and files.
            return Ok(Self::bare(options, job, Listeners::default()));
        }
        let image = setting.image.as_ref();
        if let Some(image) = image {
            job.command = rootfs::command(image, job.command);
        }
        if job.command.is_empty() {
            let is_trusted = job.confined.is_none();
            ensure!(
                is_trusted,
                "the guest has no usual command; give one after --"
            );
            job.command.push("/bin/sh".into());
        }
        let images = image.iter().flat_map(|it| it.environment.clone());
        let images = images.map(|(name, value)| (name.into(), value.into()));
        let asked = setting.variables.iter().cloned().chain(options.variables());
        let mut variables = Vec::from_iter(images.chain(asked));
        if let Some(confined) = &mut job.confined {
            confined.sandbox.variables.clone_from(&variables);
            // Init looks for the program there. The supervisor runs nothing else by name.
            variables.retain(|(name, _)| name == "PATH");
        }
        let caller = std::env::vars_os().chain(variables.clone()).collect();
        let show = || toolchain::show(&mut setting.shares, &caller, directory, &job.command[0]);
        Ok(Self {
            tools: image.is_none().then(show).unwrap_or_default(),
            job,
            directory: image
                .and_then(rootfs::directory)
                .map_or(directory.into(), Into::into),
            variables,
            changes: None,
            listeners: Listeners::default(),
            timeout: options.timeout,
        })
    }

    /// For a command that needs nothing of the host's system.
    pub fn bare(options: &Options, job: Job, listeners: Listeners) -> Self {
        Self {
            job,
            tools: Toolchains::default(),
            directory: "/".into(),
            variables: Vec::new(),
            changes: None,
            listeners,
            timeout: options.timeout,
        }
    }

    /// Why the guest cannot find the program, if that is known already.
    pub fn not_shared(&self) -> Option<String> {
        let missing = &self.tools.missing;
        (!missing.is_empty()).then(|| diagnosis::not_shared(&self.job.command[0], missing))
    }

    /// Takes the ports and the directory that the run needs on the host.
    pub fn claim(
        &mut self,
        options: &Options,
        setting: &Setting,
        destinations: &mut Destinations,
    ) -> Result<()> {
        destinations.spare_command(&self.tools.programs, &self.job.command)?;
        self.listeners = Listeners::bind(&options.publish)?;
        let bundle = (self.job.confined.as_mut()).and_then(|it| it.sandbox.bundle.as_mut());
        if let Some(bundle) = bundle
            && let Some(address) = bundle.listen
        {
            let (host, guest) = self.listeners.add(address)?;
            (bundle.published, bundle.listen) = (Some(host), Some(guest));
        }
        let claim = |path| Changes::claim(path, &setting.shares);
        self.changes = options.changes.as_deref().map(claim).transpose()?;
        Ok(())
    }

    /// What a sandbox must not change: its policy, and the records of it.
    pub fn own_files(&self, destinations: &Destinations) -> Vec<PathBuf> {
        let inputs = self.job.confined.iter().flat_map(|it| &it.protected);
        let changes = self.changes.iter().map(|it| &it.path);
        let all = inputs.chain(destinations.paths()).chain(changes);
        all.cloned().collect()
    }

    /// Call it on the main thread, before there are others.
    pub fn take_over(self, setting: &Setting, unserved: &plan::Unserved) -> Result<Ready> {
        let (stdio, guest_stdio) = Stdio::take().context("cannot use the standard streams")?;
        let mut plan = plan::make(&self, setting, unserved, guest_stdio)?;
        plan.unreadable_stdin = stdio.unreadable;
        let (events, inbox) = mpsc::sync_channel(64);
        signals::catch({
            let events = events.clone();
            move |signal| drop(events.send(Event::Signal(signal)))
        });
        Ok(Ready {
            // A supervisor says it, once its own set-up has succeeded.
            notice: (setting.is_emulated && self.job.confined.is_none()).then_some(EMULATED),
            run: self,
            plan,
            stdio,
            memory_mib: setting.memory_mib,
            events,
            inbox,
        })
    }
}

impl Ready {
    /// Serves the init at `port` until the run is over. `own` is a guest that is booting for it alone.
    pub fn follow(
        self,
        port: UnixStream,
        own: Option<(&mut Machine, System)>,
        log: Option<Sink>,
    ) -> Result<Ended> {
        let Self {
            run,
            stdio,
            memory_mib,
            ..
        } = self;
        // An honest archive is no larger than the guest's memory.
        let limit = memory_mib << 20;
        let (leftovers, for_leftovers) = Keeper::start(move |it| kept::keep(it, limit))?;
        let keep = |changes: Changes| {
            let path = changes.path.clone();
            let started = Keeper::start(move |it| changes.unpack(it, limit));
            started.map(|(keeper, writer)| ((path, keeper), writer))
        };
        let (changes, for_changes) = run.changes.map(keep).transpose()?.unzip();
        let files = run
            .job
            .confined
            .iter()
            .flat_map(|it| it.outputs.iter().cloned());
        let ends = Endpoints {
            input: stdio.input,
            keys: stdio.terminal.iter().flat_map(Terminal::keys).collect(),
            outputs: stdio.outputs,
            files: files.collect(),
            log,
            leftovers: Some(for_leftovers),
            changes: for_changes,
            notice: self.notice,
        };
        let is_channel = own.is_none();
        let link = Link::start(port.try_clone()?, ends, &self.events)?;
        let mut session = Session::new(own, link, stdio.terminal, self.plan, run.listeners);
        let ending = session.run(self.inbox, run.timeout);
        if is_channel {
            // That ends whatever is left of the run, and our reader.
            let _ = port.shutdown(Shutdown::Both);
        }
        Ok(Ended {
            ending,
            progress: session.progress,
            program: run.job.command[0].clone(),
            programs: run.tools.programs,
            memory_mib,
            leftovers,
            changes,
        })
    }
}

impl Ended {
    /// Call it once the port has closed. A `loss` of writes takes the place of the command's status,
    /// and `cause` says why the port has closed early.
    pub fn conclude(
        self,
        mut loss: Option<String>,
        cause: impl FnOnce() -> String,
    ) -> Result<Exit> {
        let progress = self.progress;
        if progress.out_of_memory > 0 {
            say(diagnosis::out_of_memory(
                progress.out_of_memory,
                self.memory_mib,
            ));
        }
        if let Some((path, keeper)) = self.changes.filter(|_| progress.has_started) {
            let cut_off = (!progress.has_exited).then(|| anyhow!("the run was cut off"));
            if let Some(error) = keeper.finish().err().or(cut_off) {
                let message = format!("{} lacks some of the changes: {error:#}", path.display());
                match (&self.ending, &loss) {
                    (Ok(Ending::Finished(_)), None) => loss = Some(message),
                    _ => say(message),
                }
            }
        }
        if progress.is_keeping {
            let kept = self.leftovers.finish();
            let kept =
                kept.context("cannot keep the files that the command left in the guest's memory")?;
            kept.into_iter().for_each(say);
        }
        let (status, message) = match self.ending? {
            Ending::Finished(_) if let Some(message) = loss => bail!(message),
            Ending::Finished(exit) | Ending::Abandoned(exit) => return Ok(exit),
            Ending::MachineStopped => bail!(cause()),
            Ending::CannotRun(errno) => diagnosis::cannot_run(&self.program, errno, &self.programs),
            Ending::TimedOut => {
                loss.into_iter().for_each(say);
                (exit::TIMED_OUT, "the time limit was reached".into())
            }
        };
        say(message);
        Ok(Exit::Status(status))
    }
}
