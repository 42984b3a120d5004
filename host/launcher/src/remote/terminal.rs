//! The terminals among the program's streams. It uses them directly, as an enclave in a guest does.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{self, Mode, OFlags};
use rustix::termios::{self, OptionalActions, Termios};
use vmpl_server::{Access, Keyboard, Root};
use vmpl_wire::plan::Node;

use super::system::PID;
use crate::terminal::in_background;

const CONTROLLING: &str = "/dev/tty";

pub struct Terminals(Vec<Terminal>);

struct Terminal {
    /// The program's descriptor.
    number: RawFd,
    device: File,
    /// In `/dev/pts`.
    name: Option<PathBuf>,
    /// As they were at the start.
    modes: Termios,
}

impl Terminals {
    /// Each of `streams` is open.
    #[expect(unsafe_code, reason = "borrows descriptors by number")]
    pub fn among(streams: impl Iterator<Item = RawFd>) -> Self {
        let examine = |number| {
            // SAFETY: it is our caller's, which nothing in this process closes.
            let fd = unsafe { BorrowedFd::borrow_raw(number) };
            let modes = termios::tcgetattr(fd).ok().filter(|_| !is_master(fd))?;
            let name = termios::ttyname(fd, Vec::new()).ok();
            let name = name.map(|it| PathBuf::from(OsString::from_vec(it.into_bytes())));
            Some(Terminal {
                number,
                device: fd.try_clone_to_owned().ok()?.into(),
                name: name.filter(|it| it.starts_with("/dev/pts")),
                modes,
            })
        };
        Self(streams.filter_map(examine).collect())
    }

    /// As for a guest, it is the program's only as its input. Otherwise the program could read what is typed for
    /// another part of the pipeline, such as a password.
    pub fn keyboard(&self) -> Keyboard {
        let has = |number| self.0.iter().any(|it| it.number == number);
        match (has(0) || self.0.iter().any(|it| it.number > 2), has(1)) {
            (true, true) => Keyboard::Keys,
            (true, false) => Keyboard::Lines,
            (false, _) => Keyboard::Closed,
        }
    }

    /// Their names, and no other terminal's.
    pub fn roots(&self) -> Vec<Root> {
        let mut paths = Vec::new();
        for Terminal { device, name, .. } in &self.0 {
            paths.extend(name.clone());
            paths.extend(is_controlling(device.as_fd()).then(|| CONTROLLING.into()));
        }
        let root = |path: PathBuf| Root {
            source: path.clone(),
            path,
            access: Access::ReadWrite,
        };
        paths.into_iter().map(root).collect()
    }

    /// For the skeleton: the entries of `/dev/pts`, and the links by which a policy's `/dev/stdout` means one.
    pub fn nodes(&self) -> impl Iterator<Item = (PathBuf, Node)> {
        let named = self
            .0
            .iter()
            .filter_map(|it| Some((it.number, it.name.as_ref()?)));
        named.flat_map(|(number, name)| {
            let link = format!("/proc/{PID}/fd/{number}").into();
            [
                (link, Node::Link(name.into())),
                (name.clone(), Node::File(Vec::new())),
            ]
        })
    }

    /// Takes back whatever modes the program has set.
    pub fn restore(&self) {
        if self.keyboard() != Keyboard::Keys {
            return;
        }
        for Terminal { device, modes, .. } in self.0.iter().filter(|it| !in_background(&it.device))
        {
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
