//! The syscalls that the server needs. Any other gets EPERM.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

#[rustfmt::skip]
const FREE: &[c_long] = &[
    // The process itself.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_futex, SYS_getrandom, SYS_exit, SYS_exit_group,
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getgroups,
    SYS_getcwd,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    SYS_clock_gettime, SYS_clock_nanosleep, SYS_sched_yield,
    // Waiting.
    SYS_poll, SYS_ppoll, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2,
    SYS_inotify_add_watch, SYS_inotify_rm_watch,
    // What is open.
    SYS_read, SYS_pread64, SYS_preadv2, SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev2, SYS_lseek, SYS_close,
    SYS_fstat, SYS_fstatfs, SYS_getdents64, SYS_ftruncate, SYS_fallocate, SYS_fsync, SYS_fdatasync, SYS_flock,
    SYS_fchmod, SYS_pipe2, SYS_tee,
    // Names.
    SYS_open, SYS_openat, SYS_openat2, SYS_statx, SYS_newfstatat, SYS_statfs, SYS_readlink, SYS_readlinkat,
    SYS_access, SYS_faccessat, SYS_faccessat2, SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat,
    SYS_renameat, SYS_renameat2, SYS_chmod, SYS_fchmodat, SYS_fchownat, SYS_utimensat,
    // Sockets that it has.
    SYS_bind, SYS_listen, SYS_accept4, SYS_connect, SYS_shutdown, SYS_getsockname, SYS_getpeername,
    SYS_getsockopt, SYS_setsockopt, SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg,
];
/// None types into a terminal, or takes it over.
#[rustfmt::skip]
const IOCTLS: [Ioctl; 15] = [
    FIONBIO, FIONREAD, TCGETS, TCGETS2, TCSETS, TCSETSW, TCSETSF, TCSETS2, TCSETSW2, TCSETSF2, TCSBRK, TCFLSH,
    TIOCGWINSZ, TIOCSWINSZ, TIOCGPGRP,
];
/// None has Linux send a signal.
#[rustfmt::skip]
const FCNTLS: [c_int; 7] = [
    F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_OFD_GETLK, F_OFD_SETLK,
];

pub fn restrict() -> Result<(), seccompiler::Error> {
    let rule = |at, test, value| {
        SeccompRule::new(vec![SeccompCondition::new(
            at,
            SeccompCmpArgLen::Dword,
            test,
            value,
        )?])
    };
    let one_of = |at, values: &[u64]| {
        Result::from_iter(values.iter().map(|&it| rule(at, SeccompCmpOp::Eq, it)))
    };
    let word = |value: c_int| u64::from(value.cast_unsigned());
    let no_code = || rule(2, SeccompCmpOp::MaskedEq(word(PROT_EXEC)), 0);
    let mut rules = BTreeMap::from([
        (SYS_ioctl, one_of(1, &IOCTLS)?),
        (SYS_fcntl, one_of(1, &FCNTLS.map(word))?),
        (SYS_socket, one_of(0, &[AF_INET, AF_INET6].map(word))?),
        // It stops and dies as the program does.
        (SYS_tgkill, one_of(0, &[std::process::id().into()])?),
        (SYS_mmap, vec![no_code()?]),
        (SYS_mprotect, vec![no_code()?]),
    ]);
    rules.extend(FREE.iter().map(|&it| (it, Vec::new())));
    let refusal = SeccompAction::Errno(EPERM.cast_unsigned());
    let filter = SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
