//! What a worker may see and change of this machine's files.
//!
//! The worker may be wholly hostile, and nothing else need confine this process. So the [`Namespace`] finds the
//! file that a request names, judges the request, and only then hands the operation a descriptor of that file,
//! or one of its directory and a single name. No path of the worker's ever reaches Linux.

mod disk;
mod entries;
mod files;
mod lookup;
mod policy;
mod walk;
mod watcher;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{self, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use vmpl_outside::{HandleId, Rules};
use vmpl_protection::host::Inode;
use vmpl_protection::{Paths, Protection};

use disk::Disk;
use files::Opened;
use policy::Policy;
use watcher::Watcher;

/// All that a worker can reach. Paths are absolute and free of links.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub roots: Vec<Root>,
    /// Entries that cannot be found, by our paths.
    pub hidden: BTreeSet<PathBuf>,
    /// Entries that cannot be changed, moved or replaced, nor made if they are missing, by our paths.
    pub protected: BTreeSet<PathBuf>,
    /// Whether the same holds for every `.git` that the worker has not made itself.
    pub protect_git: bool,
    /// The sources that `--share` names. In all others, `protect_git` covers bare repositories too.
    pub named: BTreeSet<PathBuf>,
    /// Beneath these paths of ours, the worker may make no repository either.
    pub work_trees: BTreeSet<PathBuf>,
    /// `[files]`, by the program's paths. All must allow.
    pub rules: Vec<Rules>,
    /// The links on the way to what those deny, by the program's paths. They cannot be moved or removed.
    pub denied_links: BTreeSet<PathBuf>,
    /// How many bytes may be written.
    pub disk: Option<u64>,
    pub keyboard: Keyboard,
}

#[derive(Clone, Debug)]
pub struct Root {
    /// The program's.
    pub path: PathBuf,
    /// Ours: a directory, or a single file such as `/dev/tty`.
    pub source: PathBuf,
    pub access: Access,
}

impl Root {
    /// Another job may have put a link in its place while this one was queued.
    pub fn open(&self) -> io::Result<OwnedFd> {
        let (flags, how) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        Ok(fs::openat2(CWD, &self.source, flags, Mode::empty(), how)?)
    }
}

/// What a worker gets of a terminal, besides writing to it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Keyboard {
    #[default]
    Closed,
    /// It can read, in the modes that the terminal has.
    Lines,
    /// It can set those too.
    Keys,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Read-only, and taken not to change while the program runs.
    Static,
    ReadOnly,
    ReadWrite,
}

/// A [`Root`] that is open.
struct Mount {
    path: Vec<u8>,
    file: File,
    access: Access,
    protection: Protection,
}

/// A [`View`] in force.
pub struct Namespace {
    /// The longest path first.
    mounts: Vec<Mount>,
    policy: Policy,
    /// Each handle that the worker has opened by name. Inherited streams and sockets are not among them.
    opened: HashMap<HandleId, Opened>,
    /// Directories whose entries do not fit a lookup's reply.
    large: HashSet<Inode>,
    /// Those that the worker has made. Any other may belong to a process of this machine.
    fifos: HashSet<(Inode, (i64, u32))>,
    pub keyboard: Keyboard,
    pub disk: Disk,
    pub watcher: Watcher,
}

/// Those without a number are about a name with a NUL.
fn os(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}

impl Mount {
    fn open(root: &Root, view: &View) -> io::Result<Self> {
        let path = root.path.as_os_str().as_bytes();
        walk::check(path)?;
        // Under another path, the worker could write a read-only root through the one around it.
        let read_only = (view.roots.iter())
            .filter(|it| it.access != Access::ReadWrite && it.source.starts_with(&root.source))
            .map(|it| &it.source);
        let paths = Paths {
            protect: read_only.chain(&view.protected).cloned().collect(),
            hide: view.hidden.iter().cloned().collect(),
            only: Vec::new(),
            work_tree: view.work_trees.iter().cloned().collect(),
            protect_git: view.protect_git,
            protect_bare: view.protect_git && !view.named.contains(&root.source),
        };
        Ok(Self {
            path: path.into(),
            file: root.open()?.into(),
            access: root.access,
            protection: Protection::new(&root.source, &paths),
        })
    }
}

impl Namespace {
    pub fn new(view: &View) -> io::Result<Self> {
        let open = |root: &Root| {
            Mount::open(root, view).map_err(|error| {
                let message = format!("cannot share {:?}: {error}", root.source);
                io::Error::new(error.kind(), message)
            })
        };
        // Of two at one path, the later covers the earlier.
        let mounts = view.roots.iter().rev().map(open);
        let mut mounts = mounts.collect::<io::Result<Vec<_>>>()?;
        mounts.sort_by(|a, b| (b.path.len(), &b.path).cmp(&(a.path.len(), &a.path)));
        mounts.dedup_by(|a, b| a.path == b.path);
        Ok(Self {
            mounts,
            policy: Policy::new(view),
            opened: HashMap::new(),
            large: HashSet::new(),
            fifos: HashSet::new(),
            keyboard: view.keyboard,
            disk: Disk::new(view.disk),
            watcher: Watcher::new(),
        })
    }
}
