//! The syscalls that read a clock or sleep.

use linux_raw_sys::general::*;

use super::{SECOND, Timespec, Timeval};
use crate::prelude::*;

impl Task<'_> {
    pub(super) fn read_clock(&self, id: u32) -> Result<u64> {
        /// In the id of a task's CPU clock, which holds the complement of the task's own above it.
        const OF_THREAD: u32 = 4;
        let (kernel, task) = (self.kernel, !(id.cast_signed() >> 3).cast_unsigned());
        let thread_time = |thread: &Thread| {
            kernel.charge(thread);
            thread.cpu_time.get()
        };
        let process_time = |process: &Process| {
            process
                .threads
                .borrow()
                .values()
                .for_each(|it| kernel.charge(it));
            process.cpu_time.get()
        };
        Ok(match id {
            CLOCK_REALTIME | CLOCK_REALTIME_COARSE | CLOCK_TAI => kernel.clock.since_1970(),
            CLOCK_MONOTONIC | CLOCK_MONOTONIC_RAW | CLOCK_MONOTONIC_COARSE | CLOCK_BOOTTIME => {
                kernel.clock.now()
            }
            CLOCK_PROCESS_CPUTIME_ID => process_time(self.process),
            CLOCK_THREAD_CPUTIME_ID => thread_time(self.thread),
            _ if id.cast_signed() >= 0 => return Err(EINVAL),
            _ if id & OF_THREAD == 0 => {
                process_time(&*self.process_or_own(task).map_err(|_| EINVAL)?)
            }
            _ if task == 0 => thread_time(self.thread),
            _ => thread_time(&*kernel.processes.thread(task).ok_or(EINVAL)?),
        })
    }

    /// In nanoseconds. A null address is no timeout.
    pub fn get_timeout(&self, address: Address) -> Result<Option<u64>> {
        self.get_optional(address)?
            .map(Timespec::length)
            .transpose()
    }

    /// The same for a time on `clock`.
    pub fn get_deadline(&self, address: Address, clock: u32) -> Result<Option<u64>> {
        self.get_timeout(address)?
            .map(|it| Ok(it.saturating_sub(self.read_clock(clock)?)))
            .transpose()
    }

    pub fn sys_clock_gettime(&self, clock: u32, into: Address) -> Result {
        self.put(into, &Timespec::from(self.read_clock(clock)?))
    }

    pub fn sys_clock_getres(&self, clock: u32, into: Address) -> Result {
        self.read_clock(clock)
            .and_then(|_| self.put_optional(into, &Timespec::from(1)))
    }

    pub fn sys_gettimeofday(&self, into: Address, zone: Address) -> Result {
        self.put_optional(into, &Timeval::from(self.kernel.clock.since_1970()))?;
        self.put_optional(zone, &0_u64)
    }

    pub fn sys_time(&self, into: Address) -> Result<u64> {
        let seconds = self.kernel.clock.since_1970() / SECOND;
        self.put_optional(into, &seconds).map(|()| seconds)
    }

    pub fn sys_clock_nanosleep(
        &self,
        clock: u32,
        flags: u32,
        time: Address,
        rest: Address,
    ) -> Result {
        require(
            matches!(
                clock,
                CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_TAI
            ),
            EINVAL,
        )?;
        let is_absolute = flags & TIMER_ABSTIME != 0;
        let timeout = if is_absolute {
            self.get_deadline(time, clock)
        } else {
            self.get_timeout(time)
        };
        let left = self.time_left(timeout?.ok_or(EFAULT)?);
        if left > 0 && !is_absolute && self.is_interrupted() {
            self.put_optional(rest, &Timespec::from(left))?;
        }
        require(left == 0, WAIT_ONCE)
    }
}
