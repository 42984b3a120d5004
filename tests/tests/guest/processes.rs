//! For tests that watch `vmpl` on the host: its processes, and a terminal to run it on.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use rustix::process::{self, Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};
use vmpl_tests::wait_until;

/// A running `vmpl`, killed if the test fails.
pub struct Running(pub Child);

impl Running {
    pub fn start(mut command: Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        process::kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    #[track_caller]
    pub fn code(&mut self) -> Option<i32> {
        wait_until("vmpl ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The state letter and the parent of a process.
fn state(pid: u32) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

pub fn descendants(parent: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let children = pids.filter(|&pid| state(pid).is_some_and(|(_, of)| of == parent));
    children
        .flat_map(|pid| [vec![pid], descendants(pid)].concat())
        .collect()
}

pub fn is_alive(pid: u32) -> bool {
    state(pid).is_some_and(|(letter, _)| letter != 'Z')
}

pub struct Pty {
    master: File,
    slave: OwnedFd,
    unread: String,
}

impl Pty {
    pub fn open() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        Self {
            slave: pty::ioctl_tiocgptpeer(&master, flags).unwrap(),
            master,
            unread: String::new(),
        }
    }

    /// Runs `command` in a session of its own on this terminal.
    pub fn start(&self, command: &Command) -> Running {
        Running::start(self.session(command))
    }

    /// What [`Self::start`] runs. It has the program, arguments and directory of `command`.
    pub fn session(&self, command: &Command) -> Command {
        let end = || self.slave.try_clone().unwrap();
        let mut setsid = Command::new("setsid");
        setsid.arg("--ctty").arg(command.get_program());
        setsid.args(command.get_args());
        setsid.current_dir(command.get_current_dir().unwrap());
        setsid.stdin(end()).stdout(end()).stderr(end());
        setsid
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        let size = Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        termios::tcsetwinsize(&self.master, size).unwrap();
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Returns what was shown before `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        wait_until(&format!("the terminal shows {text:?}"), || {
            let _ = self.master.read_to_string(&mut self.unread);
            self.unread.contains(text)
        });
        let shown = std::mem::take(&mut self.unread);
        let (before, after) = shown.split_once(text).unwrap();
        self.unread = after.into();
        before.into()
    }

    pub fn is_raw(&self) -> bool {
        let modes = termios::tcgetattr(&self.slave).unwrap().local_modes;
        !modes.contains(LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG)
    }
}
