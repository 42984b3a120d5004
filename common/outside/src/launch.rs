//! What the enclave is to run, and under which rules.

use alloc::vec::Vec;
use core::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{Attributes, OpenFlags, Time};

/// Of an encoded [`Launch`].
pub const MAX_LAUNCH: usize = 48 << 20;
/// The path by which the kernel opens its bundle.
pub const BUNDLE_PATH: &str = "/dev/bundle";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Launch {
    pub program: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
    pub directory: Vec<u8>,
    pub umask: u32,
    /// That of the first process. The others count on from it.
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// Their handles count up from 1.
    pub streams: Vec<Inherited>,
    /// Bit `n - 1` stands for signal `n`.
    pub ignored_signals: u64,
    pub blocked_signals: u64,
    /// Soft and hard, by `RLIMIT_*` number.
    pub limits: [(u64, u64); 16],
    /// What stays the outside's, although it lies in a private directory such as `/tmp`.
    pub mounts: Vec<Mount>,
    /// The fields of `uname`.
    pub system: [Vec<u8>; 6],
    /// How many bytes the enclave can hope for.
    pub memory: u64,
    pub date: Time,
    /// In nanoseconds.
    pub uptime: u64,
    pub policy: Policy,
    /// The head of a bundle. Of the rest, the kernel then takes only the variables that the bundle passes,
    /// streams 0 to 2, the date and the uptime, a lower `memory`, and for a debug bundle the disclosure.
    pub bundle: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inherited {
    pub descriptors: Vec<u32>,
    pub flags: OpenFlags,
    pub attributes: Attributes,
    /// What its link in `/proc` says.
    pub name: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub path: Vec<u8>,
    pub is_directory: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    /// `[syscalls]`, as the proxy gets it.
    pub filter: Vec<u8>,
    /// The run's own and the image's. All must allow.
    pub rules: Vec<Rules>,
    pub refuse_jit: bool,
    pub tasks: Option<u32>,
    pub disclosure: Disclosure,
}

/// `[files]` and `[net]`. `None` restricts nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rules {
    pub files: Option<Vec<Grant>>,
    /// Closed, with all beneath them, whatever `files` says. They are free of links.
    pub denied: Vec<Vec<u8>>,
    pub connect: Option<Vec<RangeInclusive<u16>>>,
    pub bind: Option<Vec<RangeInclusive<u16>>>,
    pub refuse_udp: bool,
}

/// Leave to read a file, or a directory and all beneath it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// Free of links.
    pub path: Vec<u8>,
    /// For `create`: the path itself may be made and removed, and the directories on the way to it that
    /// are longer than this may be made. A final `*` is then any ending.
    pub made_from: Option<usize>,
    pub write: bool,
    pub execute: bool,
}

/// What the supervisor gets to see. It is fixed before the program starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Disclosure {
    /// The numbers of the calls that the policy stops or logs, and the kind of such a socket.
    #[default]
    Numbers,
    /// Their arguments too, and whatever memory it then asks for.
    Verdicts,
    /// The same for every call, result, signal and fault.
    Everything,
}
