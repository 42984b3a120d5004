//! Process groups and sessions.

use crate::prelude::*;

impl Task<'_> {
    /// Zero stands for the caller's own.
    pub fn process_or_own(&self, id: u32) -> Result<Rc<Process>> {
        if id == 0 {
            Ok(self.process.clone())
        } else {
            self.kernel.processes.owner_of(id).ok_or(ESRCH)
        }
    }

    pub fn sys_getpgid(&self, pid: u32) -> Result<u64> {
        Ok(self.process_or_own(pid)?.group.get().into())
    }

    pub fn sys_getsid(&self, pid: u32) -> Result<u64> {
        Ok(self.process_or_own(pid)?.session.get().into())
    }

    pub fn sys_setpgid(&self, pid: u32, group: i32) -> Result {
        let group = u32::try_from(group).map_err(|_| EINVAL)?;
        let (process, session) = (self.process_or_own(pid)?, self.process.session.get());
        if !Rc::ptr_eq(&process, self.process) {
            require(process.parent_pid() == self.process.pid, ESRCH)?;
            require(!process.has_executed.get(), EACCES)?;
        }
        let group = if group == 0 { process.pid } else { group };
        let exists = || {
            self.kernel
                .processes
                .in_group(group)
                .iter()
                .any(|it| it.session.get() == session)
        };
        require(
            process.session.get() == session
                && process.pid != session
                && (group == process.pid || exists()),
            EPERM,
        )?;
        process.group.set(group);
        Ok(())
    }

    pub fn sys_setsid(&self) -> Result<u64> {
        let process = self.process;
        require(
            self.kernel.processes.in_group(process.pid).is_empty(),
            EPERM,
        )?;
        process.group.set(process.pid);
        process.session.set(process.pid);
        Ok(process.pid.into())
    }
}
