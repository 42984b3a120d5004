//! The launch plan: all that the host asks of a guest, as one [`System`] and a [`Plan`] for each run.
//!
//! The command line is parsed once, and from there data flows one way: options, plan, launcher, wire,
//! init, supervisor, sandbox. Init carries out the [`Plan`], and hands its [`Sandbox`] to the
//! supervisor. Paths are `OsString`s because serde refuses a `Path` that is not Unicode.

mod bundle;
mod sandbox;
mod system;

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use bundle::{Bundle, Variable};
pub use sandbox::{Confinement, Mode, Outputs, PolicyText, Probe, Sandbox};
pub use system::{Mount, Node, Root, Runs, System, Writes, tag};

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub command: Vec<OsString>,
    /// `None` for a command that is trusted, as under `vmpl boot`.
    pub confinement: Option<Confinement>,
    /// Of the process that init starts, which is the supervisor if there is one.
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    /// The user gets a cgroup, beneath which supervisors enforce `[limits]`.
    pub needs_cgroup: bool,
    pub umask: u32,
    pub stdio: Stdio,
    pub unreadable_stdin: Option<Unreadable>,
    /// Init sends what the command has changed in its layers, by paths that start at this directory.
    pub changes: Option<OsString>,
    /// Since the Unix epoch.
    pub now: Duration,
}

/// The default is root.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    pub fn caller() -> std::io::Result<Self> {
        let groups = rustix::process::getgroups()?;
        Ok(Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            groups: groups.iter().map(|gid| gid.as_raw()).collect(),
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stdio {
    /// Which of stdin, stdout and stderr are the terminal. The others are pipes.
    pub on_terminal: [bool; 3],
    /// stderr leads where stdout does, so one pipe serves both and keeps their order.
    pub merged: bool,
    pub terminal: Option<TerminalSettings>,
}

/// A stdin on which every read fails. The command gets the like, and so the error only if it reads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Unreadable {
    Directory,
    /// As `nohup` leaves it, or closed.
    WriteOnly,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TerminalSettings {
    pub input_modes: u32,
    pub output_modes: u32,
    pub local_modes: u32,
    /// The values of [`SPECIAL_CODES`].
    pub special_codes: [u8; SPECIAL_CODES.len()],
    pub size: WindowSize,
}

pub const SPECIAL_CODES: [rustix::termios::SpecialCodeIndex; 15] = {
    use rustix::termios::SpecialCodeIndex as I;
    [
        I::VINTR,
        I::VQUIT,
        I::VERASE,
        I::VKILL,
        I::VEOF,
        I::VTIME,
        I::VMIN,
        I::VSTART,
        I::VSTOP,
        I::VSUSP,
        I::VEOL,
        I::VREPRINT,
        I::VWERASE,
        I::VLNEXT,
        I::VEOL2,
    ]
};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
    pub width: u16,
    pub height: u16,
}
