//! The part of a policy that Linux and the module enforce, which a task takes upon itself as it enters.

use std::ffi::OsString;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The default restricts nothing beyond the guards.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restrictions {
    pub files: Option<Vec<Grant>>,
    pub connect: Option<Ports>,
    pub bind: Option<Ports>,
    /// Unix sockets outside the sandbox are out of reach.
    pub scope_unix_sockets: bool,
    /// A UDP socket serves only to ask about the network interfaces.
    pub refuse_udp: bool,
    /// So does a routing socket.
    pub refuse_routing: bool,
    pub refuse_jit: bool,
    /// The directory of the cgroup to join, and never to leave.
    pub cgroup: Option<OsString>,
    /// Without that, one to join only so that its memory is counted.
    pub meter: Option<OsString>,
    pub limits_cpu_time: bool,
    /// The files, ports and sockets that the image's policy allows. Both must.
    pub image: Option<Box<Restrictions>>,
}

impl Restrictions {
    pub fn bind(&mut self, image: Self) {
        self.refuse_jit |= image.refuse_jit;
        self.image = Some(Box::new(image));
    }

    /// Each becomes one layer of the Landlock domain.
    pub fn layers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |layer| layer.image.as_deref())
    }
}

/// The TCP ports that stay open.
pub type Ports = Vec<RangeInclusive<u16>>;

/// Access to a file, or to a directory and all beneath it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    /// Absolute. The task that enters resolves it, so `/proc/self` means that task.
    pub path: OsString,
    /// With it, the grant is for whatever has this relative path in the directory `path`, now or
    /// later. No link in it is followed, and a final `*` stands for any ending.
    pub name: Option<OsString>,
    pub access: FileAccess,
    /// It may be missing.
    pub optional: bool,
}

impl Grant {
    pub fn has_any_ending(&self) -> bool {
        self.name
            .as_ref()
            .is_some_and(|it| it.as_encoded_bytes().ends_with(b"*"))
    }

    /// What it is for, with links followed now. `None` if `path` is missing.
    pub fn resolved(&self) -> Option<PathBuf> {
        self.resolved_by(Path::canonicalize)
    }

    /// The same in another tree.
    pub fn resolved_by(&self, canonicalize: fn(&Path) -> io::Result<PathBuf>) -> Option<PathBuf> {
        let mut path = canonicalize(self.path.as_ref()).ok()?;
        path.extend(&self.name);
        Some(path)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileAccess {
    Read,
    Write,
    Exec,
}

impl FileAccess {
    pub fn implies(self, other: Self) -> bool {
        self == other || other == Self::Read
    }
}
