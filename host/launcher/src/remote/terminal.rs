//! The terminals among the program's streams. It uses them directly, as an enclave in a guest does.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{self, Mode, OFlags};
use rustix::termios::{self, OptionalActions, Termios};
use vmpl_server::{Access, Root};

use crate::terminal::in_background;

const CONTROLLING: &str = "/dev/tty";

/// Each with the modes that it had at the start.
pub struct Terminals(Vec<(File, Termios)>);

impl Terminals {
    /// Each of `streams` is open.
    #[expect(unsafe_code, reason = "borrows descriptors by number")]
    pub fn among(streams: impl Iterator<Item = RawFd>) -> Self {
        let examine = |number| {
            // SAFETY: it is our caller's, which nothing in this process closes.
            let fd = unsafe { BorrowedFd::borrow_raw(number) };
            let modes = termios::tcgetattr(fd).ok().filter(|_| !is_master(fd))?;
            Some((fd.try_clone_to_owned().ok()?.into(), modes))
        };
        Self(streams.filter_map(examine).collect())
    }

    /// Their names, and no other terminal's.
    pub fn roots(&self) -> Vec<Root> {
        let mut paths = Vec::new();
        for (device, _) in &self.0 {
            let name = termios::ttyname(device, Vec::new()).ok();
            let name = name.map(|it| PathBuf::from(std::ffi::OsString::from_vec(it.into_bytes())));
            paths.extend(name.filter(|it| it.starts_with("/dev/pts")));
            paths.extend(is_controlling(device.as_fd()).then(|| CONTROLLING.into()));
        }
        let root = |path: PathBuf| Root {
            source: path.clone(),
            path,
            access: Access::ReadWrite,
        };
        paths.into_iter().map(root).collect()
    }

    pub fn restore(&self) {
        for (device, modes) in self.0.iter().filter(|it| !in_background(&it.0)) {
            // This fails only when the terminal has hung up.
            let _ = termios::tcsetattr(device, OptionalActions::Now, modes);
        }
    }
}

/// To open it again would make a new terminal.
fn is_master(fd: BorrowedFd) -> bool {
    rustix::pty::ptsname(fd, Vec::new()).is_ok()
}

fn is_controlling(fd: BorrowedFd) -> bool {
    termios::tcgetpgrp(fd).is_ok()
}

/// For a terminal, a description of our own that never blocks, so that Ctrl-S holds up no other request.
/// The flags of `stream` are shared with the caller's shell.
pub fn unblock(stream: OwnedFd) -> OwnedFd {
    let fd = stream.as_fd();
    let reopen = || {
        (termios::isatty(fd) && !is_master(fd)).then_some(())?;
        let access = fs::fcntl_getfl(fd).ok()? & OFlags::RWMODE;
        let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open = |path: &str| fs::open(path, flags, Mode::empty()).ok();
        // After `su`, the device is still the first user's.
        open(&format!("/proc/self/fd/{}", fd.as_raw_fd()))
            .or_else(|| is_controlling(fd).then(|| open(CONTROLLING))?)
    };
    reopen().unwrap_or(stream)
}
