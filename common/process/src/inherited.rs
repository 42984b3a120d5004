//! What our caller set up for the program, and Rust's runtime or we ourselves then change.

#![expect(
    unsafe_code,
    reason = "runs before main, and handles descriptors by number"
)]

use std::os::fd::RawFd;
use std::sync::OnceLock;

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};

use crate::signals::is_ignored;

struct Inherited {
    mask: SigSet,
    /// Whether each is ignored. After exec, no signal has a handler.
    ignored: [(Signal, bool); 2],
    /// The runtime opens /dev/null on a standard descriptor that is closed.
    closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_THE_RUNTIME: extern "C" fn() = record;

extern "C" fn record() {
    INHERITED.get_or_init(|| Inherited {
        mask: SigSet::thread_get_mask().unwrap_or(SigSet::empty()),
        ignored: [Signal::SIGPIPE, Signal::SIGCHLD].map(|it| (it, is_ignored(it as i32))),
        closed: [0, 1, 2].map(|fd| !is_open(fd)),
    });
}

fn inherited() -> &'static Inherited {
    INHERITED.get().expect("constructors run before main")
}

/// Has the next exec pass on the signal state and the standard descriptors that this process began
/// with, and the descriptors in `keep`.
pub fn restore(keep: &[RawFd]) -> nix::Result<()> {
    let inherited = inherited();
    let closed = (0..).zip(inherited.closed).filter(|&(_, closed)| closed);
    let closed = closed.map(|(fd, _)| (fd, libc::FD_CLOEXEC));
    for (fd, flags) in keep.iter().map(|&fd| (fd, 0)).chain(closed) {
        // SAFETY: the descriptor is only marked, not closed.
        Errno::result(unsafe { libc::fcntl(fd, libc::F_SETFD, flags) })?;
    }
    for (number, is_ignored) in inherited.ignored {
        let action = match is_ignored {
            true => SigHandler::SigIgn,
            false => SigHandler::SigDfl,
        };
        // SAFETY: neither action runs any of our code.
        unsafe { signal(number, action) }?;
    }
    inherited.mask.thread_set_mask()
}

/// Whether our caller gave us no stdin at all.
pub fn stdin_was_closed() -> bool {
    inherited().closed[0]
}

pub fn is_open(fd: RawFd) -> bool {
    // SAFETY: this only asks.
    unsafe { libc::fcntl(fd, libc::F_GETFD) != -1 }
}
