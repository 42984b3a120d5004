//! Chooses the thread that each carrier runs.
//!
//! Linux decides when a carrier runs, and never which thread it carries: a thread goes back to the
//! one run queue whenever its carrier goes back to Linux.

mod wait;

use vmpl_abi::run::Regs;
use vmpl_bare_metal::exception::Stop;
use vmpl_outside::Ending;

pub use wait::{Call, WAIT, WAIT_ALWAYS, WAIT_ONCE, WaitQueue};

use crate::memory::Space;
use crate::prelude::*;
use crate::{Extended, Turn};

/// Threads that only wake each other never run program code, and so would never meet a tick.
const MAX_ROUNDS: usize = 256;

/// In nanoseconds: far longer than it takes to wake a carrier.
const LONG_TURN: u64 = 250_000;

/// What a carrier is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Run program code, from the registers that it was given.
    Run,
    /// Let Linux take its interrupts, and come back.
    Yield {
        /// The server has requests to serve.
        has_posted: bool,
        /// Threads are waiting, and a carrier is idle.
        wants_carrier: bool,
    },
    /// Come back when there is news, or after so many nanoseconds.
    Idle(Option<u64>),
    /// Give this clone of a sealed service a turn, and then call [`Kernel::end_turn`].
    Lend(usize, Turn),
    /// The server has been told how the program ended.
    Ended,
    /// The outside has told this lie.
    Fooled(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Waiting,
    Queued,
    Running,
    Dead,
}

#[derive(Default)]
pub struct RunQueue {
    threads: RefCell<VecDeque<Rc<Thread>>>,
    /// Whether it has been empty since the last tick.
    was_empty: Cell<bool>,
}

impl RunQueue {
    fn pop(&self) -> Option<Rc<Thread>> {
        let mut threads = self.threads.borrow_mut();
        let thread = threads.pop_front();
        self.was_empty.update(|it| it || threads.is_empty());
        thread
    }
}

impl Thread {
    pub fn wake(self: &Rc<Self>) {
        if self.state.get() == State::Waiting {
            self.state.set(State::Queued);
            self.run_queue.threads.borrow_mut().push_back(self.clone());
        }
    }
}

#[derive(Default)]
struct Carrier {
    thread: RefCell<Option<Rc<Thread>>>,
    /// The processor may walk these tables until it is given others.
    space: RefCell<Option<Rc<Space>>>,
    is_busy: Cell<bool>,
}

pub struct Scheduler {
    pub run_queue: Rc<RunQueue>,
    carriers: Box<[Carrier]>,
    /// The one that is in the kernel.
    current: Cell<usize>,
    pub has_ended: Cell<bool>,
    /// Of all threads that there have been.
    pub cpu_time: Cell<u64>,
}

impl Scheduler {
    pub fn new(carriers: usize) -> Self {
        Self {
            run_queue: Rc::default(),
            carriers: (0..carriers).map(|_| Carrier::default()).collect(),
            current: Cell::new(0),
            has_ended: Cell::new(false),
            cpu_time: Cell::new(0),
        }
    }

    pub fn carriers(&self) -> usize {
        self.carriers.len()
    }

    /// Has each carrier load its next root anew.
    pub fn forget_spaces(&self) {
        self.carriers.iter().for_each(|it| drop(it.space.take()));
    }

    pub fn current(&self) -> usize {
        self.current.get()
    }
}

impl Kernel {
    /// Deals with whatever has stopped the program on carrier `index`, and says what comes next.
    /// `stop` is `None` unless the last answer was [`Next::Run`].
    pub fn step(&self, index: usize, regs: &mut Regs, stop: Option<Stop>) -> Next {
        if self.is_serving() {
            return self.serve(index);
        }
        // A service has the others for its clones.
        let Some(carrier) = self.scheduler.carriers.get(index) else {
            return Next::Idle(None);
        };
        self.scheduler.current.set(index);
        carrier.is_busy.set(true);
        let mut current = carrier.thread.take();
        let is_alive =
            |it: &&Rc<Thread>| it.state.get() == State::Running && self.link.lie().is_none();
        if let Some((thread, stop)) = current.as_ref().filter(is_alive).zip(stop) {
            *thread.regs.borrow_mut() = *regs;
            match stop {
                Stop::Syscall => Task::new(self, thread).enter_call(),
                Stop::Exception(exception) => Task::new(self, thread).take_exception(exception),
                Stop::Tick => {}
            }
        }
        if stop == Some(Stop::Tick) {
            return self.tick(current);
        }
        if stop.is_none() {
            self.ring_alarms();
        }
        for _ in 0..MAX_ROUNDS {
            self.check_memory();
            self.take_events();
            self.tend_bundle();
            if let Some(lie) = self.link.lie() {
                return Next::Fooled(lie);
            }
            if self.ending.get().is_some() {
                return self.finish();
            }
            if self.is_due_for_snapshot() {
                self.tick(current);
                self.take_snapshot();
                return self.tick(None);
            }
            let Some(thread) = current.take().or_else(|| self.pick()) else {
                carrier.is_busy.set(false);
                self.close_recent_for_now();
                self.link.flush();
                let next = self
                    .alarms
                    .next()
                    .into_iter()
                    .chain(self.bundle_deadline())
                    .min();
                return Next::Idle(next.map(|it| it.saturating_sub(self.clock.now())));
            };
            let task = Task::new(self, &thread);
            if thread.state.get() == State::Running && task.has_work() {
                task.do_work();
                current = Some(thread);
            } else if thread.state.get() == State::Running {
                self.load(carrier, &thread);
                *regs = *thread.regs.borrow();
                carrier.thread.replace(Some(thread));
                return Next::Run;
            } else {
                self.put_down(&thread);
            }
        }
        self.tick(current)
    }

    fn pick(&self) -> Option<Rc<Thread>> {
        let mut queued = core::iter::from_fn(|| self.scheduler.run_queue.pop());
        let thread = queued.find(|it| it.state.get() == State::Queued)?;
        thread.state.set(State::Running);
        thread.running_since.set(Some(self.busy_clock()));
        thread.carrier.set(self.scheduler.current());
        thread.rseq.preempt();
        Some(thread)
    }

    fn load(&self, carrier: &Carrier, thread: &Thread) {
        let (space, bit) = (thread.process.space.borrow(), 1 << self.scheduler.current());
        if !carrier
            .space
            .borrow()
            .as_ref()
            .is_some_and(|it| Rc::ptr_eq(it, &space))
        {
            self.machine.switch_tables(space.join(bit));
            if let Some(old) = carrier.space.replace(Some(space.clone())) {
                old.leave(bit);
            }
        }
        if !thread.is_loaded.replace(true) {
            self.machine.load(&thread.extended.borrow());
        }
    }

    /// Takes a thread off this carrier.
    fn put_down(&self, thread: &Rc<Thread>) {
        if thread.state.get() != State::Dead {
            Task::new(self, thread).with_extended(|_| ());
        }
        self.charge(thread);
        thread.running_since.set(None);
    }

    /// It stands still while a remote server holds all threads up.
    fn busy_clock(&self) -> u64 {
        self.clock.now().saturating_sub(self.link.waited.get())
    }

    /// Brings the CPU time of `thread` and its process up to date.
    pub(crate) fn charge(&self, thread: &Thread) {
        if let Some(since) = thread.running_since.get() {
            let now = self.busy_clock().max(since);
            thread.running_since.set(Some(now));
            for total in [
                &thread.cpu_time,
                &thread.process.cpu_time,
                &self.scheduler.cpu_time,
            ] {
                total.update(|it| it.saturating_add(now - since));
            }
        }
    }

    fn tick(&self, current: Option<Rc<Thread>>) -> Next {
        // Waking a carrier costs a switch, which threads that only take turns should not pay.
        let queue = &self.scheduler.run_queue;
        let since = current.as_ref().and_then(|it| it.running_since.get());
        let is_computing = since.is_some_and(|it| self.busy_clock().saturating_sub(it) > LONG_TURN);
        let is_backed_up =
            (!queue.was_empty.take() || is_computing) && !queue.threads.borrow().is_empty();
        if let Some(thread) = current {
            self.put_down(&thread);
            self.check_cpu_time(&thread);
            Task::new(self, &thread).give_way();
        }
        let is_idle = |it: &Carrier| !it.is_busy.get();
        Next::Yield {
            has_posted: self.link.flush(),
            wants_carrier: is_backed_up && self.scheduler.carriers.iter().any(is_idle),
        }
    }

    /// Ends every process, which writes back what they have mapped, and only then tells the server.
    fn finish(&self) -> Next {
        if let Some(ending) = self
            .ending
            .get()
            .filter(|_| !self.scheduler.has_ended.replace(true))
        {
            // A clone has nothing to write back, and its memory is wiped as a whole.
            let Some(ending) = self.seal_ending(ending) else {
                return Next::Ended;
            };
            self.end_all_processes();
            self.close_recent();
            let ending = self.commit_all().map_or_else(Ending::Unsaved, |()| ending);
            // A queued thread and the queue hold each other.
            drop(self.scheduler.run_queue.threads.take());
            self.report_usage();
            self.link.end(ending);
        }
        self.link.lie().map_or(Next::Ended, Next::Fooled)
    }
}

impl Task<'_> {
    /// Whether anything must be done before the thread runs program code.
    fn has_work(&self) -> bool {
        let thread = self.thread;
        thread.is_signaled.get() || thread.call.borrow().wait.is_some() || thread.rseq.is_due()
    }

    fn do_work(&self) {
        if self.process.is_stopped.get() {
            self.thread.state.set(State::Waiting);
        } else if self.thread.call.borrow().wait.is_some() {
            self.run_call();
        } else if self.thread.rseq.is_due() {
            self.update_rseq();
        } else {
            self.deliver_signal();
        }
    }

    /// Goes to the back of the queue.
    pub fn give_way(&self) {
        if self.thread.state.get() == State::Running {
            self.thread.state.set(State::Waiting);
            self.thread.wake();
        }
    }

    /// Gives `change` the registers that may still be in the processor.
    pub fn with_extended<T>(&self, change: impl FnOnce(&mut Extended) -> T) -> T {
        let mut state = self.thread.extended.borrow_mut();
        if self.thread.is_loaded.take() {
            self.kernel.machine.save(&mut state);
        }
        change(&mut state)
    }
}
