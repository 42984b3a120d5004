//! Clocks, and what waits for them.
//!
//! The count of time is the host's, and the date is Linux's. Neither is ever let run backwards, and a
//! timeout ends only when the clock that the program can read says so: being woken proves nothing.

mod calls;
mod timers;

use vmpl_outside::Time;

pub use timers::Timers;

use crate::Machine;
use crate::prelude::*;
use timers::Timer;

pub const SECOND: u64 = 1_000_000_000;
/// The unit of `times` and of `/proc`.
pub const TICK: u64 = SECOND / 100;
/// The clock stops here, after 146 years, so that no sum of two times overflows.
const END_OF_TIME: u64 = 1 << 62;

pub fn is_date(time: Time) -> bool {
    (0..(END_OF_TIME / SECOND).cast_signed()).contains(&time.seconds)
        && u64::from(time.nanoseconds) < SECOND
}

fn nanoseconds(date: Time) -> u64 {
    date.seconds.cast_unsigned() * SECOND + u64::from(date.nanoseconds)
}

pub struct Clock {
    machine: Rc<dyn Machine>,
    /// What the machine counted when the uptime was `start`.
    origin: u64,
    start: u64,
    last: Cell<u64>,
    /// The date at which the uptime was zero.
    boot_date: Cell<u64>,
}

impl Clock {
    pub fn new(machine: Rc<dyn Machine>, uptime: u64, date: Time) -> Self {
        Self {
            origin: machine.nanoseconds(),
            machine,
            start: uptime,
            last: Cell::new(uptime),
            boot_date: Cell::new(nanoseconds(date).saturating_sub(uptime)),
        }
    }

    /// The uptime in nanoseconds. No two readings are equal.
    pub fn now(&self) -> u64 {
        let counted = self
            .start
            .saturating_add(self.machine.nanoseconds().saturating_sub(self.origin));
        self.last.update(|it| counted.min(END_OF_TIME).max(it + 1));
        self.last.get()
    }

    fn since_1970(&self) -> u64 {
        self.boot_date.get() + self.now()
    }

    pub fn date(&self) -> Time {
        let now = self.since_1970();
        Time {
            seconds: (now / SECOND).cast_signed(),
            nanoseconds: (now % SECOND) as u32,
        }
    }

    /// An earlier date than the clock's own is ignored.
    pub fn advance_date(&self, date: Time) {
        self.boot_date
            .update(|it| it.max(nanoseconds(date).saturating_sub(self.now())));
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Timespec(i64, i64);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Timeval(i64, i64);

fn length(seconds: i64, fraction: i64, unit: u64) -> Result<u64> {
    require(
        seconds >= 0 && fraction.cast_unsigned() < SECOND / unit,
        EINVAL,
    )?;
    Ok(seconds
        .cast_unsigned()
        .saturating_mul(SECOND)
        .saturating_add(fraction.cast_unsigned() * unit)
        .min(2 * END_OF_TIME))
}

impl Timespec {
    fn length(self) -> Result<u64> {
        length(self.0, self.1, 1)
    }
}

impl Timeval {
    fn length(self) -> Result<u64> {
        length(self.0, self.1, 1000)
    }

    /// `select` takes more than a million microseconds.
    pub fn carried(self) -> Result<u64> {
        Self(
            self.0.saturating_add(self.1 / 1_000_000),
            self.1 % 1_000_000,
        )
        .length()
    }
}

impl From<u64> for Timespec {
    fn from(time: u64) -> Self {
        Self((time / SECOND).cast_signed(), (time % SECOND).cast_signed())
    }
}

impl From<u64> for Timeval {
    fn from(time: u64) -> Self {
        Self(
            (time / SECOND).cast_signed(),
            (time % SECOND / 1000).cast_signed(),
        )
    }
}

/// A timeout in milliseconds. One below zero is none.
pub fn milliseconds(timeout: i32) -> Option<u64> {
    u64::try_from(timeout).ok().map(|it| it * 1_000_000)
}

pub enum Sleeper {
    Thread(Weak<Thread>),
    Timer(Weak<Timer>),
}

#[derive(Default)]
pub struct Alarms {
    /// By deadline, and then by age.
    sleepers: RefCell<BTreeMap<(u64, u64), Sleeper>>,
    count: Cell<u64>,
}

/// Dropping it cancels it.
pub struct Alarm(Rc<Alarms>, (u64, u64));

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.sleepers.borrow_mut().remove(&self.1);
    }
}

impl Alarms {
    pub fn set(self: &Rc<Self>, deadline: u64, sleeper: Sleeper) -> Alarm {
        self.count.update(|it| it + 1);
        self.sleepers
            .borrow_mut()
            .insert((deadline, self.count.get()), sleeper);
        Alarm(self.clone(), (deadline, self.count.get()))
    }

    pub fn next(&self) -> Option<u64> {
        self.sleepers.borrow().first_key_value().map(|it| it.0.0)
    }
}

impl Kernel {
    pub(crate) fn ring_alarms(&self) {
        let now = self.clock.now();
        let next = || {
            self.alarms
                .sleepers
                .borrow_mut()
                .first_entry()
                .filter(|it| it.key().0 <= now)
                .map(|it| it.remove())
        };
        while let Some(sleeper) = next() {
            match sleeper {
                Sleeper::Thread(thread) => thread.upgrade().iter().for_each(Thread::wake),
                Sleeper::Timer(timer) => timer
                    .upgrade()
                    .iter()
                    .for_each(|it| it.ring(self, now, None)),
            }
        }
    }
}
