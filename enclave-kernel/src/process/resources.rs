//! What a process may use, what it has used, and what the machine has.

use linux_raw_sys::general::*;

use crate::file::MAX_DESCRIPTORS;
use crate::prelude::*;
use crate::time::{SECOND, TICK, Timeval};

/// An `rusage`. All time counts as the program's own.
pub(super) fn usage(time: u64, peak: u64) -> [u64; 18] {
    let mut usage = [0; 18];
    usage.as_mut_bytes()[..size_of::<Timeval>()].copy_from_slice(Timeval::from(time).as_bytes());
    usage[4] = peak * (PAGE >> 10);
    usage
}

impl Task<'_> {
    pub fn sys_prlimit64(&self, pid: u32, resource: u32, new: Address, old: Address) -> Result {
        let (process, ids) = (
            self.process_or_own(pid)?,
            self.process.credentials.borrow().clone(),
        );
        require(ids.may_signal(&process.credentials.borrow()), EPERM)?;
        let limit = process
            .limits
            .as_array_of_cells()
            .get(resource as usize)
            .ok_or(EINVAL)?;
        let before = limit.get();
        if let Some([soft, hard]) = self.get_optional::<[u64; 2]>(new)? {
            require(soft <= hard, EINVAL)?;
            require(hard <= before.1 || ids.is_root(), EPERM)?;
            require(resource != RLIMIT_NOFILE || hard <= MAX_DESCRIPTORS, EPERM)?;
            limit.set((soft, hard));
            process
                .space
                .borrow()
                .stack_limit
                .set(process.limit(RLIMIT_STACK));
        }
        self.put_optional(old, &[before.0, before.1])
    }

    pub fn sys_getrusage(&self, who: i32, into: Address) -> Result {
        self.kernel.charge(self.thread);
        let process = self.process;
        let peak = process.peak.get().max(process.space.borrow().resident().1);
        let usage = match who {
            0 => usage(process.cpu_time.get(), peak),
            1 => usage(self.thread.cpu_time.get(), peak),
            -1 => usage(process.children_time.get(), process.children_peak.get()),
            _ => return Err(EINVAL),
        };
        self.put(into, &usage)
    }

    pub fn sys_times(&self, into: Address) -> Result<u64> {
        self.kernel.charge(self.thread);
        let times = [
            self.process.cpu_time.get(),
            0,
            self.process.children_time.get(),
            0,
        ];
        self.put_optional(into, &times.map(|it| it / TICK))
            .map(|()| self.kernel.clock.now() / TICK)
    }

    pub fn sys_sysinfo(&self, into: Address) -> Result {
        let (kernel, tasks) = (
            self.kernel,
            self.kernel.processes.threads.borrow().len().min(0xffff) as u64,
        );
        let (uptime, total, free) = (
            kernel.clock.now() / SECOND,
            kernel.system.memory,
            kernel.free_memory(),
        );
        self.put(
            into,
            &[uptime, 0, 0, 0, total, free, 0, 0, 0, 0, tasks, 0, 0, 1],
        )
    }

    pub fn sys_uname(&self, into: Address) -> Result {
        let mut fields = [[0_u8; 65]; 6];
        for (field, name) in fields.iter_mut().zip(&self.kernel.system.names) {
            field[..64]
                .iter_mut()
                .zip(name)
                .for_each(|(to, from)| *to = *from);
        }
        self.put(into, &fields)
    }
}

impl Kernel {
    /// Acts on the timers and the limit that go by the CPU time of the process of `thread`, which has
    /// just run.
    pub(crate) fn check_cpu_time(&self, thread: &Rc<Thread>) {
        let process = &thread.process;
        process.timers.ring_by_cpu_time(self, thread);
        let (limit, seconds) = (
            &process.limits.as_array_of_cells()[RLIMIT_CPU as usize],
            process.cpu_time.get() / SECOND,
        );
        let (soft, hard) = limit.get();
        if seconds >= soft {
            limit.set((hard.min(seconds + 1), hard));
            self.send_from_kernel(process, if seconds >= hard { SIGKILL } else { SIGXCPU });
        }
    }
}
