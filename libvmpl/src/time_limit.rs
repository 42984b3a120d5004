//! Gives the process that entered the exit status 124 when `wall_time` runs out.
//!
//! This is a courtesy, and the limit does not rest on it: the supervisor kills whatever is left.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, Ordering};
use std::{mem, ptr};

use vmpl_handoff::library::TIME_IS_UP;

const TIMED_OUT: c_int = 124;
const NOBODY: libc::pid_t = -1;

static SUPERVISOR: AtomicI32 = AtomicI32::new(NOBODY);

/// Leaves the signal alone if the program has a use for it.
pub fn obey(supervisor: libc::pid_t) {
    SUPERVISOR.store(supervisor, Ordering::Relaxed);
    // SAFETY: zero is a valid action, and the handler is async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(TIME_IS_UP, ptr::null(), &mut action);
        if action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = on_signal as *const () as libc::sighandler_t;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
            libc::sigaction(TIME_IS_UP, &action, ptr::null_mut());
        }
    }
}

/// For a process that did not enter after all.
pub fn ignore() {
    SUPERVISOR.store(NOBODY, Ordering::Relaxed);
}

extern "C" fn on_signal(_: c_int, info: &libc::siginfo_t, _: *mut c_void) {
    // SAFETY: a signal with this code has a sender. _exit is async-signal-safe.
    unsafe {
        if info.si_code == libc::SI_USER && info.si_pid() == SUPERVISOR.load(Ordering::Relaxed) {
            libc::_exit(TIMED_OUT);
        }
    }
}
