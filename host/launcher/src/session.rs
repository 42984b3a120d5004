//! Follows one command from the guest's boot to the last byte of its output.
//!
//! This thread never blocks on the guest or on the caller's streams, so time limits and signals
//! work whatever those do.

use std::io;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow, bail, ensure};
use rustix::process::{Signal, kill_current_process_group};
use vmpl_process::exit::{self, Exit};
use vmpl_process::signals::{self, Caught};
use vmpl_wire::plan::{Plan, System};
use vmpl_wire::{ANSWER_LIMIT, ToGuest, ToHost, VERSION};

use super::diagnosis::quote;
use super::link::{Event, Link};
use super::machine::Machine;
use super::publish::Listeners;
use super::terminal::{Key, Terminal};
use super::version_1;

pub const BOOT_LIMIT: Duration = Duration::from_secs(120);
pub const NOT_UP: &str = "the guest did not come up within 120s (--console FILE keeps its log)";
/// What mounting the shares and starting the command may add to a time limit.
const LAUNCH_GRACE: Duration = Duration::from_secs(20);
/// How long a command that is over its time has to die and deliver its output.
const KILL_LIMIT: Duration = Duration::from_secs(3);
/// The same, if it has left files that are on their way here.
const KEEP_LIMIT: Duration = Duration::from_secs(60);
/// How long the peers of published ports have to take what a command sent before it ended.
const DELIVERY_LIMIT: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);

pub enum Ending {
    Finished(Exit),
    /// A signal came while there was no command to pass it to.
    Abandoned(Exit),
    CannotRun(i32),
    TimedOut,
    MachineStopped,
}

enum Phase {
    Booting(Option<Box<System>>, Box<Plan>),
    Launching,
    Running,
    /// Since the command ended.
    Draining(Exit, Instant),
}

pub struct Session<'a> {
    /// `None` in a guest that stays.
    machine: Option<&'a mut Machine>,
    link: Link,
    terminal: Option<Terminal>,
    phase: Phase,
    has_input: bool,
    /// When the phase began, or the command.
    since: Instant,
    pinged: Option<Instant>,
    killed: Option<Instant>,
    /// The command itself was still running then.
    was_cut_short: bool,
    /// The guest may stop this process only after the user has pressed the key for it.
    may_suspend: bool,
    /// How to end if the command dies of SIGINT.
    interruption: Exit,
    open_outputs: usize,
    /// They are served once the command has started.
    listeners: Listeners,
    /// It takes the place of the command's status.
    failure: Option<anyhow::Error>,
    pub progress: Progress,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub has_started: bool,
    /// The guest has begun to send the files that the command left or changed.
    pub is_keeping: bool,
    /// It has sent them all.
    pub has_exited: bool,
    /// How many processes the guest's Linux has killed for want of memory.
    pub out_of_memory: u32,
}

impl<'a> Session<'a> {
    /// `own` is a guest that is booting for this command alone.
    pub fn new(
        own: Option<(&'a mut Machine, System)>,
        link: Link,
        terminal: Option<Terminal>,
        plan: Plan,
        listeners: Listeners,
    ) -> Self {
        let (machine, system) = own.unzip();
        Self {
            machine,
            open_outputs: link.outputs,
            link,
            terminal,
            has_input: plan.unreadable_stdin.is_none(),
            phase: Phase::Booting(system.map(Box::new), Box::new(plan)),
            since: Instant::now(),
            pinged: None,
            killed: None,
            was_cut_short: false,
            may_suspend: false,
            interruption: Exit::Status(exit::signaled(libc::SIGINT)),
            listeners,
            failure: None,
            progress: Progress::default(),
        }
    }

    pub fn run(&mut self, inbox: Receiver<Event>, timeout: Option<Duration>) -> Result<Ending> {
        loop {
            if let Ok(event) = inbox.recv_timeout(TICK)
                && let Some(ending) = self.handle(event)?
            {
                return Ok(ending);
            }
            if let Some(ending) = self.check(timeout)? {
                return Ok(ending);
            }
        }
    }

    fn check(&mut self, timeout: Option<Duration>) -> Result<Option<Ending>> {
        let passed = |start: Option<Instant>, limit| start.is_some_and(|t| t.elapsed() > limit);
        match self.phase {
            Phase::Booting(..) | Phase::Launching => {
                ensure!(self.since.elapsed() < BOOT_LIMIT, NOT_UP);
                let limit = timeout.filter(|_| matches!(self.phase, Phase::Launching));
                let limit = limit.map(|limit| limit.saturating_add(LAUNCH_GRACE));
                let is_late = limit.is_some_and(|limit| self.since.elapsed() > limit);
                return Ok(is_late.then_some(Ending::TimedOut));
            }
            Phase::Draining(exit, since)
                if self.open_outputs == 0
                    && (self.link.opener.is_drained() || since.elapsed() > DELIVERY_LIMIT) =>
            {
                return self.end(match self.was_cut_short {
                    true => Ending::TimedOut,
                    false => Ending::Finished(exit),
                });
            }
            Phase::Running | Phase::Draining(..) => {}
        }
        // No signal announces a move to the foreground.
        self.claim_terminal();
        if timeout.is_some_and(|limit| self.since.elapsed() > limit) {
            self.kill();
        }
        // Answers wait behind the files.
        ensure!(
            self.progress.is_keeping || !passed(self.pinged, ANSWER_LIMIT),
            "the guest has stopped answering"
        );
        let (since, limit) = match self.progress.is_keeping {
            true => (self.killed.or(self.pinged), KEEP_LIMIT),
            false => (self.killed, KILL_LIMIT),
        };
        match passed(since, limit) {
            true if self.killed.is_some() => self.end(Ending::TimedOut),
            true => bail!("the guest has stopped answering"),
            false => Ok(None),
        }
    }

    fn end(&mut self, ending: Ending) -> Result<Option<Ending>> {
        self.failure.take().map_or(Ok(Some(ending)), Err)
    }

    fn kill(&mut self) {
        if self.killed.is_none() {
            self.killed = Some(Instant::now());
            self.was_cut_short = !self.progress.is_keeping && !self.progress.has_exited;
            self.signal(libc::SIGKILL, true);
        }
    }

    /// Ends a command that must not go on, such as a sandbox without its log.
    fn fail(&mut self, error: anyhow::Error) {
        self.failure.get_or_insert(error);
        if matches!(self.phase, Phase::Running) {
            self.kill();
        }
    }

    fn handle(&mut self, event: Event) -> Result<Option<Ending>> {
        match event {
            Event::Guest(message) => return self.hear(message),
            Event::Signal(signal) => return Ok(self.forward(signal)),
            Event::PortFailed(error) if error.kind() == io::ErrorKind::InvalidData => {
                bail!("the guest sent {error}")
            }
            Event::PortFailed(_) | Event::DaemonEnded => return Ok(Some(Ending::MachineStopped)),
            Event::OutputEnded(result) => {
                self.open_outputs -= 1;
                // The command learns of a closed reader by SIGPIPE, as it would here.
                if let Err(error) = result
                    && error.kind() != io::ErrorKind::BrokenPipe
                    && !self.was_cut_short
                {
                    let error = anyhow!("cannot write the command's output: {error}");
                    self.failure.get_or_insert(error);
                }
            }
            Event::FileEnded(result) => {
                self.open_outputs -= 1;
                result.unwrap_or_else(|error| self.fail(error));
            }
            // Once the command has ended, it was only we who were reading ahead.
            Event::InputFailed(error) if matches!(self.phase, Phase::Running) => {
                self.fail(anyhow!("cannot read the command's input: {error}"));
            }
            Event::InputFailed(_) => {}
            Event::Key(Key::Interrupt) => {
                self.interruption = Exit::InterruptedByKey;
                self.ping();
            }
            Event::Key(Key::Quit) => self.ping(),
            Event::Key(Key::Suspend) => self.may_suspend = true,
        }
        Ok(None)
    }

    fn hear(&mut self, message: ToHost) -> Result<Option<Ending>> {
        self.phase = match (std::mem::replace(&mut self.phase, Phase::Running), message) {
            (Phase::Booting(system, plan), ToHost::Hello(version)) => {
                self.send_plan(version, system, plan)?;
                self.since = Instant::now();
                Phase::Launching
            }
            (Phase::Launching, ToHost::CannotRun(errno)) => {
                return Ok(Some(Ending::CannotRun(errno)));
            }
            (Phase::Launching, ToHost::Started) => {
                self.since = Instant::now();
                self.claim_terminal();
                self.progress.has_started = true;
                std::mem::take(&mut self.listeners).serve(&self.link.opener);
                if self.has_input {
                    self.link.open_input();
                }
                Phase::Running
            }
            (Phase::Running, ToHost::OutOfMemory(count)) => {
                self.progress.out_of_memory = count;
                Phase::Running
            }
            (Phase::Running, ToHost::Leftovers(_) | ToHost::Changes(_)) => {
                self.progress.is_keeping = true;
                Phase::Running
            }
            (Phase::Running, ToHost::Exited(status)) => self.exited(Exit::Status(status)),
            (Phase::Running, ToHost::Interrupted) => self.exited(self.interruption),
            (phase @ (Phase::Running | Phase::Draining(..)), ToHost::Suspended) => {
                if std::mem::take(&mut self.may_suspend) {
                    // What the key would have done: our parent may have to stop too.
                    kill_current_process_group(Signal::TSTP)?;
                } else {
                    self.signal(libc::SIGCONT, true);
                }
                phase
            }
            (phase, ToHost::Pong) => {
                self.pinged = None;
                phase
            }
            (_, ToHost::Failed(reason)) => bail!("in the guest: {}", quote(&reason)),
            _ => bail!("the guest sent a message out of turn"),
        };
        Ok(None)
    }

    fn exited(&mut self, exit: Exit) -> Phase {
        self.progress.has_exited = true;
        Phase::Draining(exit, Instant::now())
    }

    fn send_plan(
        &mut self,
        version: u32,
        system: Option<Box<System>>,
        mut plan: Box<Plan>,
    ) -> Result<()> {
        plan.now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        match (version, system) {
            (VERSION, system) => {
                if let Some(system) = system {
                    self.link.send(ToGuest::System(system, plan.now));
                }
                self.link.send(ToGuest::Plan(plan));
            }
            (1, Some(system)) => {
                // It always makes a pipe for stdin, which must not stay open for ever.
                self.has_input = true;
                let launch = version_1::migrate(*system, *plan, !self.listeners.is_empty())?;
                self.link.send_version_1(launch);
            }
            _ => bail!(
                "the image is for another version of vmpl (protocol {version}, not {VERSION})"
            ),
        }
        Ok(())
    }

    /// Stops this process, and with it the command, until it is continued.
    fn suspend(&mut self, is_running: bool) {
        if let Some(machine) = &mut self.machine {
            return machine.frozen(|| signals::suffer(libc::SIGTSTP));
        }
        // Other runs need the machine.
        if is_running {
            self.signal(libc::SIGTSTP, true);
            self.link.flush();
        }
        signals::suffer(libc::SIGTSTP);
    }

    fn forward(&mut self, signal: Caught) -> Option<Ending> {
        let running = matches!(self.phase, Phase::Running);
        match signal.number {
            libc::SIGWINCH if running => self.resize(),
            libc::SIGWINCH => {}
            libc::SIGTSTP => {
                self.terminal.iter_mut().for_each(Terminal::release);
                self.suspend(running);
                self.pinged = None;
                if running {
                    self.claim_terminal();
                    self.signal(libc::SIGCONT, true);
                } else if !matches!(self.phase, Phase::Draining(..)) {
                    self.since = Instant::now();
                }
            }
            number if running => {
                if number == libc::SIGINT {
                    self.interruption = Exit::Interrupted;
                }
                self.signal(number, signal.from_terminal);
                self.ping();
            }
            libc::SIGINT => return Some(Ending::Abandoned(Exit::Interrupted)),
            number => return Some(Ending::Abandoned(Exit::Status(exit::signaled(number)))),
        }
        None
    }

    fn claim_terminal(&mut self) {
        if self.terminal.as_mut().is_some_and(Terminal::claim) {
            self.resize();
        }
    }

    fn resize(&self) {
        if let Some(terminal) = &self.terminal {
            self.link.send(ToGuest::Resize(terminal.size()));
        }
    }

    fn signal(&self, number: i32, whole_group: bool) {
        self.link.send(ToGuest::Signal {
            number,
            whole_group,
        });
    }

    /// A command may ignore a signal, but a guest that has hung must not make us ignore it.
    fn ping(&mut self) {
        if self.pinged.is_none() {
            self.pinged = Some(Instant::now());
            self.link.send(ToGuest::Ping);
        }
    }
}
