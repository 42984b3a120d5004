//! The syscalls that send signals, handle them and wait for them.

use linux_raw_sys::general::*;

use super::{Action, Info, Signal, UNBLOCKABLE};
use crate::file::{READABLE, when};
use crate::prelude::*;

/// A `signalfd`. Any process may read it, and gets its own signals.
struct SignalFile {
    wanted: Cell<u64>,
    /// It is woken for the signals of this one.
    creator: Rc<Process>,
}

impl Object for SignalFile {
    fn read(&self, task: &Task, _: &File, into: &mut Buffer, _: Option<u64>) -> Result {
        const RECORD: usize = 128;
        require(into.left() >= RECORD, EINVAL)?;
        while into.left() >= RECORD
            && let Some(Info {
                number,
                errno,
                code,
                fields: [sender, value, ..],
                ..
            }) = task.take_signal(self.wanted.get())
        {
            let mut record = [0; RECORD / 4];
            record[..5].copy_from_slice(&[
                number,
                errno,
                code.cast_unsigned(),
                sender as u32,
                (sender >> 32) as u32,
            ]);
            record[10..14].copy_from_slice(&[
                value as u32,
                value as u32,
                value as u32,
                (value >> 32) as u32,
            ]);
            into.put(record.as_bytes())?;
        }
        task.process.signal_queue.add(task.thread);
        require(into.done() > 0, EAGAIN)
    }

    fn poll(&self, task: &Task) -> u32 {
        task.process.signal_queue.add(task.thread);
        when(task.pending_signals() & self.wanted.get() != 0, READABLE)
    }

    fn queue(&self) -> Option<&WaitQueue> {
        Some(&self.creator.signal_queue)
    }
}

/// Zero only asks whether a signal could be sent.
fn signal_or_none(number: u32) -> Result<Option<Signal>> {
    (number != 0)
        .then(|| Signal::new(number.into()))
        .transpose()
}

impl Task<'_> {
    fn get_set(&self, address: Address, size: usize) -> Result<u64> {
        require(size == size_of::<u64>(), EINVAL)?;
        Ok(self.get::<u64>(address)? & !UNBLOCKABLE)
    }

    pub fn sys_rt_sigaction(&self, number: u32, new: Address, old: Address, size: usize) -> Result {
        require(size == size_of::<u64>(), EINVAL)?;
        let (signal, new) = (
            Signal::new(number.into())?,
            self.get_optional::<Action>(new)?,
        );
        let mut actions = self.process.actions.borrow_mut();
        let before = *actions.of(signal);
        if let Some(action) = new {
            require(!signal.is_in(UNBLOCKABLE), EINVAL)?;
            *actions.of(signal) = Action {
                mask: action.mask & !UNBLOCKABLE,
                ..action
            };
            actions
                .ignores(signal)
                .then(|| self.process.discard_signals(signal.bit()));
        }
        drop(actions);
        self.put_optional(old, &before)
    }

    pub fn sys_rt_sigprocmask(&self, how: u32, new: Address, old: Address, size: usize) -> Result {
        let before = self.thread.blocked.get();
        if let Some(set) = new
            .non_null()
            .map(|it| self.get_set(it, size))
            .transpose()?
        {
            self.set_mask(match how {
                SIG_BLOCK => before | set,
                SIG_UNBLOCK => before & !set,
                SIG_SETMASK => set,
                _ => return Err(EINVAL),
            });
        }
        self.put_optional(old, &before)
    }

    pub fn sys_rt_sigpending(&self, into: Address) -> Result {
        self.put(into, &(self.pending_signals() & self.thread.blocked.get()))
    }

    /// Sets the mask at `address`, if there is one, until the call ends.
    pub fn mask_for_call(&self, address: Address, size: usize) -> Result {
        if address != Address::NULL && !self.is_retry() {
            let mask = self.get_set(address, size)?;
            self.thread.saved_mask.set(Some(self.thread.blocked.get()));
            self.set_mask(mask);
        }
        Ok(())
    }

    pub fn sys_rt_sigsuspend(&self, mask: Address, size: usize) -> Result {
        self.mask_for_call(mask.non_null().ok_or(EFAULT)?, size)
            .and(Err(WAIT_ONCE))
    }

    pub fn sys_rt_sigtimedwait(
        &self,
        set: Address,
        into: Address,
        time: Address,
        size: usize,
    ) -> Result<u64> {
        let (wanted, timeout) = (self.get_set(set, size)?, self.get_timeout(time)?);
        if let Some(info) = self.take_signal(wanted) {
            return self.put_optional(into, &info).map(|()| info.number.into());
        }
        require(!self.has_timed_out(timeout), EAGAIN)?;
        self.process.signal_queue.add(self.thread);
        Err(WAIT_ONCE)
    }

    pub fn sys_signalfd4(&self, fd: i32, set: Address, size: usize, flags: u32) -> Result<u64> {
        let wanted = self.get_set(set, size)?;
        let Ok(fd) = u32::try_from(fd) else {
            return self.install_object(
                "signalfd",
                flags,
                SignalFile {
                    wanted: Cell::new(wanted),
                    creator: self.process.clone(),
                },
            );
        };
        self.file(fd)?
            .object_as::<SignalFile>()
            .ok_or(EINVAL)?
            .wanted
            .set(wanted);
        self.process.signal_queue.wake(READABLE);
        Ok(fd.into())
    }

    /// What to send to `target`: the program's own `details`, or else the sender with `code`.
    fn info_for(
        &self,
        target: &Process,
        number: u32,
        code: i32,
        details: Address,
    ) -> Result<Option<Info>> {
        let signal = signal_or_none(number)?;
        let is_in_session = number == SIGCONT && target.session.get() == self.process.session.get();
        require(
            is_in_session
                || self
                    .process
                    .credentials
                    .borrow()
                    .may_signal(&target.credentials.borrow()),
            EPERM,
        )?;
        let Some(info) = self.get_optional::<Info>(details)? else {
            return Ok(signal.map(|it| Info::new(it, code).sent_by(self.process)));
        };
        // Nobody may pose as the kernel or as `kill` to another.
        require(
            target.pid == self.process.pid || info.code < 0 && info.code != SI_TKILL,
            EPERM,
        )?;
        Ok(signal.map(|_| Info { number, ..info }))
    }

    fn send_signal(&self, target: &Rc<Process>, number: u32, details: Address) -> Result {
        let info = self.info_for(target, number, SI_USER.cast_signed(), details)?;
        info.map_or(Ok(()), |it| self.kernel.signal_process(target, it))
    }

    pub fn sys_kill(&self, pid: i32, number: u32) -> Result {
        let table = &self.kernel.processes;
        let targets = match pid {
            1.. => Vec::from_iter(table.owner_of(pid.unsigned_abs())),
            0 => table.in_group(self.process.group.get()),
            -1 => table
                .all()
                .into_iter()
                .filter(|it| it.pid != self.process.pid)
                .collect(),
            _ => table.in_group(pid.unsigned_abs()),
        };
        let outcomes = targets
            .iter()
            .map(|it| self.send_signal(it, number, Address::NULL));
        outcomes.reduce(Result::or).unwrap_or(Err(ESRCH))
    }

    pub fn sys_rt_sigqueueinfo(&self, pid: u32, number: u32, details: Address) -> Result {
        self.send_signal(
            &self.kernel.processes.owner_of(pid).ok_or(ESRCH)?,
            number,
            details.non_null().ok_or(EFAULT)?,
        )
    }

    pub fn sys_pidfd_send_signal(
        &self,
        fd: u32,
        number: u32,
        details: Address,
        flags: u32,
    ) -> Result {
        only(flags, 0)?;
        let process = self.process_of(fd)?;
        require(
            self.kernel
                .processes
                .get(process.pid)
                .is_some_and(|it| Rc::ptr_eq(&it, &process)),
            ESRCH,
        )?;
        self.send_signal(&process, number, details)
    }

    /// For `tkill`, `tgkill` and `rt_tgsigqueueinfo`.
    pub fn signal_one_thread(
        &self,
        pid: Option<i32>,
        tid: i32,
        number: u32,
        details: Address,
    ) -> Result {
        require(tid > 0 && pid.is_none_or(|it| it > 0), EINVAL)?;
        let thread = self.kernel.processes.thread(tid.unsigned_abs());
        let thread = thread
            .filter(|it| pid.is_none_or(|pid| pid.unsigned_abs() == it.process.pid))
            .ok_or(ESRCH)?;
        let info = self.info_for(&thread.process, number, SI_TKILL, details)?;
        info.map_or(Ok(()), |it| self.kernel.signal_thread(&thread, it))
    }
}
