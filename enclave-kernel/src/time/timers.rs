//! Interval timers, POSIX timers and `timerfd`.

use linux_raw_sys::general::*;

use super::{Alarm, SECOND, Sleeper, Timespec, Timeval};
use crate::file::{READABLE, when};
use crate::prelude::*;
use crate::signal::{Info, Signal};

/// Of one process.
const MAX_TIMERS: usize = 4096;
/// The signals of `setitimer`'s three timers.
const INTERVAL_SIGNALS: [u32; 3] = [SIGALRM, SIGVTALRM, SIGPROF];

pub struct Timer {
    clock: u32,
    process: Weak<Process>,
    /// With the thread that it is for, if not for any.
    signal: Option<(Info, Option<u32>)>,
    /// On the uptime, or on the process's CPU time.
    deadline: Cell<Option<u64>>,
    interval: Cell<u64>,
    alarm: Cell<Option<Alarm>>,
    /// For a `timerfd`, since it was last read. Otherwise, at the last signal.
    expirations: Cell<u64>,
    queue: WaitQueue,
}

#[derive(Default)]
pub struct Timers {
    /// Those of `setitimer` have the numbers below zero.
    by_id: RefCell<BTreeMap<i32, Rc<Timer>>>,
}

impl Timers {
    pub fn clear(&self) {
        self.by_id.take();
    }

    pub fn delete_created(&self) {
        self.by_id.borrow_mut().split_off(&0);
    }

    pub fn ring_by_cpu_time(&self, kernel: &Kernel, running: &Rc<Thread>) {
        let (timers, now) = (self.by_id.borrow(), running.process.cpu_time.get());
        timers
            .values()
            .filter(|it| it.counts_cpu_time())
            .for_each(|it| it.ring(kernel, now, Some(running)));
    }

    fn created(&self, id: i32) -> Result<Rc<Timer>> {
        self.by_id
            .borrow()
            .get(&id)
            .filter(|_| id >= 0)
            .cloned()
            .ok_or(EINVAL)
    }
}

impl Timer {
    fn counts_cpu_time(&self) -> bool {
        self.clock == CLOCK_PROCESS_CPUTIME_ID
    }

    fn arm(self: &Rc<Self>, kernel: &Kernel, deadline: Option<u64>) {
        self.deadline.set(deadline);
        // A `timerfd` that is ready has nobody to wake until it is read. It catches up then.
        let is_ready = self.signal.is_none() && self.expirations.get() > 0;
        let on_uptime = deadline.filter(|_| !self.counts_cpu_time() && !is_ready);
        self.alarm
            .set(on_uptime.map(|it| kernel.alarms.set(it, Sleeper::Timer(Rc::downgrade(self)))));
    }

    /// A profiler wants its signal in the thread that is `running`.
    pub(super) fn ring(self: &Rc<Self>, kernel: &Kernel, now: u64, running: Option<&Rc<Thread>>) {
        let Some(deadline) = self.deadline.get().filter(|&it| it <= now) else {
            return;
        };
        let interval = self.interval.get();
        let count = (now - deadline).checked_div(interval).unwrap_or(0) + 1;
        self.expirations.update(|it| it.saturating_add(count));
        self.arm(
            kernel,
            (interval > 0).then(|| deadline.saturating_add(count.saturating_mul(interval))),
        );

        self.queue.wake(READABLE);
        let Some(((info, tid), process)) = self.signal.zip(self.process.upgrade()) else {
            return;
        };
        let thread = match tid {
            Some(tid) => process.threads.borrow().get(&tid).cloned(),
            None => running.filter(|it| !it.blocks(info.signal())).cloned(),
        };
        // One whose last signal is still there has overrun.
        if process.pending.has(&info) || thread.as_ref().is_some_and(|it| it.pending.has(&info)) {
            return;
        }
        self.expirations.set(count);
        // A signal that finds its queue full is lost.
        let _ = match thread {
            Some(thread) => kernel.signal_thread(&thread, info),
            None if tid.is_none() => kernel.signal_process(&process, info),
            None => Ok(()),
        };
    }
}

impl Object for Rc<Timer> {
    fn read(&self, task: &Task, _: &File, into: &mut Buffer, _: Option<u64>) -> Result {
        require(into.left() >= size_of::<u64>(), EINVAL)?;
        require(self.poll(task) != 0, EAGAIN)?;
        let count = self.expirations.take();
        self.arm(task.kernel, self.deadline.get());
        into.put(count.as_bytes()).map(drop)
    }

    fn poll(&self, task: &Task) -> u32 {
        self.ring(task.kernel, task.kernel.clock.now(), None);
        when(self.expirations.get() > 0, READABLE)
    }

    fn queue(&self) -> Option<&WaitQueue> {
        Some(&self.queue)
    }
}

impl Task<'_> {
    fn new_timer(&self, clock: u32, signal: Option<(Info, Option<u32>)>) -> Rc<Timer> {
        let (deadline, interval, alarm, expirations, queue) = Default::default();
        let process = Rc::downgrade(self.process);
        Rc::new(Timer {
            clock,
            process,
            signal,
            deadline,
            interval,
            alarm,
            expirations,
            queue,
        })
    }

    /// Returns the interval and the time left, and then sets them to `new`. No time disarms it.
    fn exchange_timer(
        &self,
        timer: &Rc<Timer>,
        new: Option<[u64; 2]>,
        is_absolute: bool,
    ) -> Result<[u64; 2]> {
        let reading = self.read_clock(timer.clock)?;
        let now = if timer.counts_cpu_time() {
            reading
        } else {
            self.kernel.clock.now()
        };
        timer.ring(self.kernel, now, None);
        // One that is armed never shows as zero, even in microseconds.
        let old = [
            timer.interval.get(),
            timer
                .deadline
                .get()
                .map_or(0, |it| it.saturating_sub(now).max(1000)),
        ];
        if let Some([interval, time]) = new {
            let delay = if is_absolute {
                time.saturating_sub(reading)
            } else {
                time
            };
            timer.interval.set(if time == 0 { 0 } else { interval });
            timer.expirations.set(0);
            timer.arm(self.kernel, (time > 0).then(|| now.saturating_add(delay)));
        }
        Ok(old)
    }

    fn set_timer(&self, timer: &Rc<Timer>, flags: u32, new: Address, old: Address) -> Result {
        let new = self
            .get_optional::<[Timespec; 2]>(new)?
            .map(|[a, b]| Ok([a.length()?, b.length()?]))
            .transpose()?;
        self.put_optional(
            old,
            &self
                .exchange_timer(timer, new, flags & TIMER_ABSTIME != 0)?
                .map(Timespec::from),
        )
    }

    fn interval_timer(&self, which: u32) -> Result<Rc<Timer>> {
        let signal = Signal::of(*INTERVAL_SIGNALS.get(which as usize).ok_or(EINVAL)?);
        let clock = if which == ITIMER_REAL {
            CLOCK_MONOTONIC
        } else {
            CLOCK_PROCESS_CPUTIME_ID
        };
        let new = || {
            self.new_timer(
                clock,
                Some((Info::new(signal, SI_KERNEL.cast_signed()), None)),
            )
        };
        Ok(self
            .process
            .timers
            .by_id
            .borrow_mut()
            .entry(!which.cast_signed())
            .or_insert_with(new)
            .clone())
    }

    /// With no `new`, it only asks.
    pub fn sys_setitimer(&self, which: u32, new: Address, old: Address) -> Result {
        let timer = self.interval_timer(which)?;
        let new = self
            .get_optional::<[Timeval; 2]>(new)?
            .map(|[a, b]| Ok([a.length()?, b.length()?]))
            .transpose()?;
        self.put_optional(
            old,
            &self.exchange_timer(&timer, new, false)?.map(Timeval::from),
        )
    }

    pub fn sys_alarm(&self, seconds: u32) -> Result<u64> {
        let [_, left] = self.exchange_timer(
            &self.interval_timer(ITIMER_REAL)?,
            Some([0, u64::from(seconds) * SECOND]),
            false,
        )?;
        Ok((left.saturating_add(SECOND / 2) / SECOND).max((left > 0).into()))
    }

    pub fn sys_timer_create(&self, clock: u32, event: Address, into: Address) -> Result {
        require(
            matches!(
                clock,
                CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_PROCESS_CPUTIME_ID
            ),
            EINVAL,
        )?;
        let timers = &self.process.timers.by_id;
        require(timers.borrow().len() < MAX_TIMERS, EAGAIN)?;
        let id = (0..i32::MAX)
            .find(|id| !timers.borrow().contains_key(id))
            .ok_or(EAGAIN)?;
        let [low, high, number, how, tid] =
            self.get_optional(event)?
                .unwrap_or([id.cast_unsigned(), 0, SIGALRM, SIGEV_SIGNAL, 0]);
        let thread = match how {
            SIGEV_THREAD_ID => require(self.process.threads.borrow().contains_key(&tid), EINVAL)
                .map(|()| Some(tid))?,
            _ => require(matches!(how, SIGEV_SIGNAL | SIGEV_NONE), EINVAL).map(|()| None)?,
        };
        let signal = (how != SIGEV_NONE).then(|| {
            let mut info = Info::new(Signal::new(number.into())?, SI_TIMER);
            info.fields[..2].copy_from_slice(&[
                id.cast_unsigned().into(),
                u64::from(low) | u64::from(high) << 32,
            ]);
            Ok((info, thread))
        });
        let timer = self.new_timer(clock, signal.transpose()?);
        self.put(into, &id)?;
        timers.borrow_mut().insert(id, timer);
        Ok(())
    }

    /// With no `new`, it only asks.
    pub fn sys_timer_settime(&self, id: i32, flags: u32, new: Address, old: Address) -> Result {
        self.set_timer(&self.process.timers.created(id)?, flags, new, old)
    }

    pub fn sys_timer_getoverrun(&self, id: i32) -> Result<u64> {
        Ok(self
            .process
            .timers
            .created(id)?
            .expirations
            .get()
            .saturating_sub(1)
            .min(i32::MAX as u64))
    }

    pub fn sys_timer_delete(&self, id: i32) -> Result {
        self.process
            .timers
            .created(id)
            .map(|_| drop(self.process.timers.by_id.borrow_mut().remove(&id)))
    }

    pub fn sys_timerfd_create(&self, clock: u32, flags: u32) -> Result<u64> {
        require(
            matches!(clock, CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME),
            EINVAL,
        )?;
        self.install_object("timerfd", flags, self.new_timer(clock, None))
    }

    /// With no `new`, it only asks.
    pub fn sys_timerfd_settime(&self, fd: u32, flags: u32, new: Address, old: Address) -> Result {
        self.set_timer(self.file(fd)?.object_as().ok_or(EINVAL)?, flags, new, old)
    }
}
