//! `prctl`, `arch_prctl`, and the scheduler's settings.
//!
//! All threads take turns alike on all carriers, so a priority or an affinity is only remembered.

use linux_raw_sys::general::{SCHED_BATCH, SCHED_FIFO, SCHED_IDLE, SCHED_NORMAL, SCHED_RR};
use linux_raw_sys::prctl::*;

use crate::memory::TOP;
use crate::prelude::*;
use crate::signal::Signal;

const NAME_SIZE: usize = 16;

#[derive(Clone, Default)]
pub struct Settings {
    pub on_parents_death: Cell<Option<Signal>>,
    nice: Cell<i32>,
    policy: Cell<u32>,
    /// The carriers that are *not* in its affinity.
    avoided: Cell<u64>,
    is_undumpable: Cell<bool>,
}

impl Settings {
    pub fn for_child(&self) -> Self {
        Self {
            on_parents_death: Cell::new(None),
            ..self.clone()
        }
    }
}

impl Task<'_> {
    pub fn sys_prctl(&self, option: u32, argument: Address) -> Result<u64> {
        let settings = &self.process.settings;
        match (option, argument.0) {
            (PR_SET_NAME, _) => {
                let bytes = (0..NAME_SIZE as u64 - 1).map(|at| self.get::<u8>(argument + at));
                self.thread
                    .name
                    .replace(bytes.take_while(|it| *it != Ok(0)).collect::<Result<_>>()?);
            }
            (PR_GET_NAME, _) => {
                let mut name = self.thread.name.borrow().clone();
                name.resize(NAME_SIZE, 0);
                self.put(argument, &name[..])?;
            }
            (PR_SET_PDEATHSIG, number) => settings
                .on_parents_death
                .set((number != 0).then(|| Signal::new(number)).transpose()?),
            (PR_GET_PDEATHSIG, _) => self.put(
                argument,
                &settings.on_parents_death.get().map_or(0, Signal::number),
            )?,
            (PR_SET_DUMPABLE, value @ (0 | 1)) => settings.is_undumpable.set(value == 0),
            (PR_GET_DUMPABLE, _) => return Ok((!settings.is_undumpable.get()).into()),
            // No `exec` gives a privilege in here.
            (PR_SET_NO_NEW_PRIVS, 1) => {}
            (PR_GET_NO_NEW_PRIVS, 0) => return Ok(1),
            _ => return Err(EINVAL),
        }
        Ok(0)
    }

    pub fn sys_arch_prctl(&self, option: u32, argument: Address) -> Result {
        const SET_GS: u32 = 0x1001;
        const SET_FS: u32 = 0x1002;
        const GET_FS: u32 = 0x1003;
        const GET_GS: u32 = 0x1004;
        match option {
            SET_FS | SET_GS if argument.0 >= TOP => Err(EPERM),
            SET_FS => Ok(self.with_extended(|it| (it.fs_base, it.selectors[2]) = (argument.0, 0))),
            SET_GS => Ok(self.with_extended(|it| (it.gs_base, it.selectors[3]) = (argument.0, 0))),
            GET_FS => self.put(argument, &self.with_extended(|it| it.fs_base)),
            GET_GS => self.put(argument, &self.with_extended(|it| it.gs_base)),
            _ => Err(EINVAL),
        }
    }

    fn all_carriers(&self) -> u64 {
        u64::MAX >> (64 - self.kernel.scheduler.carriers())
    }

    pub fn sys_sched_getaffinity(&self, pid: u32, size: u32, into: Address) -> Result<u64> {
        require(size > 0 && size.is_multiple_of(8), EINVAL)?;
        self.put(
            into,
            &(self.all_carriers() & !self.process_or_own(pid)?.settings.avoided.get()),
        )
        .map(|()| 8)
    }

    pub fn sys_sched_setaffinity(&self, pid: u32, size: u32, mask: Address) -> Result {
        let mut wanted = 0_u64;
        self.memory()
            .read(mask, &mut wanted.as_mut_bytes()[..size.min(8) as usize])?;
        let process = self.process_or_own(pid)?;
        require(wanted & self.all_carriers() != 0, EINVAL)
            .map(|()| process.settings.avoided.set(!wanted))
    }

    pub fn sys_getcpu(&self, cpu: Address, node: Address) -> Result {
        self.put_optional(cpu, &(self.thread.carrier.get() as u32))?;
        self.put_optional(node, &0_u32)
    }

    pub fn sys_getpriority(&self, kind: u32, id: u32) -> Result<u64> {
        require(kind <= 2, EINVAL)?;
        Ok((20
            - self
                .process_or_own(if kind == 0 { id } else { 0 })?
                .settings
                .nice
                .get())
        .unsigned_abs()
        .into())
    }

    pub fn sys_setpriority(&self, kind: u32, id: u32, nice: i32) -> Result {
        require(kind <= 2, EINVAL)?;
        let (process, nice) = (
            self.process_or_own(if kind == 0 { id } else { 0 })?,
            nice.clamp(-20, 19),
        );
        require(
            nice >= process.settings.nice.get() || self.process.credentials.borrow().is_root(),
            EACCES,
        )?;
        process.settings.nice.set(nice);
        Ok(())
    }

    fn scheduled(&self, pid: i32) -> Result<Rc<Process>> {
        self.process_or_own(pid.try_into().map_err(|_| EINVAL)?)
    }

    pub fn sys_sched_getscheduler(&self, pid: i32) -> Result<u64> {
        Ok(self.scheduled(pid)?.settings.policy.get().into())
    }

    pub fn sys_sched_setscheduler(&self, pid: i32, policy: u32, priority: Address) -> Result {
        require(!matches!(policy, SCHED_FIFO | SCHED_RR), EPERM)?;
        require(
            matches!(policy, SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE),
            EINVAL,
        )?;
        self.sys_sched_setparam(pid, priority)?;
        self.scheduled(pid).map(|it| it.settings.policy.set(policy))
    }

    pub fn sys_sched_getparam(&self, pid: i32, into: Address) -> Result {
        self.scheduled(pid).and_then(|_| self.put(into, &0_u32))
    }

    pub fn sys_sched_setparam(&self, pid: i32, priority: Address) -> Result {
        self.scheduled(pid)
            .and_then(|_| require(self.get::<u32>(priority)? == 0, EINVAL))
    }

    /// The lowest or the highest priority of `policy`, given that of the real-time ones.
    pub fn priority_bound(&self, policy: u32, real_time: u64) -> Result<u64> {
        match policy {
            SCHED_FIFO | SCHED_RR => Ok(real_time),
            _ => require(
                matches!(policy, SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE),
                EINVAL,
            )
            .map(|()| 0),
        }
    }
}
