//! What a bundle says. The order of these fields and variants is part of the format.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{CHUNK, Hash};

pub const MAX_SECRETS: usize = 64;
pub const MAX_CLIENTS: u32 = 64;
/// Of a request, and of a reply.
pub const MAX_MESSAGE: u32 = 256 << 20;
/// In nanoseconds.
pub const QUANTUM_AND_TIME: RangeInclusive<u64> = 1_000_000..=24 * 3600 * 1_000_000_000;

/// A path is absolute, and has no `.`, `..` or empty component.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Linux may trace it, and so read all of its memory.
    pub is_debug: bool,
    /// The policy that the rest was made from, for its reviewer and for Linux. The kernel ignores it.
    pub policy: String,
    pub program: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    /// Each is `NAME=VALUE`.
    pub environment: Vec<Vec<u8>>,
    /// The variables that the operator may set.
    pub pass_env: Vec<String>,
    /// Those that the operator may send. Bit `n - 1` stands for signal `n`.
    pub signals: u64,
    /// The X25519 key that may provision.
    pub owner: Option<[u8; 32]>,
    pub secrets: Vec<String>,
    pub encrypted: Vec<Encrypted>,
    pub untrusted: Vec<Untrusted>,
    pub sealed: Option<Sealed>,
    pub rules: Rules,
    /// Sorted by path, so each comes after its directory. The root is not among them. The contents of the
    /// regular files follow each other in this order, and so do the hashes of their chunks.
    pub files: Vec<Entry>,
    /// The hash of each page of the table.
    pub table: Vec<Hash>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encrypted {
    pub path: Vec<u8>,
    /// Where the operator keeps it. It may be relative.
    pub from: Vec<u8>,
    /// One of the secrets.
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Untrusted {
    pub path: Vec<u8>,
    /// A directory of the operator's. It may be relative.
    pub from: Vec<u8>,
}

/// Sizes are in bytes, and times in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sealed {
    pub request: u32,
    /// For stdout and stderr together.
    pub reply: u32,
    pub time: u64,
    pub quantum: Option<u64>,
    /// How many are served side by side.
    pub clients: u32,
    /// What each clone may write. Without it, the kernel chooses, up to [`Self::DEFAULT_MEMORY`].
    pub memory: Option<u64>,
}

impl Sealed {
    pub const DEFAULT_MEMORY: u64 = 64 << 20;
}

/// The parts of the policy that the kernel enforces. `None` restricts nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    /// `[syscalls]`, compiled.
    pub filter: Vec<u8>,
    pub connect: Option<Vec<RangeInclusive<u16>>>,
    pub bind: Option<Vec<RangeInclusive<u16>>>,
    pub refuse_udp: bool,
    pub refuse_jit: bool,
    pub tasks: Option<u32>,
    pub memory: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Directory {
        /// It was packed with all its entries, so a name that it lacks has not been missed.
        is_whole: bool,
    },
    File {
        size: u64,
        is_executable: bool,
        /// Seconds since 1970. It is 0 unless another trusted file depends on it.
        modified: u32,
    },
    Link(Vec<u8>),
}

impl Manifest {
    /// Those of the regular files.
    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        self.files.iter().filter_map(|it| match it.kind {
            Kind::File { size, .. } => Some(size),
            _ => None,
        })
    }

    /// How many hashes the table has.
    pub fn chunks(&self) -> u64 {
        self.sizes().map(|it| it.div_ceil(CHUNK)).sum()
    }

    /// The paths of the encrypted and the untrusted directories.
    pub fn mounts(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let encrypted = self.encrypted.iter().map(|it| &it.path[..]);
        encrypted.chain(self.untrusted.iter().map(|it| &it.path[..]))
    }
}
