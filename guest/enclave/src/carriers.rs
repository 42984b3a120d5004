//! The threads that lend an enclave their time.
//!
//! A carrier that comes back from the enclave serves its requests itself, so a call costs one round trip
//! and wakes nobody. Only the last to run out of work waits for news. The others sleep until the kernel
//! has more threads to run than carriers.

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{io, thread};

use vmpl_abi::enclave::*;
use vmpl_device::Enclave;
use vmpl_outside::{Ending, ring};

use crate::poller;

/// How an enclave has ended.
#[derive(Debug)]
pub enum Conclusion {
    /// With the error of a write that was lost, if one was.
    Ended(Ending, Option<io::Error>),
    /// Its kernel has caught the outside in this lie.
    Fooled(String),
    Failed(String),
}

/// What is at Linux's end of the rings.
pub(crate) trait Outside: Send + 'static {
    /// Whether [`Self::serve`] answers a call at once. If not, the answer is news.
    const IS_PROMPT: bool;

    /// Readable when [`Self::collect_news`] would find any.
    fn news(&self) -> BorrowedFd<'_>;

    fn collect_news(&mut self, timeout: Option<Duration>);

    /// Takes what the kernel has sent, and sends it what there is. Returns whether the kernel has reason to look.
    fn serve(&mut self) -> Result<bool, String>;

    /// Follows each [`Self::serve`], with why the carrier has come back. Returns how the enclave has ended.
    fn follow(&mut self, exit: u32) -> Option<Conclusion>;

    /// Whether there is news that there has been no room for.
    fn has_backlog(&self) -> bool;

    /// How much a poller could have moved.
    fn bulk_bytes(&self) -> u64 {
        0
    }

    /// Sends what is left, and returns the status to exit with.
    fn conclude(&mut self, conclusion: Conclusion) -> u8;
}

struct Carriers<O> {
    enclave: Enclave,
    news: OwnedFd,
    state: Mutex<State<O>>,
    wakeup: Condvar,
}

struct State<O> {
    outside: O,
    started: u32,
    /// Those that are not asleep, or have been told to wake.
    awake: u32,
    /// How many have been told to wake, and have not yet.
    wakeups: u32,
    /// The earliest by which any idle carrier was asked to come back.
    deadline: Option<Instant>,
    /// The count of bulk bytes at which the poller next starts. `None` while it runs.
    poll_at: Option<u64>,
    /// The poller has sent the kernel something, which an idle carrier may not have seen.
    has_polled_news: bool,
    /// The kernel has been sent something since it last waited in a call, maybe by another carrier.
    has_unseen_news: bool,
}

/// Runs `enclave` to its end, and then exits.
pub(crate) fn run(enclave: Enclave, outside: impl Outside) -> io::Result<Infallible> {
    let carriers = Arc::new(Carriers {
        enclave,
        news: outside.news().try_clone_to_owned()?,
        state: Mutex::new(State {
            outside,
            started: 1,
            awake: 1,
            wakeups: 0,
            deadline: None,
            poll_at: Some(poller::AFTER),
            has_polled_news: false,
            has_unseen_news: false,
        }),
        wakeup: Condvar::new(),
    });
    carriers.run(0)
}

impl<O: Outside> Carriers<O> {
    fn run(self: Arc<Self>, index: u32) -> ! {
        loop {
            let outcome = self.enclave.carry(index, self.news.as_fd());
            let mut state = self.state.lock().expect("a panic ends the process");
            let conclusion = match outcome {
                Ok(outcome) => match self.serve(state, outcome) {
                    Ok(()) => continue,
                    Err((locked, conclusion)) => {
                        state = locked;
                        conclusion
                    }
                },
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => Conclusion::Failed(format!("cannot run the enclave: {error}")),
            };
            vmpl_process::exit_child(state.outside.conclude(conclusion));
        }
    }

    /// Does what a carrier has come back for. It keeps the lock if that was the end.
    fn serve<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State<O>>,
        Outcome { exit, flags, value }: Outcome,
    ) -> Result<(), (MutexGuard<'a, State<O>>, Conclusion)> {
        if flags & FLAG_NEWS != 0 {
            state.outside.collect_news(Some(Duration::ZERO));
        }
        let served = state.serve(exit == EXIT_CALL);
        let last_words =
            || String::from_utf8_lossy(&ring::last_words(self.enclave.rings[0])).into_owned();
        let conclusion = match (exit, served, state.outside.follow(exit)) {
            // Without that ring, the kernel has nowhere to say so.
(EXIT_FOOLED, ..) if last_words().is_empty() => Conclusion::Fooled("a ring was offered that was never lent".into()),
(EXIT_FOOLED, ..) => Conclusion::Fooled(last_words()),
            (EXIT_FAILED, ..) => Conclusion::Failed(format!(
                "the enclave kernel failed one of its own checks ({})",
                last_words()
            )),
            (EXIT_OUT_OF_MEMORY, ..) => Conclusion::Ended(Ending::OutOfMemory, None),
            (EXIT_REFUSED, ..) => Conclusion::Failed("the enclave kernel refused to run it: something else in Linux has run or destroyed it".into()),
(_, Err(reason), _) => Conclusion::Failed(reason),
            (.., Some(conclusion)) => conclusion,
            (EXIT_TICK | EXIT_CALL | EXIT_IDLE | EXIT_STOPPED, Ok(has_sent), None) => {
                if flags & FLAG_WANTS_CARRIER != 0 {
                    self.wake_another(&mut state);
                }
                self.start_poller(&mut state);
                let has_sent = has_sent || exit == EXIT_IDLE && std::mem::take(&mut state.has_polled_news);
                return match exit {
                    EXIT_IDLE if !has_sent && !state.outside.has_backlog() => {
                        self.idle(state, value)
                    }
                    // The carrier that has ended it is on its way.
                    EXIT_STOPPED => { drop(self.wakeup.wait(state)); Ok(()) },
                    _ => Ok(()),
                };
            }
            _ => Conclusion::Failed(format!(
                "the enclave kernel gave the unexpected answer {exit}"
            )),
        };
        Err((state, conclusion))
    }

    fn start_poller(self: &Arc<Self>, state: &mut State<O>) {
        let is_due = state
            .poll_at
            .is_some_and(|it| it <= state.outside.bulk_bytes());
        if !is_due || state.awake >= self.enclave.carriers {
            return;
        }
        let this = self.clone();
        let poll = move || {
            let lock = || this.state.lock().expect("a panic ends the process");
            poller::poll(this.enclave.rings[0], || {
                let mut state = lock();
                // A breach stays in the ring, for a carrier to find.
                state.has_polled_news |= state.outside.serve().unwrap_or(true);
                state.outside.bulk_bytes()
            });
            let mut state = lock();
            state.poll_at = Some(state.outside.bulk_bytes() + poller::AFTER);
        };
        // Without it the enclave is only slower.
        state.poll_at = thread::Builder::new().spawn(poll).err().map(|_| u64::MAX);
    }

    fn wake_another(self: &Arc<Self>, state: &mut State<O>) {
        if state.awake < state.started {
            (state.awake, state.wakeups) = (state.awake + 1, state.wakeups + 1);
            self.wakeup.notify_one();
        } else if state.started < self.enclave.carriers {
            let (this, index) = (self.clone(), state.started);
            // Without it the enclave is only slower.
            if thread::Builder::new()
                .spawn(move || this.run(index))
                .is_ok()
            {
                (state.awake, state.started) = (state.awake + 1, state.started + 1);
            }
        }
    }

    fn idle<'a>(
        &self,
        mut state: MutexGuard<'a, State<O>>,
        timeout: u64,
    ) -> Result<(), (MutexGuard<'a, State<O>>, Conclusion)> {
        let deadline = (timeout != FOR_EVER)
            .then(|| Instant::now().checked_add(Duration::from_nanos(timeout)))
            .flatten();
        state.deadline = state.deadline.into_iter().chain(deadline).min();
        if state.awake > 1 {
            state.awake -= 1;
            self.wakeup
                .wait_while(state, |it| it.wakeups == 0)
                .expect("a panic ends the process")
                .wakeups -= 1;
            return Ok(());
        }
        let timeout = state
            .deadline
            .take()
            .map(|it| it.saturating_duration_since(Instant::now()));
        state.outside.collect_news(timeout);
        match state.serve(false) {
            Ok(_) => Ok(()),
            Err(reason) => Err((state, Conclusion::Failed(reason))),
        }
    }
}

impl<O: Outside> State<O> {
    /// Returns whether the kernel has reason to look. With `is_awaited`, it can do nothing else until then.
    fn serve(&mut self, is_awaited: bool) -> Result<bool, String> {
        loop {
            let has_sent = self.outside.serve()?;
            self.has_unseen_news |= has_sent;
            if O::IS_PROMPT || !is_awaited || std::mem::take(&mut self.has_unseen_news) {
                return Ok(has_sent);
            }
            self.outside.collect_news(None);
        }
    }
}
