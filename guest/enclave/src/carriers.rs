//! The threads that lend an enclave their time.
//!
//! A carrier that comes back from the enclave serves its requests itself, so a call costs one round trip
//! and wakes nobody. Only the last to run out of work waits for news. The others sleep until the kernel
//! has more threads to run than carriers.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{io, thread};

use vmpl_abi::enclave::*;
use vmpl_device::Enclave;
use vmpl_outside::{Ending, Event, ring};
use vmpl_process::signals::{block_only, is_ignored, suffer};
use vmpl_server::Server;

use crate::door::Door;
use crate::poller;
use crate::signals::Signals;

/// How an enclave has ended.
#[derive(Debug)]
pub enum Conclusion {
    /// With the error of a write that was lost, if one was.
    Ended(Ending, Option<io::Error>),
    /// Its kernel has caught the outside in this lie.
    Fooled(String),
    Failed(String),
}

/// What may come in from outside. The default is that of an enclave without a bundle.
#[derive(Default)]
pub struct Entrances {
    pub door: Option<Arc<Door>>,
    /// The signals that the program gets, if not all: bit `n - 1` stands for signal `n`. The others do to
    /// the enclave what they do to any process.
    pub signals: Option<Arc<AtomicU64>>,
}

struct Carriers {
    enclave: Enclave,
    news: OwnedFd,
    signals: Signals,
    entrances: Entrances,
    state: Mutex<State>,
    wakeup: Condvar,
    conclude: Box<dyn Fn(Conclusion) -> u8 + Send + Sync>,
}

struct State {
    server: Server,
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
}

/// Runs `enclave` to its end, and then exits with the status that `conclude` gives.
pub fn carry(
    enclave: Enclave,
    server: Server,
    entrances: Entrances,
    conclude: impl Fn(Conclusion) -> u8 + Send + Sync + 'static,
) -> io::Result<std::convert::Infallible> {
    let signals = Signals::open()?;
    server.also_watch(signals.as_fd())?;
    if let Some(door) = &entrances.door {
        server.also_watch(door.as_fd())?;
    }
    let carriers = Arc::new(Carriers {
        enclave,
        news: server.news().try_clone_to_owned()?,
        signals,
        entrances,
        state: Mutex::new(State {
            server,
            started: 1,
            awake: 1,
            wakeups: 0,
            deadline: None,
            poll_at: Some(poller::AFTER),
            has_polled_news: false,
        }),
        wakeup: Condvar::new(),
        conclude: Box::new(conclude),
    });
    carriers.run(0)
}

impl Carriers {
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
            // Nobody is left to take them, and what remains may take long.
            block_only([libc::SIGPIPE, libc::SIGXFSZ]);
            let conclusion = match (conclusion, state.server.finish()) {
                (Conclusion::Ended(ending, _), finished) => {
                    Conclusion::Ended(ending, finished.err())
                }
                (other, _) => other,
            };
            vmpl_process::exit_child((self.conclude)(conclusion));
        }
    }

    /// Does what a carrier has come back for. It keeps the lock if that was the end.
    fn serve<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        Outcome { exit, flags, value }: Outcome,
    ) -> Result<(), (MutexGuard<'a, State>, Conclusion)> {
        if flags & FLAG_NEWS != 0 {
            self.collect_news(&mut state, Some(Duration::ZERO));
        }
        let served = state.server.serve();
        let last_words =
            || String::from_utf8_lossy(&ring::last_words(self.enclave.rings[0])).into_owned();
        let conclusion = match (exit, served, state.server.ending()) {
            // Without that ring, the kernel has nowhere to say so.
(EXIT_FOOLED, ..) if last_words().is_empty() => Conclusion::Fooled("a ring was offered that was never lent".into()),
(EXIT_FOOLED, ..) => Conclusion::Fooled(last_words()),
            (EXIT_FAILED, ..) => Conclusion::Failed(format!(
                "the enclave kernel failed one of its own checks ({})",
                last_words()
            )),
            (EXIT_OUT_OF_MEMORY, ..) => Conclusion::Ended(Ending::OutOfMemory, None),
            (EXIT_REFUSED, ..) => Conclusion::Failed("the enclave kernel refused to run it: something else in Linux has run or destroyed it".into()),
(_, Err(breach), _) => Conclusion::Failed(breach.to_string()),
            (.., Some(ending)) => Conclusion::Ended(ending, None),
            (EXIT_TICK | EXIT_CALL | EXIT_IDLE | EXIT_STOPPED, Ok(has_sent), None) => {
                if let Some(signal) = state.server.take_suspension() {
                    let is_stop =
                        [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU].contains(&signal.into());
                    suffer(if is_stop {
                        signal.into()
                    } else {
                        libc::SIGSTOP
                    });
                    block_only(crate::signals::forwarded());
                }
                if flags & FLAG_WANTS_CARRIER != 0 {
                    self.wake_another(&mut state);
                }
                self.start_poller(&mut state);
                let has_sent = has_sent || exit == EXIT_IDLE && std::mem::take(&mut state.has_polled_news);
                return match exit {
                    EXIT_IDLE if !has_sent && !state.server.has_backlog() => {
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

    fn collect_news(&self, state: &mut State, timeout: Option<Duration>) {
        if !state.server.collect_news(timeout) {
            return;
        }
        let Entrances { door, signals } = &self.entrances;
        let wanted = signals.as_ref().map_or(u64::MAX, |it| it.load(Relaxed));
        for (number, to) in self.signals.pending() {
            if wanted & 1 << (number - 1) != 0 {
                state.server.tell(Event::Signal { number, to });
            } else if !is_ignored(number.into()) {
                suffer(number.into());
            }
        }
        for visitor in door.iter().flat_map(|it| it.take()) {
            state.server.introduce(visitor);
        }
    }

    fn start_poller(self: &Arc<Self>, state: &mut State) {
        let is_due = state
            .poll_at
            .is_some_and(|it| it <= state.server.bulk_bytes());
        if !is_due || state.awake >= self.enclave.carriers {
            return;
        }
        let this = self.clone();
        let poll = move || {
            let lock = || this.state.lock().expect("a panic ends the process");
            poller::poll(this.enclave.rings[0], || {
                let mut state = lock();
                // A breach stays in the ring, for a carrier to find.
                state.has_polled_news |= state.server.serve().unwrap_or(true);
                state.server.bulk_bytes()
            });
            let mut state = lock();
            state.poll_at = Some(state.server.bulk_bytes() + poller::AFTER);
        };
        // Without it the enclave is only slower.
        state.poll_at = thread::Builder::new().spawn(poll).err().map(|_| u64::MAX);
    }

    fn wake_another(self: &Arc<Self>, state: &mut State) {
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
        mut state: MutexGuard<'a, State>,
        timeout: u64,
    ) -> Result<(), (MutexGuard<'a, State>, Conclusion)> {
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
        self.collect_news(&mut state, timeout);
        match state.server.serve() {
            Ok(_) => Ok(()),
            Err(breach) => Err((state, Conclusion::Failed(breach.to_string()))),
        }
    }
}
