//! Holds the time limit when the supervisor cannot: the program can make it stop, or make its
//! writes block, and run on in other tasks.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use vmpl_error::Error;

/// The supervisor's own chance to end the sandbox.
const GRACE: Duration = Duration::from_secs(2);

pub struct Watchdog {
    _cancel_on_drop: Sender<()>,
    _timer: Timer,
}

impl Watchdog {
    /// `end` ends the run, and says whether it could. With a `deadline`, the process may not fork afterwards,
    /// since it has a second thread.
    pub fn arm(
        deadline: Option<Instant>,
        end: impl FnOnce() -> bool + Send + 'static,
    ) -> Result<Option<Self>, Error> {
        let armed = deadline.map(|it| Self::start(it, end)).transpose();
        armed.map_err(|error| Error::os("set the time limit", error))
    }

    fn start(deadline: Instant, end: impl FnOnce() -> bool + Send + 'static) -> io::Result<Self> {
        let left = deadline.saturating_duration_since(Instant::now());
        let timer = continue_after(left)?;
        let (cancel, cancelled) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            if cancelled.recv_timeout(left.saturating_add(GRACE)) == Err(RecvTimeoutError::Timeout)
                && !end()
            {
                // The sandbox goes with us.
                std::process::abort();
            }
        })?;
        Ok(Self {
            _cancel_on_drop: cancel,
            _timer: timer,
        })
    }
}

/// Has Linux continue this process after `delay`, and every second from then on.
fn continue_after(delay: Duration) -> nix::Result<Timer> {
    let event = SigEvent::new(SigevNotify::SigevSignal {
        signal: Signal::SIGCONT,
        si_value: 0,
    });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
    // Zero would disarm it.
    let first = delay.max(Duration::from_nanos(1));
    let times = Expiration::IntervalDelayed(first.into(), Duration::from_secs(1).into());
    timer.set(times, TimerSetTimeFlags::empty())?;
    Ok(timer)
}
