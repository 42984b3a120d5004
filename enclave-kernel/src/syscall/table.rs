//! Which function serves which syscall. Older calls are put in terms of their newest form.

use linux_raw_sys::general::*;
use syscalls::x86_64::Sysno;
use vmpl_outside::Durability;

use crate::prelude::*;
use crate::process::Whose::{Group, User};
use crate::time::{TICK, Timespec};

const NULL: Address = Address::NULL;
const HERE: i32 = AT_FDCWD;

/// What a register can be read as. A narrow argument ignores the upper bits, as in Linux.
trait Argument {
    fn from_register(register: u64) -> Self;
}

macro_rules! arguments {
    ($($ty:ty = $convert:expr;)*) => {
        $(impl Argument for $ty {
            fn from_register(register: u64) -> Self {
                $convert(register)
            }
        })*
    };
}

arguments! {
    u64 = core::convert::identity;
    i64 = u64::cast_signed;
    usize = |it| it as usize;
    u32 = |it| it as u32;
    i32 = |it| (it as u32).cast_signed();
    Address = Address;
}

/// What a call can return.
trait Outcome {
    fn to_register(self) -> u64;
}

impl Outcome for () {
    fn to_register(self) -> u64 {
        0
    }
}

impl Outcome for u32 {
    fn to_register(self) -> u64 {
        self.into()
    }
}

impl Outcome for u64 {
    fn to_register(self) -> u64 {
        self
    }
}

impl Outcome for usize {
    fn to_register(self) -> u64 {
        self as u64
    }
}

/// Each row names a call's arguments, whose types follow from how they are used.
macro_rules! table {
    ($call:ident, $args:ident; $($($name:ident)|+ ($($argument:ident),*) => $serve:expr,)*) => {
        match $call {
            $($(Sysno::$name)|+ => {
                let [$($argument,)* ..] = $args;
                $(let $argument = Argument::from_register($argument);)*
                let result: Result<_> = $serve;
                Some(result.map(Outcome::to_register))
            })*
            _ => None,
        }
    };
}

impl Task<'_> {
    /// `None` for a call that is not implemented.
    #[rustfmt::skip]
    pub(super) fn dispatch(&self, call: Sysno, args: [u64; 6]) -> Option<Result<u64>> {
        table! { call, args;
            // Moving bytes.
            read(a, b, c) => self.sys_read(a, b, c),
            write(a, b, c) => self.sys_write(a, b, c),
            pread64(a, b, c, d) => self.sys_pread64(a, b, c, d),
            pwrite64(a, b, c, d) => self.sys_pwrite64(a, b, c, d),
            readv(a, b, c) => self.sys_preadv2(a, b, c, -1, 0),
            writev(a, b, c) => self.sys_pwritev2(a, b, c, -1, 0),
            preadv(a, b, c, d) => self.sys_preadv2(a, b, c, if d == -1 { -2 } else { d }, 0),
            pwritev(a, b, c, d) => self.sys_pwritev2(a, b, c, if d == -1 { -2 } else { d }, 0),
            preadv2(a, b, c, d) => self.sys_preadv2(a, b, c, d, args[5] as u32),
            pwritev2(a, b, c, d) => self.sys_pwritev2(a, b, c, d, args[5] as u32),
            lseek(a, b, c) => self.sys_lseek(a, b, c),
            sendfile(a, b, c, d) => self.sys_sendfile(a, b, c, d),
            copy_file_range(a, b, c, d, e, f) => self.sys_copy_file_range(a, b, c, d, e, f),
            fsync | syncfs(a) => self.sys_fsync(a, Durability::All),
            sync() => self.kernel.commit_all(),
            fdatasync | sync_file_range(a) => self.sys_fsync(a, Durability::Data),
            fadvise64(a, b, c, d) => self.sys_fadvise64(a, b, c, d),
            getrandom(a, b, c) => self.sys_getrandom(a, b, c),

            // Descriptors.
            open(a, b, c) => self.sys_openat(HERE, a, b, c),
            openat(a, b, c, d) => self.sys_openat(a, b, c, d),
            creat(a, b) => self.sys_openat(HERE, a, O_CREAT | O_WRONLY | O_TRUNC, b),
            close(a) => self.sys_close(a),
            close_range(a, b, c) => self.sys_close_range(a, b, c),
            dup(a) => self.sys_dup(a),
            dup2(a, b) => self.sys_dup2(a, b),
            dup3(a, b, c) => self.sys_dup3(a, b, c),
            fcntl(a, b, c) => self.sys_fcntl(a, b, c),
            ioctl(a, b, c) => self.sys_ioctl(a, b, c),
            flock(a, b) => self.sys_flock(a, b),
            pipe(a) => self.sys_pipe2(a, 0),
            pipe2(a, b) => self.sys_pipe2(a, b),
            eventfd(a) => self.sys_eventfd2(a, 0),
            eventfd2(a, b) => self.sys_eventfd2(a, b),
            memfd_create(a, b) => self.sys_memfd_create(a, b),

            // Waiting for them.
            poll(a, b, c) => self.sys_poll(a, b, c),
            ppoll(a, b, c, d, e) => self.sys_ppoll(a, b, c, d, e),
            select(a, b, c, d, e) => self.sys_select(a, b, c, d, e),
            pselect6(a, b, c, d, e, f) => self.sys_pselect6(a, b, c, d, e, f),
            epoll_create() => require((args[0] as u32).cast_signed() > 0, EINVAL).and_then(|()| self.sys_epoll_create1(0)),
            epoll_create1(a) => self.sys_epoll_create1(a),
            epoll_ctl(a, b, c, d) => self.sys_epoll_ctl(a, b, c, d),
            epoll_wait(a, b, c, d) => self.sys_epoll_pwait(a, b, c, d, NULL, 0),
            epoll_pwait(a, b, c, d, e, f) => self.sys_epoll_pwait(a, b, c, d, e, f),
            epoll_pwait2(a, b, c, d, e, f) => self.sys_epoll_pwait2(a, b, c, d, e, f),

            // Names.
            mkdir(a, b) => self.sys_mkdirat(HERE, a, b),
            mkdirat(a, b, c) => self.sys_mkdirat(a, b, c),
            mknod(a, b) => self.sys_mknodat(HERE, a, b),
            mknodat(a, b, c) => self.sys_mknodat(a, b, c),
            symlink(a, b) => self.sys_symlinkat(a, HERE, b),
            symlinkat(a, b, c) => self.sys_symlinkat(a, b, c),
            link(a, b) => self.sys_linkat(HERE, a, HERE, b, 0),
            linkat(a, b, c, d, e) => self.sys_linkat(a, b, c, d, e),
            unlink(a) => self.sys_unlinkat(HERE, a, 0),
            rmdir(a) => self.sys_unlinkat(HERE, a, AT_REMOVEDIR),
            unlinkat(a, b, c) => self.sys_unlinkat(a, b, c),
            rename(a, b) => self.sys_renameat2(HERE, a, HERE, b, 0),
            renameat(a, b, c, d) => self.sys_renameat2(a, b, c, d, 0),
            renameat2(a, b, c, d, e) => self.sys_renameat2(a, b, c, d, e),
            readlink(a, b, c) => self.sys_readlinkat(HERE, a, b, c),
            readlinkat(a, b, c, d) => self.sys_readlinkat(a, b, c, d),
            getdents64(a, b, c) => self.sys_getdents64(a, b, c),
            getcwd(a, b) => self.sys_getcwd(a, b),
            chdir(a) => self.sys_chdir(a),
            fchdir(a) => self.sys_fchdir(a),
            umask(a) => self.sys_umask(a),

            // Attributes.
            stat(a, b) => self.sys_newfstatat(HERE, a, b, 0),
            lstat(a, b) => self.sys_newfstatat(HERE, a, b, AT_SYMLINK_NOFOLLOW),
            fstat(a, b) => self.sys_fstat(a, b),
            newfstatat(a, b, c, d) => self.sys_newfstatat(a, b, c, d),
            statx(a, b, c, d, e) => self.sys_statx(a, b, c, d, e),
            statfs(a, b) => self.sys_statfs(a, b),
            fstatfs(a, b) => self.sys_fstatfs(a, b),
            access(a, b) => self.sys_faccessat2(HERE, a, b, 0),
            faccessat(a, b, c) => self.sys_faccessat2(a, b, c, 0),
            faccessat2(a, b, c, d) => self.sys_faccessat2(a, b, c, d),
            chmod(a, b) => self.sys_fchmodat2(HERE, a, b, 0),
            fchmod(a, b) => self.sys_fchmod(a, b),
            fchmodat(a, b, c) => self.sys_fchmodat2(a, b, c, 0),
            fchmodat2(a, b, c, d) => self.sys_fchmodat2(a, b, c, d),
            chown(a, b, c) => self.sys_fchownat(HERE, a, b, c, 0),
            lchown(a, b, c) => self.sys_fchownat(HERE, a, b, c, AT_SYMLINK_NOFOLLOW),
            fchown(a, b, c) => self.sys_fchown(a, b, c),
            fchownat(a, b, c, d, e) => self.sys_fchownat(a, b, c, d, e),
            utimensat(a, b, c, d) => self.sys_utimensat(a, b, c, d),
            truncate(a, b) => self.sys_truncate(a, b),
            ftruncate(a, b) => self.sys_ftruncate(a, b),
            fallocate(a, b, c, d) => self.sys_fallocate(a, b, c, d),
            getxattr | setxattr | listxattr | removexattr(a) => self.sys_xattr(a, 0),
            lgetxattr | lsetxattr | llistxattr | lremovexattr(a) => self.sys_xattr(a, AT_SYMLINK_NOFOLLOW),
            fgetxattr | fsetxattr | flistxattr | fremovexattr(a) => self.file(a).and(Err::<(), _>(EOPNOTSUPP)),

            // Sockets.
            socket(a, b, c) => self.sys_socket(a, b, c),
            socketpair(a, b, c, d) => self.sys_socketpair(a, b, c, d),
            bind(a, b, c) => self.sys_bind(a, b, c),
            listen(a, b) => self.sys_listen(a, b),
            connect(a, b, c) => self.sys_connect(a, b, c),
            accept(a, b, c) => self.sys_accept4(a, b, c, 0),
            accept4(a, b, c, d) => self.sys_accept4(a, b, c, d),
            shutdown(a, b) => self.sys_shutdown(a, b),
            getsockname(a, b, c) => self.sys_getsockname(a, b, c),
            getpeername(a, b, c) => self.sys_getpeername(a, b, c),
            getsockopt(a, b, c, d, e) => self.sys_getsockopt(a, b, c, d, e),
            setsockopt(a, b, c, d, e) => self.sys_setsockopt(a, b, c, d, e),
            sendto(a, b, c, d, e, f) => self.sys_sendto(a, b, c, d, e, f),
            recvfrom(a, b, c, d, e, f) => self.sys_recvfrom(a, b, c, d, e, f),
            sendmsg(a, b, c) => self.sys_sendmsg(a, b, c),
            recvmsg(a, b, c) => self.sys_recvmsg(a, b, c),
            sendmmsg(a, b, c, d) => self.sys_sendmmsg(a, b, c, d),
            recvmmsg(a, b, c, d) => self.sys_recvmmsg(a, b, c, d),

            // Memory.
            brk(a) => self.sys_brk(a),
            mmap(a, b, c, d, e, f) => self.sys_mmap(a, b, c, d, e, f),
            munmap(a, b) => self.sys_munmap(a, b),
            mprotect(a, b, c) => self.sys_mprotect(a, b, c),
            mremap(a, b, c, d, e) => self.sys_mremap(a, b, c, d, e),
            madvise(a, b, c) => self.sys_madvise(a, b, c),
            msync(a, b, c) => self.sys_msync(a, b, c),
            mincore(a, b, c) => self.sys_mincore(a, b, c),
            mlock | mlock2 | munlock(a, b) => self.sys_mlock(a, b),
            mlockall(a) => only(a, 7),
            munlockall() => Ok(()),
            // As Linux answers where the processor has no keys, or it offers no barrier.
            pkey_alloc() => Err::<(), _>(ENOSPC),
            membarrier(a) => only(a, 0),

            // Processes and threads.
            fork() => self.sys_clone(SIGCHLD, 0, NULL, NULL, 0),
            vfork() => self.sys_clone(CLONE_VM | CLONE_VFORK | SIGCHLD, 0, NULL, NULL, 0),
            clone(a, b, c, d, e) => self.sys_clone(a, b, c, d, e),
            clone3(a, b) => self.sys_clone3(a, b),
            execve(a, b, c) => self.sys_execveat(HERE, a, b, c, 0),
            execveat(a, b, c, d, e) => self.sys_execveat(a, b, c, d, e),
            exit(a) => self.sys_exit(a),
            exit_group(a) => self.sys_exit_group(a),
            wait4(a, b, c, d) => self.sys_wait4(a, b, c, d),
            waitid(a, b, c, d, e) => self.sys_waitid(a, b, c, d, e),
            pidfd_open(a, b) => self.sys_pidfd_open(a, b),
            futex(a, b, c, d, e, f) => self.sys_futex(a, b, c, d, e, f),
            set_robust_list(a, b) => self.sys_set_robust_list(a, b),
            set_tid_address(a) => self.sys_set_tid_address(a),
            rseq(a, b, c, d) => self.sys_rseq(a, b, c, d),
            prctl(a, b) => self.sys_prctl(a, b),
            arch_prctl(a, b) => self.sys_arch_prctl(a, b),

            // Ids.
            getpid() => Ok(self.process.pid),
            gettid() => Ok(self.thread.tid.get()),
            getppid() => Ok(self.process.parent_pid()),
            getpgrp() => self.sys_getpgid(0),
            getpgid(a) => self.sys_getpgid(a),
            setpgid(a, b) => self.sys_setpgid(a, b),
            getsid(a) => self.sys_getsid(a),
            setsid() => self.sys_setsid(),
            getuid() => Ok(self.ids(User).real),
            geteuid() => Ok(self.ids(User).effective),
            getgid() => Ok(self.ids(Group).real),
            getegid() => Ok(self.ids(Group).effective),
            getresuid(a, b, c) => self.sys_getresid(User, [a, b, c]),
            getresgid(a, b, c) => self.sys_getresid(Group, [a, b, c]),
            setuid(a) => self.sys_setid(User, a),
            setgid(a) => self.sys_setid(Group, a),
            setreuid(a, b) => self.sys_setreid(User, a, b),
            setregid(a, b) => self.sys_setreid(Group, a, b),
            setresuid(a, b, c) => self.sys_setresid(User, [a, b, c]),
            setresgid(a, b, c) => self.sys_setresid(Group, [a, b, c]),
            getgroups(a, b) => self.sys_getgroups(a, b),
            setgroups(a, b) => self.sys_setgroups(a, b),
            capget(a, b) => self.sys_capget(a, b),

            // Resources and scheduling.
            getrlimit(a, b) => self.sys_prlimit64(0, a, NULL, b),
            setrlimit(a, b) => self.sys_prlimit64(0, a, b, NULL),
            prlimit64(a, b, c, d) => self.sys_prlimit64(a, b, c, d),
            getrusage(a, b) => self.sys_getrusage(a, b),
            times(a) => self.sys_times(a),
            sysinfo(a) => self.sys_sysinfo(a),
            uname(a) => self.sys_uname(a),
            getcpu(a, b) => self.sys_getcpu(a, b),
            sched_yield() => self.sys_sched_yield(),
            sched_getaffinity(a, b, c) => self.sys_sched_getaffinity(a, b, c),
            sched_setaffinity(a, b, c) => self.sys_sched_setaffinity(a, b, c),
            sched_getscheduler(a) => self.sys_sched_getscheduler(a),
            sched_setscheduler(a, b, c) => self.sys_sched_setscheduler(a, b, c),
            sched_getparam(a, b) => self.sys_sched_getparam(a, b),
            sched_setparam(a, b) => self.sys_sched_setparam(a, b),
            sched_get_priority_min(a) => self.priority_bound(a, 1),
            sched_get_priority_max(a) => self.priority_bound(a, 99),
            sched_rr_get_interval(a, b) => self.process_or_own(a).and_then(|_| self.put(b, &Timespec::from(TICK / 8))),
            getpriority(a, b) => self.sys_getpriority(a, b),
            setpriority(a, b, c) => self.sys_setpriority(a, b, c),

            // Signals.
            rt_sigaction(a, b, c, d) => self.sys_rt_sigaction(a, b, c, d),
            rt_sigprocmask(a, b, c, d) => self.sys_rt_sigprocmask(a, b, c, d),
            rt_sigpending(a) => self.sys_rt_sigpending(a),
            rt_sigsuspend(a, b) => self.sys_rt_sigsuspend(a, b),
            rt_sigtimedwait(a, b, c, d) => self.sys_rt_sigtimedwait(a, b, c, d),
            rt_sigreturn() => self.sys_rt_sigreturn(),
            sigaltstack(a, b) => self.sys_sigaltstack(a, b),
            pause() => Err::<(), _>(WAIT_ONCE),
            kill(a, b) => self.sys_kill(a, b),
            tkill(a, b) => self.signal_one_thread(None, a, b, NULL),
            tgkill(a, b, c) => self.signal_one_thread(Some(a), b, c, NULL),
            rt_tgsigqueueinfo(a, b, c, d) => self.signal_one_thread(Some(a), b, c, d),
            rt_sigqueueinfo(a, b, c) => self.sys_rt_sigqueueinfo(a, b, c),
            pidfd_send_signal(a, b, c, d) => self.sys_pidfd_send_signal(a, b, c, d),
            signalfd(a, b, c) => self.sys_signalfd4(a, b, c, 0),
            signalfd4(a, b, c, d) => self.sys_signalfd4(a, b, c, d),

            // Time.
            clock_gettime(a, b) => self.sys_clock_gettime(a, b),
            clock_getres(a, b) => self.sys_clock_getres(a, b),
            gettimeofday(a, b) => self.sys_gettimeofday(a, b),
            time(a) => self.sys_time(a),
            nanosleep(a, b) => self.sys_clock_nanosleep(CLOCK_MONOTONIC, 0, a, b),
            clock_nanosleep(a, b, c, d) => self.sys_clock_nanosleep(a, b, c, d),
            alarm(a) => self.sys_alarm(a),
            getitimer(a, b) => self.sys_setitimer(a, NULL, b),
            setitimer(a, b, c) => self.sys_setitimer(a, b, c),
            timer_create(a, b, c) => self.sys_timer_create(a, b, c),
            timer_gettime(a, b) => self.sys_timer_settime(a, 0, NULL, b),
            timer_settime(a, b, c, d) => self.sys_timer_settime(a, b, c, d),
            timer_getoverrun(a) => self.sys_timer_getoverrun(a),
            timer_delete(a) => self.sys_timer_delete(a),
            timerfd_create(a, b) => self.sys_timerfd_create(a, b),
            timerfd_gettime(a, b) => self.sys_timerfd_settime(a, 0, NULL, b),
            timerfd_settime(a, b, c, d) => self.sys_timerfd_settime(a, b, c, d),
        }
    }

    fn sys_sched_yield(&self) -> Result {
        self.give_way();
        Ok(())
    }
}
