//! Signals: who gets one, and what it then does.
//!
//! A thread that is running on another carrier sees a signal at its next syscall or tick.

mod calls;
mod frame;

use linux_raw_sys::general::*;
use vmpl_outside::Request;

pub use frame::AltStack;

use crate::file::READABLE;
use crate::prelude::*;
use crate::sched::State;

const DEFAULT: u64 = 0;
const IGNORE: u64 = 1;
/// Of real-time signals, in one queue.
const MAX_QUEUED: usize = 4096;

const UNBLOCKABLE: u64 = set_of(&[SIGKILL, SIGSTOP]);
const STOPS: u64 = set_of(&[SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU]);
const HARMLESS: u64 = set_of(&[SIGCHLD, SIGCONT, SIGURG, SIGWINCH]);
const FAULTS: u64 = set_of(&[SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE]);

const fn set_of(numbers: &[u32]) -> u64 {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << (*first - 1) | set_of(rest),
    }
}

/// From 1 to 64.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signal(u32);

impl Signal {
    pub fn new(number: u64) -> Result<Self> {
        require((1..=64).contains(&number), EINVAL).map(|()| Self(number as u32))
    }

    /// For a constant.
    pub fn of(number: u32) -> Self {
        Self::new(number.into()).expect("it is a signal")
    }

    pub fn number(self) -> u32 {
        self.0
    }

    fn bit(self) -> u64 {
        1 << (self.0 - 1)
    }

    fn is_in(self, set: u64) -> bool {
        set & self.bit() != 0
    }

    /// Whether it ends a process that does not handle it.
    pub fn is_fatal(self) -> bool {
        !self.is_in(HARMLESS | STOPS)
    }

    pub fn is_from_terminal(self) -> bool {
        self.is_in(set_of(&[
            SIGINT, SIGQUIT, SIGTSTP, SIGWINCH, SIGHUP, SIGCONT,
        ]))
    }
}

/// A `siginfo_t`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Info {
    number: u32,
    errno: u32,
    pub code: i32,
    padding: u32,
    pub fields: [u64; 14],
}

impl Info {
    pub fn new(signal: Signal, code: i32) -> Self {
        Self {
            number: signal.0,
            code,
            ..Self::new_zeroed()
        }
    }

    pub fn signal(&self) -> Signal {
        Signal::of(self.number)
    }

    pub fn with_address(mut self, address: u64) -> Self {
        self.fields[0] = address;
        self
    }

    pub fn sent_by(self, process: &Process) -> Self {
        self.with_address(
            u64::from(process.pid) | u64::from(process.credentials.borrow().user.real) << 32,
        )
    }
}

#[derive(Default)]
pub struct Pending {
    set: Cell<u64>,
    queue: RefCell<VecDeque<Info>>,
}

impl Pending {
    pub fn has(&self, info: &Info) -> bool {
        self.queue
            .borrow()
            .iter()
            .any(|it| it.as_bytes() == info.as_bytes())
    }

    /// Only a real-time signal can be pending more than once.
    fn add(&self, info: Info) -> Result {
        let (signal, mut queue) = (info.signal(), self.queue.borrow_mut());
        if signal.is_in(self.set.get()) {
            if signal.0 < SIGRTMIN {
                return Ok(());
            }
            require(queue.len() < MAX_QUEUED, EAGAIN)?;
        }
        self.set.update(|it| it | signal.bit());
        queue.push_back(info);
        Ok(())
    }

    /// A fault comes first, since its frame must show where it happened.
    fn take(&self, wanted: u64) -> Option<Info> {
        let ready = Some(self.set.get() & wanted).filter(|&it| it != 0)?;
        let first = [ready & set_of(&[SIGKILL]), ready & FAULTS, ready]
            .into_iter()
            .find(|&it| it != 0)?;
        let (signal, mut queue) = (Signal(first.trailing_zeros() + 1), self.queue.borrow_mut());
        let position = queue.iter().position(|it| it.signal() == signal)?;
        let info = queue.remove(position);
        if queue.iter().all(|it| it.signal() != signal) {
            self.set.update(|it| it & !signal.bit());
        }
        info
    }

    fn discard(&self, set: u64) {
        self.set.update(|it| it & !set);
        self.queue.borrow_mut().retain(|it| !it.signal().is_in(set));
    }
}

/// The kernel's `sigaction`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Action {
    handler: u64,
    flags: u64,
    restorer: u64,
    mask: u64,
}

impl Action {
    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }
}

#[derive(Clone)]
pub struct Actions([Action; 64]);

impl Default for Actions {
    fn default() -> Self {
        Self::ignoring(0)
    }
}

impl Actions {
    pub fn ignoring(set: u64) -> Self {
        Self(core::array::from_fn(|bit| Action {
            handler: (set & !UNBLOCKABLE) >> bit & IGNORE,
            ..Action::default()
        }))
    }

    fn of(&mut self, signal: Signal) -> &mut Action {
        &mut self.0[signal.0 as usize - 1]
    }

    fn set_where(&self, test: impl Fn(u64) -> bool) -> u64 {
        (0..)
            .zip(&self.0)
            .map(|(bit, it)| u64::from(test(it.handler)) << bit)
            .sum()
    }

    fn ignores(&mut self, signal: Signal) -> bool {
        matches!(
            (self.of(signal).handler, signal.is_in(HARMLESS)),
            (IGNORE, _) | (DEFAULT, true)
        )
    }

    pub fn forget_handlers(&mut self) {
        *self = Self::ignoring(self.set_where(|it| it == IGNORE));
    }

    /// Whether the process hears when a child stops, and whether one that ends waits for it.
    pub fn about_children(&self) -> (bool, bool) {
        let action = self.0[SIGCHLD as usize - 1];
        (
            !action.has(SA_NOCLDSTOP),
            action.handler != IGNORE && !action.has(SA_NOCLDWAIT),
        )
    }
}

impl Thread {
    pub fn blocks(&self, signal: Signal) -> bool {
        signal.is_in(self.blocked.get())
    }

    fn alert(self: &Rc<Self>) {
        self.is_signaled.set(true);
        self.wake();
    }
}

impl Process {
    /// The signals that are ignored, and those that are caught.
    pub fn signal_dispositions(&self) -> (u64, u64) {
        let actions = self.actions.borrow();
        (
            actions.set_where(|it| it == IGNORE),
            actions.set_where(|it| it > IGNORE),
        )
    }

    /// Finds a thread for each signal that is pending for the whole process, the oldest first.
    pub fn pass_signals_on(&self) {
        let mut left = self.pending.set.get();
        for thread in self.threads.borrow().values() {
            if left == 0 {
                break;
            }
            if left & !thread.blocked.get() != 0 {
                thread.alert();
            }
            left &= thread.blocked.get();
        }
    }

    fn discard_signals(&self, set: u64) {
        self.pending.discard(set);
        self.threads
            .borrow()
            .values()
            .for_each(|it| it.pending.discard(set));
    }
}

impl Kernel {
    /// Does what happens as soon as a signal is sent. Returns whether it must be queued.
    fn prepare_signal(&self, process: &Rc<Process>, signal: Signal, is_blocked: bool) -> bool {
        if process.has_ended() {
            return false;
        }
        if signal.is_in(STOPS) {
            process.discard_signals(set_of(&[SIGCONT]));
        } else if matches!(signal.0, SIGCONT | SIGKILL) {
            process.discard_signals(STOPS);
            if process.is_stopped.take() {
                process.threads().iter().for_each(Thread::alert);
                (signal.0 == SIGCONT).then(|| self.tell_parent_of_stop(process, None));
            }
        }
        process.signal_queue.wake(READABLE);
        is_blocked || !process.actions.borrow_mut().ignores(signal)
    }

    pub(crate) fn signal_process(&self, process: &Rc<Process>, info: Info) -> Result {
        let is_blocked = process
            .threads
            .borrow()
            .values()
            .next()
            .is_some_and(|it| it.blocks(info.signal()));
        if self.prepare_signal(process, info.signal(), is_blocked) {
            process.pending.add(info)?;
            process.pass_signals_on();
        }
        Ok(())
    }

    pub(crate) fn signal_thread(&self, thread: &Rc<Thread>, info: Info) -> Result {
        let is_blocked = thread.blocks(info.signal());
        if self.prepare_signal(&thread.process, info.signal(), is_blocked) {
            thread.pending.add(info)?;
            (!is_blocked).then(|| thread.alert());
        }
        Ok(())
    }

    /// A member whose queue is full misses it.
    pub(crate) fn signal_group(&self, group: u32, info: Info) {
        self.processes
            .in_group(group)
            .iter()
            .for_each(|it| _ = self.signal_process(it, info));
    }

    /// For a signal that is not a real-time one, and so cannot fail.
    pub(crate) fn send_from_kernel(&self, process: &Rc<Process>, number: u32) {
        let _ = self.signal_process(
            process,
            Info::new(Signal::of(number), SI_KERNEL.cast_signed()),
        );
    }

    fn stop_process(&self, process: &Rc<Process>, signal: Signal) {
        process.is_stopped.set(true);
        for thread in process.threads() {
            thread.is_signaled.set(true);
            thread.leave_futex_queue();
        }
        self.tell_parent_of_stop(process, Some(signal));
        // A stopped server would stop all the others too, one of which may be about to send SIGCONT.
        let is_first = self
            .processes
            .first()
            .is_some_and(|it| Rc::ptr_eq(&it, process));
        let is_alone = || {
            self.processes
                .all()
                .iter()
                .all(|it| it.is_stopped.get() || it.has_ended())
        };
        if is_first && (signal.0 != SIGSTOP || is_alone()) {
            self.link.post(Request::Suspend(signal.0 as u8));
        }
    }
}

impl Task<'_> {
    /// For a signal that a call causes, such as SIGPIPE.
    pub fn raise(&self, signal: Signal) {
        let _ = self.kernel.signal_thread(
            self.thread,
            Info::new(signal, SI_USER.cast_signed()).sent_by(self.process),
        );
    }

    /// For a fault, which would only happen again if the signal were blocked or ignored.
    pub fn force_signal(&self, info: Info) {
        let (signal, mut actions) = (info.signal(), self.process.actions.borrow_mut());
        if self.thread.blocks(signal) || actions.ignores(signal) {
            actions.of(signal).handler = DEFAULT;
            self.thread.blocked.update(|it| it & !signal.bit());
        }
        drop(actions);
        let _ = self.kernel.signal_thread(self.thread, info);
    }

    fn pending_signals(&self) -> u64 {
        self.thread.pending.set.get() | self.process.pending.set.get()
    }

    fn take_signal(&self, wanted: u64) -> Option<Info> {
        self.thread
            .pending
            .take(wanted)
            .or_else(|| self.process.pending.take(wanted))
    }

    pub fn set_mask(&self, mask: u64) {
        let old = self.thread.blocked.replace(mask & !UNBLOCKABLE);
        if self.pending_signals() & old & !mask != 0 {
            self.thread.is_signaled.set(true);
        }
        if self.process.pending.set.get() & mask & !old != 0 {
            self.process.pass_signals_on();
        }
    }

    /// Whether a wait that starts now will be ended by a signal.
    pub fn is_interrupted(&self) -> bool {
        self.thread.is_signaled.get() && self.pending_signals() & !self.thread.blocked.get() != 0
    }

    /// Deals with pending signals, up to the first that has a handler.
    pub fn next_handled_signal(&self) -> Option<(Info, Action)> {
        while self.thread.is_signaled.get()
            && !self.process.is_stopped.get()
            && self.thread.state.get() != State::Dead
        {
            let Some(info) = self.take_signal(!self.thread.blocked.get()) else {
                self.thread.is_signaled.set(false);
                break;
            };
            let (signal, action) = (
                info.signal(),
                *self.process.actions.borrow_mut().of(info.signal()),
            );
            self.trace_signal(&info, action.handler);
            match action.handler {
                DEFAULT if signal.is_in(STOPS) => self.kernel.stop_process(self.process, signal),
                DEFAULT if !signal.is_in(HARMLESS) => {
                    self.kernel.end_process(self.process, signal.0)
                }
                DEFAULT | IGNORE => {}
                _ => return Some((info, action)),
            }
        }
        None
    }

    pub fn deliver_signal(&self) {
        if let Some((info, action)) = self.next_handled_signal() {
            self.run_handler(&info, action);
        }
    }
}
