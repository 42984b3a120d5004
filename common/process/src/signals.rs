//! Receives this process's signals on a thread, and masks them for others.

#![expect(
    unsafe_code,
    reason = "neither nix nor rustix can name the real-time signals"
)]

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::{ptr, thread};

use nix::sys::signal::SigSet;
use nix::sys::time::TimeSpec;

/// Signals that would end or stop us before we have cleaned up, and the one about the window.
const CAUGHT: [c_int; 14] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGABRT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGTERM,
    libc::SIGTSTP,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGPWR,
    libc::SIGWINCH,
];

pub struct Caught {
    pub number: c_int,
    /// A terminal signals a whole process group, where `kill` usually means one process.
    pub from_terminal: bool,
}

/// Must precede every other thread, which inherits the mask. Ignored signals stay ignored.
pub fn catch(deliver: impl Fn(Caught) + Send + 'static) {
    let wanted = CAUGHT.into_iter();
    let wanted = wanted.chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    let wanted = set_of(wanted.filter(|&signal| !is_ignored(signal)));
    mask(libc::SIG_BLOCK, &wanted);
    // Reading ahead in the background must fail, and not stop us: the command may never read.
    block([libc::SIGTTIN]);
    thread::spawn(move || {
        loop {
            let mut info = MaybeUninit::<libc::siginfo_t>::uninit();
            // SAFETY: both pointers are valid for the call.
            let number = unsafe { libc::sigwaitinfo(&wanted, info.as_mut_ptr()) };
            if number > 0 {
                // SAFETY: the call succeeded, so it filled `info`.
                let from_terminal = unsafe { info.assume_init() }.si_code == libc::SI_KERNEL;
                deliver(Caught {
                    number,
                    from_terminal,
                });
            }
        }
    });
}

/// Lets the blocked `signal` stop or end this process. Returns once it has been continued.
pub fn suffer(signal: c_int) {
    let set = set_of([signal]);
    // SAFETY: the default action runs none of our code.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    mask(libc::SIG_UNBLOCK, &set);
    mask(libc::SIG_BLOCK, &set);
}

/// Takes the blocked `signal`, if it is pending.
pub fn take_pending(signal: c_int) -> bool {
    let now = TimeSpec::new(0, 0);
    // SAFETY: the set and the time are valid, and the information is optional.
    unsafe { libc::sigtimedwait(&set_of([signal]), ptr::null_mut(), now.as_ref()) == signal }
}

/// `target` is as for kill(2). A process that is gone needs no signal.
pub fn send(target: libc::pid_t, signal: c_int) {
    // SAFETY: kill touches no memory.
    unsafe { libc::kill(target, signal) };
}

pub fn block(signals: impl IntoIterator<Item = c_int>) {
    mask(libc::SIG_BLOCK, &set_of(signals));
}

/// Blocks these, and no others.
pub fn block_only(signals: impl IntoIterator<Item = c_int>) {
    mask(libc::SIG_SETMASK, &set_of(signals));
}

/// Safe between fork and exec.
pub fn unblock_all() {
    let _ = SigSet::empty().thread_set_mask();
}

fn mask(how: c_int, set: &libc::sigset_t) {
    // SAFETY: `set` is initialised, and the old mask is not asked for.
    unsafe { libc::pthread_sigmask(how, set, ptr::null_mut()) };
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: a set is an array of integers, and all zeros is the empty one.
    let mut set = unsafe { std::mem::zeroed() };
    for signal in signals {
        // SAFETY: `set` is initialised, and a bad number only makes the call fail.
        unsafe { libc::sigaddset(&mut set, signal) };
    }
    set
}

pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
