//! How threads and processes end, and how their parents learn of it.

use linux_raw_sys::general::*;
use vmpl_outside::Ending;

use crate::file::{READABLE, when};
use crate::prelude::*;
use crate::sched::State;
use crate::signal::{Info, Signal};

/// The low byte of the status of a process that has stopped.
const STOPPED: u32 = 0x7f;
const CONTINUED: u32 = 0xffff;

/// The `CLD_*` code for a status, and the exit status or signal.
fn cause(status: u32) -> (u32, u32) {
    match status & 0xff {
        _ if status == CONTINUED => (CLD_CONTINUED, SIGCONT),
        STOPPED => (CLD_STOPPED, status >> 8),
        0 => (CLD_EXITED, status >> 8),
        signal => (CLD_KILLED, signal),
    }
}

fn info_about(child: &Process, signal: Signal, status: u32) -> Info {
    let (code, value) = cause(status);
    let mut info = Info::new(signal, code.cast_signed()).sent_by(child);
    info.fields[1] = value.into();
    info
}

impl Kernel {
    /// A carrier that is running the thread drops it at its next stop.
    pub(super) fn end_thread(&self, thread: &Rc<Thread>) {
        self.machine.relax();
        self.charge(thread);
        thread.running_since.set(None);
        thread.state.set(State::Dead);
        drop(thread.call.take());
        Task::new(self, thread).release_futexes();
        self.processes.remove(thread);
    }

    /// `status` is as `wait` reports it.
    pub(crate) fn end_process(&self, process: &Rc<Process>, status: u32) {
        if process.pid == self.processes.first {
            self.end(match cause(status) {
                (CLD_EXITED, code) => Ending::Exited(code as u8),
                (_, signal) => Ending::Signaled(signal as u8),
            });
        }
        process.halt_threads();
        process
            .threads()
            .iter()
            .for_each(|thread| self.end_thread(thread));
        process.leave_space();
        process.timers.clear();
        drop((
            process.descriptors.take(),
            process.program.borrow_mut().file.take(),
        ));
        for child in process.children.take().into_values() {
            child.parent.take();
            if child.has_ended() {
                self.processes.processes.borrow_mut().remove(&child.pid);
            } else if let Some(signal) = child.settings.on_parents_death.get() {
                let _ = self.signal_process(
                    &child,
                    Info::new(signal, SI_USER.cast_signed()).sent_by(process),
                );
            }
        }
        self.tell_parent(process, status);
    }

    pub(crate) fn end_all_processes(&self) {
        for process in self.processes.all().iter().filter(|it| !it.has_ended()) {
            self.end_process(process, SIGKILL);
        }
    }

    pub(crate) fn tell_parent_of_stop(&self, child: &Rc<Process>, by: Option<Signal>) {
        self.tell_parent(child, by.map_or(CONTINUED, |it| it.number() << 8 | STOPPED));
    }

    fn tell_parent(&self, child: &Rc<Process>, status: u32) {
        child.status.set(Some(status));
        child.queue.wake(READABLE);
        let Some(parent) = child.parent.borrow().upgrade() else {
            if child.has_ended() {
                self.forget(child);
            }
            return;
        };
        let (hears_of_stops, keeps_children) = parent.actions.borrow().about_children();
        let signal = match child.has_ended() {
            true => child.exit_signal.get(),
            false => hears_of_stops.then_some(Signal::of(SIGCHLD)),
        };
        if child.has_ended() && !keeps_children {
            self.forget(child);
        }
        // A full queue loses only the details.
        let _ = signal.map(|it| self.signal_process(&parent, info_about(child, it, status)));
        parent.queue.wake(0);
    }

    fn forget(&self, process: &Process) {
        self.processes.processes.borrow_mut().remove(&process.pid);
        process
            .parent
            .take()
            .upgrade()
            .inspect(|it| _ = it.children.borrow_mut().remove(&process.pid));
    }
}

impl Process {
    /// Before their robust locks are given up, threads on other carriers must have stopped using them.
    pub(super) fn halt_threads(&self) {
        let (threads, space) = (self.threads(), self.space.borrow());
        if threads.len() > 1 && threads.iter().any(|it| it.state.get() == State::Running) {
            space.make_all_fault();
        }
    }

    /// At its end, and at an `exec`.
    pub(super) fn leave_space(&self) {
        let space = self.space.borrow().clone();
        self.peak.update(|it| it.max(space.resident().1));
        space.release();
        if self.holds_parent.take() {
            self.queue.wake(0);
        }
    }
}

struct Pidfd(Rc<Process>);

impl Object for Pidfd {
    fn poll(&self, _: &Task) -> u32 {
        when(self.0.has_ended(), READABLE)
    }

    fn queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.queue)
    }
}

impl Task<'_> {
    pub fn sys_exit(&self, code: u32) -> Result {
        if self.process.threads.borrow().len() == 1 {
            return self.sys_exit_group(code);
        }
        self.kernel.end_thread(self.thread);
        self.process.pass_signals_on();
        Ok(())
    }

    pub fn sys_exit_group(&self, code: u32) -> Result {
        self.kernel.end_process(self.process, (code & 0xff) << 8);
        Ok(())
    }

    pub fn sys_wait4(&self, id: i32, status: Address, options: u32, usage: Address) -> Result<u64> {
        only(
            options,
            WNOHANG | WUNTRACED | WCONTINUED | __WALL | __WCLONE | __WNOTHREAD,
        )?;
        let (kind, id) = match id {
            -1 => (P_ALL, 0),
            ..=0 => (P_PGID, id.unsigned_abs()),
            _ => (P_PID, id.unsigned_abs()),
        };
        let Some((child, code)) = self.wait(kind, id, options | WEXITED, usage)? else {
            return Ok(0);
        };
        self.put_optional(status, &code).map(|()| child.pid.into())
    }

    pub fn sys_waitid(
        &self,
        kind: u32,
        id: u32,
        into: Address,
        options: u32,
        usage: Address,
    ) -> Result {
        only(
            options,
            WNOHANG | WNOWAIT | WEXITED | WSTOPPED | WCONTINUED | __WALL | __WCLONE | __WNOTHREAD,
        )?;
        require(options & (WEXITED | WSTOPPED | WCONTINUED) != 0, EINVAL)?;
        let (kind, id) = match kind {
            P_PIDFD => (P_PID, self.process_of(id).map_err(|_| EINVAL)?.pid),
            P_ALL | P_PID | P_PGID => (kind, id),
            _ => return Err(EINVAL),
        };
        let found = self.wait(kind, id, options, usage)?;
        let info = found.map_or(Info::new_zeroed(), |(child, status)| {
            info_about(&child, Signal::of(SIGCHLD), status)
        });
        self.put_optional(into, &info)
    }

    fn wait(
        &self,
        kind: u32,
        id: u32,
        options: u32,
        usage: Address,
    ) -> Result<Option<(Rc<Process>, u32)>> {
        let group = if id == 0 {
            self.process.group.get()
        } else {
            id
        };
        let is_meant = |it: &&Rc<Process>| {
            kind == P_ALL
                || if kind == P_PID {
                    it.pid == id
                } else {
                    it.group.get() == group
                }
        };
        let news = |child: &Rc<Process>| {
            let status = child.status.get()?;
            let wanted = match cause(status).0 {
                CLD_STOPPED => WSTOPPED,
                CLD_CONTINUED => WCONTINUED,
                _ => WEXITED,
            };
            (options & wanted != 0).then(|| (child.clone(), status))
        };
        let children = self.process.children.borrow();
        require(children.values().any(|it| is_meant(&it)), ECHILD)?;
        let Some((child, status)) = children.values().filter(is_meant).find_map(news) else {
            self.process.queue.add(self.thread);
            return require(options & WNOHANG != 0, WAIT).map(|()| None);
        };
        drop(children);
        let time = child
            .cpu_time
            .get()
            .saturating_add(child.children_time.get());
        let peak = child.peak.get().max(child.children_peak.get());
        if options & WNOWAIT == 0 {
            child.status.set(None);
            if child.has_ended() {
                self.process
                    .children_time
                    .update(|it| it.saturating_add(time));
                self.process.children_peak.update(|it| it.max(peak));
                self.kernel.forget(&child);
            }
        }
        self.put_optional(usage, &super::resources::usage(time, peak))
            .map(|()| Some((child, status)))
    }

    pub fn sys_pidfd_open(&self, pid: i32, flags: u32) -> Result<u64> {
        require(pid > 0, EINVAL)?;
        only(flags, O_NONBLOCK)?;
        self.open_pidfd(
            self.kernel
                .processes
                .get(pid.cast_unsigned())
                .ok_or(ESRCH)?,
            flags,
        )
    }

    pub(super) fn open_pidfd(&self, process: Rc<Process>, flags: u32) -> Result<u64> {
        self.install_object("pidfd", flags | O_CLOEXEC, Pidfd(process))
    }

    /// `fd` is a pidfd, or a directory of `/proc`.
    pub fn process_of(&self, fd: u32) -> Result<Rc<Process>> {
        let file = self.file(fd)?;
        let by_directory = || self.kernel.processes.get(file.inode.proc_id()?);
        file.object_as::<Pidfd>()
            .map(|it| it.0.clone())
            .or_else(by_directory)
            .ok_or(EBADF)
    }
}
