//! The process and signal calls that neither std nor rustix offers.

#![expect(unsafe_code, reason = "wraps libc")]

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;
use std::{mem, ptr};

use libc::{c_int, sigset_t};
use rustix::process::Pid;

pub use crate::boot::signals::suffer;

fn check(result: c_int) -> io::Result<c_int> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// What our caller set up for the program, and Rust's runtime or the supervisor then changes.
struct Inheritance {
    mask: sigset_t,
    actions: [(c_int, libc::sigaction); 2],
    /// The runtime opens /dev/null on a standard descriptor that is closed.
    closed: [bool; 3],
}

static INHERITANCE: OnceLock<Inheritance> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_THE_RUNTIME: extern "C" fn() = record_inheritance;

extern "C" fn record_inheritance() {
    // SAFETY: these calls only read the process's state, into structures for which zero is valid.
    INHERITANCE.get_or_init(|| unsafe {
        let mut mask = mem::zeroed();
        libc::sigprocmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
        let actions = [libc::SIGPIPE, libc::SIGCHLD].map(|signal| {
            let mut action = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            (signal, action)
        });
        let closed = [0, 1, 2].map(|fd| !is_open(fd));
        Inheritance {
            mask,
            actions,
            closed,
        }
    });
}

/// Executes `command` with the signal state that this process began with, and with only the
/// standard descriptors and those in `keep`.
pub fn exec(
    command: &mut Command,
    environment: Vec<(OsString, OsString)>,
    keep: &[RawFd],
) -> io::Error {
    let inherited = INHERITANCE.get().expect("constructors run before main");
    let keep = keep.to_vec();
    let prepare = move || {
        // SAFETY: descriptors are only marked, not closed. The actions are SIG_DFL or SIG_IGN, as
        // exec left them.
        unsafe {
            for &fd in &keep {
                check(libc::fcntl(fd, libc::F_SETFD, 0))?;
            }
            for (fd, _) in (0..).zip(inherited.closed).filter(|&(_, closed)| closed) {
                check(libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC))?;
            }
            for (signal, action) in &inherited.actions {
                check(libc::sigaction(*signal, action, ptr::null_mut()))?;
            }
            check(libc::sigprocmask(
                libc::SIG_SETMASK,
                &inherited.mask,
                ptr::null_mut(),
            ))
            .map(drop)
        }
    };
    // SAFETY: `exec` does not fork, so the closures run in an ordinary process with one thread.
    unsafe { crate::exec::as_a_shell_does(command.pre_exec(prepare), environment) };
    command.exec()
}

/// Whether our caller gave us no stdin at all.
pub fn stdin_was_closed() -> bool {
    INHERITANCE.get().is_some_and(|it| it.closed[0])
}

pub fn is_open(fd: RawFd) -> bool {
    // SAFETY: this only asks.
    unsafe { libc::fcntl(fd, libc::F_GETFD) != -1 }
}

/// Marks every descriptor from 3 up to be closed on exec.
pub fn close_others_on_exec() -> io::Result<()> {
    let flags = libc::CLOSE_RANGE_CLOEXEC.cast_signed();
    // SAFETY: nothing is closed yet.
    check(unsafe { libc::close_range(3, u32::MAX, flags) }).map(drop)
}

/// Closes every descriptor from 3 up, except those in `keep`.
///
/// # Safety
///
/// No owner of one may use or drop it afterwards.
pub unsafe fn close_others(mut keep: Vec<RawFd>) -> io::Result<()> {
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().map(RawFd::cast_unsigned).chain([u32::MAX]) {
        if first < kept {
            // SAFETY: the caller's promise.
            check(unsafe { libc::close_range(first, kept - 1, 0) })?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}

/// Returns the child's id, and `None` in the child. The supervisor has one thread, so the child
/// may do anything.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: no other thread can hold a lock at this moment.
    check(unsafe { libc::fork() }).map(Pid::from_raw)
}

/// Ends a forked child without running its parent's exit handlers.
pub fn exit_child(status: u8) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Sends any signal, the real-time ones too. A process that is gone needs none.
pub fn kill(pid: Pid, signal: c_int) {
    // SAFETY: kill touches no memory.
    unsafe { libc::kill(pid.as_raw_pid(), signal) };
}

fn only(signal: c_int) -> sigset_t {
    // SAFETY: zero is the empty set, and sigaddset checks the number.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigaddset(&mut set, signal);
        set
    }
}

/// Has Linux continue this process after `delay`, and every second from then on.
pub fn continue_after(delay: Duration) -> io::Result<()> {
    let time = |span: Duration| libc::timespec {
        tv_sec: span.as_secs().try_into().unwrap_or(i64::MAX),
        tv_nsec: span.subsec_nanos().into(),
    };
    let times = libc::itimerspec {
        // Zero would disarm it.
        it_value: time(delay.max(Duration::from_nanos(1))),
        it_interval: time(Duration::from_secs(1)),
    };
    // SAFETY: zero is valid for both structures, and the timer is made before it is set.
    unsafe {
        let (mut event, mut timer): (libc::sigevent, libc::timer_t) = mem::zeroed();
        event.sigev_notify = libc::SIGEV_SIGNAL;
        event.sigev_signo = libc::SIGCONT;
        check(libc::timer_create(
            libc::CLOCK_MONOTONIC,
            &mut event,
            &mut timer,
        ))?;
        check(libc::timer_settime(timer, 0, &times, ptr::null_mut())).map(drop)
    }
}

/// Takes the blocked `signal`, if it is pending.
pub fn take_pending(signal: c_int) -> bool {
    let now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the set and the time are valid, and the information is optional.
    unsafe { libc::sigtimedwait(&only(signal), ptr::null_mut(), &now) == signal }
}

pub struct Received {
    pub signal: c_int,
    /// `None` for the kernel, and so for the terminal.
    pub sender: Option<Pid>,
}

/// Every signal that can be blocked, as a descriptor.
pub struct Signals(File);

impl Signals {
    pub fn block_all() -> io::Result<Self> {
        // SAFETY: the set is filled before use, and the new descriptor has no other owner.
        unsafe {
            let mut all = mem::zeroed();
            libc::sigfillset(&mut all);
            check(libc::sigprocmask(libc::SIG_BLOCK, &all, ptr::null_mut()))?;
            // If it were ignored, Linux would throw the program's exit status away.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            let fd = check(libc::signalfd(
                -1,
                &all,
                libc::SFD_CLOEXEC | libc::SFD_NONBLOCK,
            ))?;
            Ok(Self(File::from_raw_fd(fd)))
        }
    }

    pub fn take(&self) -> io::Result<Option<Received>> {
        let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
        match (&self.0).read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        }
        // SAFETY: the structure is all integers.
        let info: libc::signalfd_siginfo = unsafe { mem::transmute(bytes) };
        Ok(Some(Received {
            signal: info.ssi_signo.cast_signed(),
            sender: Pid::from_raw(info.ssi_pid.cast_signed().max(0)),
        }))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
