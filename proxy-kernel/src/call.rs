//! A syscall, and those that the proxy can answer from what the module has told it.

use syscalls::x86_64::Sysno;
use vmpl_abi::run::{Gprs, MODE_ANSWER, Setting};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub number: u32,
    pub args: [u64; 6],
}

impl Call {
    /// Like Linux, it ignores the upper half of RAX.
    pub fn of(gprs: &Gprs) -> Self {
        Self {
            number: gprs.rax as u32,
            args: [gprs.rdi, gprs.rsi, gprs.rdx, gprs.r10, gprs.r8, gprs.r9],
        }
    }

    /// Only ids that no other task can change. The parent's is not one of them.
    pub fn answer(&self, setting: &Setting) -> Option<u64> {
        let ids = &setting.ids;
        let id = match Sysno::new(self.number as usize)? {
            Sysno::getpid => ids.pid,
            Sysno::gettid => ids.tid,
            Sysno::getuid => ids.uid,
            Sysno::geteuid => ids.euid,
            Sysno::getgid => ids.gid,
            Sysno::getegid => ids.egid,
            _ => return None,
        };
        (setting.mode & MODE_ANSWER != 0).then_some(id.into())
    }
}
