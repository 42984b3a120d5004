//! Passes this process's signals on to the program.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{Pid, getpid, getppid};
use vmpl_outside::Recipient;
use vmpl_process::signals::{block_only, suffer};

pub fn forwarded() -> impl Iterator<Item = i32> {
    (1..=libc::SIGRTMAX()).filter(|it| ![libc::SIGTTIN, libc::SIGTTOU].contains(it))
}

/// Stops this process as the program has stopped, until it is continued.
pub fn suspend(signal: u8) {
    suffer(match signal.into() {
        signal @ (libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU) => signal,
        _ => libc::SIGSTOP,
    });
    block_only(forwarded());
}

/// Those that are blocked when it is opened.
pub struct Signals(SignalFd);

impl Signals {
    pub fn open() -> nix::Result<Self> {
        SignalFd::with_flags(
            &SigSet::thread_get_mask()?,
            SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
        )
        .map(Self)
    }

    pub fn pending(&self) -> impl Iterator<Item = (u8, Recipient)> {
        std::iter::from_fn(|| self.0.read_signal().ok()?).filter_map(|info| {
            let is_from_terminal = [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGWINCH]
                .contains(&info.ssi_signo.cast_signed());
            let to = match Pid::from_raw(info.ssi_pid.cast_signed().max(0)) {
                // Our own writes cause SIGPIPE and SIGXFSZ.
                Some(sender) if sender == getpid() => return None,
                None if is_from_terminal => Recipient::Foreground,
                // The supervisor forwards only what has not come to the whole group.
                sender if sender == getppid() => Recipient::FirstProcess,
                _ => Recipient::Group,
            };
            Some((info.ssi_signo as u8, to))
        })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
