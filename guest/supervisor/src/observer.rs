//! Turns the sandbox's events into the summary, the log, the trace and the learned entries.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use vmpl_abi::device::{
    ACTION_ALLOW, ACTION_FAULT, ACTION_LOG, ACTION_PROBE, ACTION_RETURN, ACTION_SIGNAL,
    EVENT_WAITING, Event, Failures,
};
use vmpl_error::Error;
use vmpl_files::destinations::Sink;
use vmpl_outside::Disclosure;
use vmpl_policy::{Call, Policy};
use vmpl_process::message::say;
use vmpl_wire::plan::{self, Mode, Outputs, Probe};
use zerocopy::FromZeros;

use super::audit::Auditor;
use super::decode::{Decoded, Value};
use super::denials::Denials;
use super::harmless::{Sockets, is_harmless};
use super::incident::{Incident, Outcome, Verdict};
use super::learner::Learner;
use super::log::{Context, Log, Record};
use super::net::resolver::News;
use super::refusal::Cause;
use super::summary::{Ending, Summary};
use super::task::Task;
use super::trace::{self, Trace};
use super::tree;
use super::uses::{self, Use};

/// A call that takes longer is shown before it returns.
const PATIENCE: Duration = Duration::from_millis(500);
/// A thread that is killed in a call never returns from it. So many of those may pile up.
const MAX_DEAD: usize = 256;

/// A call that Linux is running.
struct Running {
    call: Call,
    event: Event,
    /// Only where it is traced or logged.
    decoded: Option<Decoded>,
    /// `None` if they could not be read.
    uses: Option<Vec<Use>>,
    /// `None` once the trace has shown it.
    unshown_since: Option<Instant>,
}

pub struct Observer {
    pub summary: Summary,
    log: Option<Log<Sink>>,
    /// Only for a report.
    denials: Option<Denials>,
    trace: Trace,
    shows_calls: bool,
    /// Whether the module must report every call.
    pub needs_trace: bool,
    probes: Vec<Probe>,
    auditor: Auditor,
    sockets: Sockets,
    /// What `vmpl run` starts, which needs no entry in `[files]`.
    program: Option<PathBuf>,
    /// It has exited with 0. A detached supervisor never learns that.
    pub has_succeeded: bool,
    unseen: u64,
    learner: Option<Learner>,
    running: BTreeMap<u32, Running>,
    sweep_at: usize,
}

impl Observer {
    pub fn new(
        policy: &Policy,
        options: &plan::Sandbox,
        outputs: Outputs<Sink>,
        program: Option<PathBuf>,
    ) -> Result<Self, Error> {
        let is_enforced = options.mode == Mode::Enforce;
        let auditor = Auditor::new(policy, program.as_deref(), is_enforced);
        let log = outputs
            .log
            .map(|file| Log::start(file, policy, !is_enforced));
        Ok(Self {
            summary: Summary::default(),
            log: log.transpose().map_err(cannot_write("log"))?,
            denials: outputs.report.map(|_| Denials::default()),
            trace: Trace::new(outputs.trace),
            shows_calls: options.trace,
            needs_trace: options.trace || auditor.needs_every_call(),
            probes: options.probes.clone(),
            auditor,
            sockets: Sockets::default(),
            learner: (outputs.learned)
                .map(|file| Learner::new(file, options.learns_names, program.as_deref())),
            program,
            has_succeeded: false,
            unseen: 0,
            running: BTreeMap::new(),
            sweep_at: MAX_DEAD,
        })
    }

    /// Whether a task should wait while we read the arguments of a call that is denied or logged.
    pub fn needs_inspection(&self) -> bool {
        self.log.is_some()
    }

    /// What it needs to see of an enclave.
    pub fn disclosure(&self) -> Disclosure {
        match (self.needs_trace, self.needs_inspection()) {
            (true, _) => Disclosure::Everything,
            (_, true) => Disclosure::Verdicts,
            _ => Disclosure::Numbers,
        }
    }

    /// Makes [`Self::failures_to_watch`] grow.
    pub fn protect(&mut self, paths: &[PathBuf]) {
        self.auditor.protect(paths);
    }

    pub fn protect_repositories(&mut self, tree: &Path) {
        self.auditor.protect_repositories(tree);
    }

    /// The failures that may be refusals of a file or a port.
    pub fn failures_to_watch(&self) -> Option<Failures> {
        let mut failures = Failures::new_zeroed();
        for number in uses::calls().map(Call::number) {
            failures.calls[number / 64] |= 1 << (number % 64);
        }
        failures.errnos = self.auditor.errnos().iter().map(|errno| 1 << errno).sum();
        (failures.errnos != 0).then_some(failures)
    }

    /// How soon to call [`Self::flush`], even without events.
    pub fn patience(&self) -> Option<Duration> {
        let since = self.running.values().filter_map(|it| it.unshown_since);
        since.min().map(|it| PATIENCE.saturating_sub(it.elapsed()))
    }

    pub fn take(&mut self, event: &Event, context: Context) {
        let task = &match event.flags & EVENT_WAITING {
            0 => Task::gone_on(event.tid),
            _ => Task::waiting(event.tid),
        };
        self.take_from(task, event, context);
    }

    pub fn take_from(&mut self, task: &Task, event: &Event, context: Context) {
        match event.action {
            ACTION_RETURN => self.leave(task, event, context),
            ACTION_PROBE => self.hit(task, event),
            ACTION_SIGNAL if self.shows_calls => self.show(task, trace::signal(task, event)),
            ACTION_FAULT if self.shows_calls => self.show(task, trace::fault(task, event)),
            ACTION_ALLOW => {
                if let Some(call) = Call::from_number(event.number as usize) {
                    let decoded = self
                        .shows_calls
                        .then(|| Decoded::new(task, call, event.args));
                    self.enter(task, call, event, decoded, context);
                }
            }
            _ => match Incident::of(event, context.policy) {
                Some(Incident::Verdict(verdict)) => self.verdict(task, event, verdict, context),
                Some(incident) => self.record(task, event, &incident, None, context),
                None => {}
            },
        }
    }

    pub fn hear(&mut self, news: News, context: Context) {
        match news {
            News::Found(name, address) => self.auditor.network.note(name, address),
            News::Tried => {}
            News::Refused(name) => {
                // The resolver does not know which thread has asked, nor with which call.
                let event = Event {
                    number: u32::MAX,
                    count: 1,
                    ..Event::new_zeroed()
                };
                let (uses, refused) = (vec![Use::Name(name)], Err(libc::EACCES as u16));
                self.judge(&Task::gone_on(0), &event, Some(uses), refused, context);
            }
        }
    }

    fn show(&mut self, task: &Task, text: String) {
        self.trace.line(task.tid, text);
    }

    fn record(
        &mut self,
        task: &Task,
        event: &Event,
        it: &Incident,
        call: Option<&Decoded>,
        context: Context,
    ) {
        let is_new = !self.learn(it, event, context.policy) && self.summary.record(it, event);
        if let Some(denials) = &mut self.denials {
            denials.record(it, event.count, context);
        }
        if let Some(log) = &mut self.log {
            log.record(task, event, Record::of(event, it, call, context), is_new);
        }
    }

    /// Returns whether that settles the incident, so that the summary need not have it.
    fn learn(&mut self, incident: &Incident, event: &Event, policy: &Policy) -> bool {
        match (&mut self.learner, incident) {
            (Some(learner), Incident::Verdict(verdict)) => learner.add_verdict(*verdict, policy),
            (Some(learner), Incident::Refusal(it)) if !it.is_enforced => {
                let Cause::Lacks(entry) = &it.cause else {
                    return false;
                };
                // A file more does little harm, unlike all of UDP.
                match &it.used {
                    Use::File(op, path) => learner.add_file(*op, path, entry, event),
                    _ if it.is_harmless => {}
                    _ => learner.add(entry.clone()),
                }
                true
            }
            _ => false,
        }
    }

    /// What libc wants of the call, if it is one that libc merely tries.
    fn purpose(&mut self, task: &Task, call: Call, event: &Event) -> Option<&'static str> {
        (call.name() == "socket").then(|| self.sockets.purpose(task, event))?
    }

    fn verdict(&mut self, task: &Task, event: &Event, mut verdict: Verdict, context: Context) {
        if let (Some(call), Outcome::Denied(_)) = (verdict.call, verdict.outcome) {
            verdict.harmless = self.purpose(task, call, event);
        }
        let is_read = self.shows_calls || self.log.is_some();
        let call = verdict.call.filter(|_| is_read);
        let decoded = call.map(|call| Decoded::new(task, call, event.args));
        let incident = Incident::Verdict(verdict);
        self.record(task, event, &incident, decoded.as_ref(), context);
        match verdict.call.filter(|_| event.action == ACTION_LOG) {
            Some(call) if self.needs_trace => self.enter(task, call, event, decoded, context),
            None if self.shows_calls => {
                let reason = verdict.reason(context.policy);
                let text = trace::stopped(event, decoded.as_ref(), verdict, &reason);
                self.show(task, text);
            }
            _ => {}
        }
    }

    fn enter(
        &mut self,
        task: &Task,
        call: Call,
        event: &Event,
        decoded: Option<Decoded>,
        context: Context,
    ) {
        if self.learner.is_some()
            && self.purpose(task, call, event).is_none()
            && let Some(learner) = &mut self.learner
        {
            learner.add_call(task, call, &event.args);
        }
        let decoded = decoded.filter(|_| self.shows_calls);
        if ["exit", "exit_group"].contains(&call.name()) {
            if let Some(decoded) = decoded {
                self.show(task, format!("{decoded} = ?"));
            }
            return;
        }
        let running = Running {
            call,
            event: *event,
            unshown_since: decoded.is_some().then(Instant::now),
            decoded,
            uses: match self.auditor.needs_every_call() {
                true => uses::of_call(task, call, &event.args),
                false => Some(Vec::new()),
            },
        };
        self.running.insert(task.tid, running);
        if self.running.len() > self.sweep_at {
            self.give_up_on(|tid| !exists(tid), context);
            self.sweep_at = self.running.len() + MAX_DEAD;
        }
    }

    /// Forgets the calls of these threads. They will never return, but have used what they used.
    fn give_up_on(&mut self, is_gone: impl Fn(u32) -> bool, context: Context) {
        self.show_unfinished(Duration::ZERO);
        let gone = Vec::from_iter(self.running.extract_if(.., |&tid, _| is_gone(tid)));
        for (tid, running) in gone {
            let (task, result) = (Task::gone_on(tid), Err(libc::EINTR as u16));
            self.judge(&task, &running.event, running.uses, result, context);
        }
    }

    fn leave(&mut self, task: &Task, event: &Event, context: Context) {
        let result = trace::result_of(event.result);
        if self.needs_trace {
            let Some(running) = self.returning(event) else {
                return;
            };
            if let Some(mut decoded) = running.decoded {
                if let Ok(result) = result {
                    decoded.complete(task, result);
                }
                self.show(task, trace::returned(task, &decoded, result));
            }
            if self.auditor.needs_every_call() {
                return self.judge(task, event, running.uses, result, context);
            }
        }
        // A call that was refused has changed nothing, so it is not too late to look.
        let call = Call::from_number(event.number as usize);
        if let Some(call) = call.filter(|_| self.auditor.may_refuse(result)) {
            let uses = uses::of_call(task, call, &event.args);
            self.judge(task, event, uses, result, context);
        }
    }

    pub fn judge(
        &mut self,
        task: &Task,
        event: &Event,
        uses: Option<Vec<Use>>,
        result: Result<u64, u16>,
        context: Context,
    ) {
        let Some(uses) = uses else {
            self.unseen += u64::from(self.auditor.may_refuse(result));
            return;
        };
        for mut refusal in self.auditor.judge(&uses, result) {
            let is_meant = matches!(refusal.cause, Cause::Denied(_));
            refusal.is_harmless = !is_meant && is_harmless(task, event, &refusal.used);
            self.record(task, event, &Incident::Refusal(refusal), None, context);
        }
    }

    /// For a program that did not start. The image's `[files]` can refuse that exec, with no event.
    pub fn explain_launch(&mut self) {
        let program = self.program.as_ref().and_then(|it| it.canonicalize().ok());
        let uses = program.map(|path| uses::of_exec(&Task::waiting(std::process::id()), path));
        let refused = Err(libc::EACCES as u16);
        for refusal in self.auditor.judge(&uses.unwrap_or_default(), refused) {
            if let Some(reason) = refusal.reason() {
                say(format_args!("denied {} ({reason})", refusal.used));
            }
        }
    }

    /// The call that `event` ends. A new task has none.
    fn returning(&mut self, event: &Event) -> Option<Running> {
        let call = Call::from_number(event.number as usize);
        let is_it = |running: &Running| Some(running.call) == call;
        let own = self.running.remove(&event.tid);
        if own.as_ref().is_some_and(is_it) || call.is_none() {
            return own;
        }
        // A thread that calls exec comes back with the id of its process.
        call.filter(|call| call.name().starts_with("execve"))?;
        let mut all = self.running.iter();
        let (&old, _) = all.find(|&(&tid, running)| is_it(running) && !exists(tid))?;
        self.running.remove(&old)
    }

    fn hit(&mut self, task: &Task, event: &Event) {
        let Some(probe) = self.probes.get(event.number as usize) else {
            return;
        };
        let strings = event.args.map(|register| Value::guess(task, register));
        self.trace
            .line(task.tid, trace::hit(probe, event, &strings));
        if let Some(log) = &mut self.log {
            log.record(task, event, Record::hit(event, probe, &strings), false);
        }
    }

    fn show_unfinished(&mut self, after: Duration) {
        for (&tid, running) in &mut self.running {
            let since = running.unshown_since.take_if(|it| it.elapsed() >= after);
            if let Some((_, call)) = since.zip(running.decoded.as_ref()) {
                self.trace.line(tid, format_args!("{call} ..."));
            }
        }
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.show_unfinished(PATIENCE);
        self.trace.flush().map_err(cannot_write("trace"))?;
        if let Some(learner) = &mut self.learner {
            learner.flush().map_err(cannot_write("learned entries"))?;
        }
        let flushed = self.log.as_mut().map_or(Ok(()), Log::flush);
        flushed.map_err(cannot_write("log"))
    }

    /// `lost` events never reached us. Returns the denials for the report, and how many more there may be.
    pub fn finish(mut self, context: Context, lost: u64) -> Result<(Denials, u64), Error> {
        self.give_up_on(|_| true, context);
        let ending = Ending {
            has_succeeded: self.has_succeeded,
            lost,
            unseen: self.unseen,
            unlearned: self.learner.as_ref().map_or(0, |it| it.dropped),
        };
        let flushed = self.flush();
        self.summary
            .lines(context, ending)
            .into_iter()
            .for_each(say);
        flushed?;
        let dropped = lost.saturating_add(self.unseen);
        let finished = self.log.map_or(Ok(()), |log| log.finish(dropped));
        finished.map_err(cannot_write("log"))?;
        Ok((self.denials.unwrap_or_default(), dropped))
    }
}

fn exists(tid: u32) -> bool {
    !tree::is_remote() && Path::new(&format!("/proc/{tid}")).exists()
}

fn cannot_write(what: &str) -> impl Fn(io::Error) -> Error {
    move |error| Error::os(format_args!("write the {what}"), error)
}
