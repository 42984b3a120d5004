//! How a syscall waits.
//!
//! It puts its thread on the queues that could end the wait, and returns [`WAIT`]. When the thread is
//! woken, for any reason, the call is made again from the start. What must last from one attempt to
//! the next is in the thread's [`Call`].

use crate::file::Watch;
use crate::prelude::*;
use crate::process::FutexWait;
use crate::time::Alarm;

/// After a signal handler with `SA_RESTART`, the program makes the call anew.
pub const WAIT: Errno = Errno(512);
/// After any signal handler, the call fails with EINTR.
pub const WAIT_ONCE: Errno = Errno(514);
/// After any signal handler, the program makes the call anew.
pub const WAIT_ALWAYS: Errno = Errno(513);

#[derive(Default)]
pub struct Call {
    /// What the last attempt returned, while the call is unfinished.
    pub wait: Option<Errno>,
    pub deadline: Option<u64>,
    pub alarm: Option<Alarm>,
    /// Bytes that are transferred already. If a signal ends the call, they are its result.
    pub done: usize,
    /// The call keeps its file, even if another thread closes the descriptor.
    pub file: Option<Rc<File>>,
    pub futex: Option<FutexWait>,
    /// The child that has borrowed the address space.
    pub vfork: Option<Rc<Process>>,
}

#[derive(Default)]
pub struct WaitQueue {
    threads: RefCell<Vec<Weak<Thread>>>,
    watches: RefCell<Vec<Weak<Watch>>>,
}

impl WaitQueue {
    pub fn add(&self, thread: &Rc<Thread>) {
        let (mut threads, thread) = (self.threads.borrow_mut(), Rc::downgrade(thread));
        threads.retain(|it| it.strong_count() > 0 && !it.ptr_eq(&thread));
        threads.push(thread);
    }

    pub fn watch(&self, watch: &Rc<Watch>) {
        let mut watches = self.watches.borrow_mut();
        watches.retain(|it| it.strong_count() > 0);
        watches.push(Rc::downgrade(watch));
    }

    /// `events` are the `POLL*` bits that may have come up.
    pub fn wake(&self, events: u32) {
        let mut threads = self.threads.borrow_mut();
        threads
            .drain(..)
            .filter_map(|it| it.upgrade())
            .for_each(|it| it.wake());
        drop(threads);
        let watches = self.watches.borrow();
        watches
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|it| it.notify(events));
    }
}

impl Task<'_> {
    /// Whether this is not the first attempt at the call.
    pub fn is_retry(&self) -> bool {
        self.thread.call.borrow().wait.is_some()
    }

    /// The nanoseconds that are left of `timeout`, counted from the first attempt. The thread is
    /// woken when they are over.
    pub fn time_left(&self, timeout: u64) -> u64 {
        let (mut call, now) = (self.thread.call.borrow_mut(), self.kernel.clock.now());
        call.deadline
            .get_or_insert(now.saturating_add(timeout))
            .saturating_sub(now)
    }

    pub fn has_timed_out(&self, timeout: Option<u64>) -> bool {
        timeout.is_some_and(|it| it == 0 || self.time_left(it) == 0)
    }

    /// Waits for something outside that sends no news.
    pub fn try_again_soon(&self) -> Errno {
        const INTERVAL: u64 = 5_000_000;
        self.thread.call.borrow_mut().deadline =
            Some(self.kernel.clock.now().saturating_add(INTERVAL));
        WAIT
    }
}
