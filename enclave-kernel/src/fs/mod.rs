//! The tree of files.
//!
//! Its root is the outside's, of which the kernel only caches parts. `/tmp`, `/dev/shm`, `/dev` and
//! `/proc` are *private*: they live in the enclave's memory, and the outside learns nothing of them.
//! The kernel follows every path itself, so that the outside never decides where one leads.

mod ahead;
mod attributes;
mod bundle;
mod cache;
mod contents;
mod devices;
mod directory;
mod inode;
mod lease;
mod locks;
mod lookup;
mod mapping;
mod names;
mod open;
mod proc;
mod regular;
mod reopen;
mod stored;
mod walk;

use linux_raw_sys::general::{S_IFDIR, S_IFLNK, S_IFREG};
use vmpl_outside::{Attributes, Mount, Time};

pub use inode::{Body, Inode, Location};
pub use lease::are_possible;
pub use mapping::Mapping;
pub use walk::{EXECUTE, Follow, WRITE};

use crate::prelude::*;
use inode::{Directory, Entry, Kind, Life};

/// The device numbers of what is private. No file system of Linux's has one of them.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Volume {
    /// Pipes, sockets and the like.
    Unnamed = 0xffff_00f0,
    Temporary,
    SharedMemory,
    Devices,
    Processes,
    Trusted,
    Secrets,
    /// The first of them.
    Encrypted,
}

impl Volume {
    /// Whether it has a bundle's secrets, or what they protect.
    fn is_confidential(device: u64) -> bool {
        Self::has(device) && device >= Self::Secrets as u64
    }

    fn has(device: u64) -> bool {
        (Self::Unnamed as u64..=u32::MAX.into()).contains(&device)
    }
}

/// What says nothing of the enclave is left to the outside.
const SYSTEM_FILES: [(&str, bool); 10] = [
    ("/dev/pts", true),
    ("/dev/tty", false),
    ("/proc/cpuinfo", false),
    ("/proc/filesystems", false),
    ("/proc/loadavg", false),
    ("/proc/meminfo", false),
    ("/proc/stat", false),
    ("/proc/sys", true),
    ("/proc/uptime", false),
    ("/proc/version", false),
];

const LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/proc/mounts", "self/mounts"),
];

/// The outside must never stand in for `/dev/urandom`, or for `/proc`.
pub fn can_be_outside(mount: &Mount) -> bool {
    [&b"/tmp"[..], b"/dev/shm"]
        .iter()
        .any(|it| matches!(mount.path.strip_prefix(*it), Some([] | [b'/', ..])))
}

pub struct Namespace {
    pub root: Rc<Inode>,
    pub cache: cache::Cache,
    pub ahead: ahead::Ahead,
    recent: reopen::Recent,
    stored: stored::Stored,
    last_inode: Cell<u64>,
}

impl Namespace {
    pub fn new(mounts: &[Mount], now: Time) -> Self {
        let this = Self::with_root(Inode::unseen(S_IFDIR), now);
        let system = SYSTEM_FILES.map(|(path, is_directory)| (path.as_bytes(), is_directory));
        let others = mounts.iter().map(|it| (&it.path[..], it.is_directory));
        for (path, is_directory) in system.into_iter().chain(others) {
            let mode = if is_directory { S_IFDIR } else { S_IFREG };
            this.mount(path, Inode::unseen(mode));
        }
        this
    }

    /// It has the private directories.
    fn with_root(root: Rc<Inode>, now: Time) -> Self {
        let this = Self {
            root,
            stored: stored::Stored::default(),
            cache: cache::Cache::default(),
            ahead: ahead::Ahead::default(),
            recent: reopen::Recent::default(),
            last_inode: Cell::new(0),
        };
        this.root
            .directory()
            .expect("it is one")
            .name
            .replace(Some(Default::default()));
        let private = |volume: Volume, mode, body| {
            Inode::private(this.attributes(volume as u64, mode, now), body)
        };
        for (path, volume, mode, kind) in [
            ("/tmp", Volume::Temporary, 0o1777, Kind::Memory),
            ("/dev", Volume::Devices, 0o755, Kind::Fixed),
            ("/dev/shm", Volume::SharedMemory, 0o1777, Kind::Memory),
            (
                "/proc",
                Volume::Processes,
                0o555,
                Kind::Proc(proc::Listing::Root),
            ),
        ] {
            this.mount(
                path.as_bytes(),
                private(
                    volume,
                    S_IFDIR | mode,
                    Body::Directory(Directory::new(kind)),
                ),
            );
        }
        for (path, device) in devices::ALL {
            let node = private(Volume::Devices, devices::MODE, Body::Device(device));
            node.attributes.borrow_mut().special_device = device as u64;
            this.mount(path.as_bytes(), node);
        }
        for (path, target) in LINKS {
            this.mount(
                path.as_bytes(),
                private(
                    Volume::Devices,
                    S_IFLNK | 0o777,
                    Body::link(target.as_bytes()),
                ),
            );
        }
        this
    }

    /// Puts `node` at `path` for good, unless that is beneath another mount of the outside's.
    fn mount(&self, path: &[u8], node: Rc<Inode>) -> Option<()> {
        let mut names = path
            .split(|&byte| byte == b'/')
            .filter(|name| !name.is_empty());
        names.clone().all(vmpl_bundle::is_name).then_some(())?;
        let (last, mut parent) = (names.next_back()?, self.root.clone());
        for name in names {
            let existing = parent.directory().ok()?.child(name);
            let like = *parent.attributes.borrow();
            parent = existing.or_else(|| {
                let attributes = self.attributes(like.device, S_IFDIR | 0o755, like.changed);
                let kind = match like.device == Volume::Trusted as u64 {
                    true => Kind::Partial,
                    false => Kind::Fixed,
                };
                let way = Inode::private(attributes, Body::Directory(Directory::new(kind)));
                (!parent.is_outside())
                    .then(|| parent.attach(name, Entry::of(&way, Life::Mounted)))
                    .map(|()| way)
            })?;
            (!parent.is_outside()).then_some(())?;
        }
        parent.directory().ok()?;
        parent.attach(last, Entry::of(&node, Life::Mounted));
        Some(())
    }

    /// For a new private file, which belongs to root.
    fn attributes(&self, device: u64, mode: u32, now: Time) -> Attributes {
        self.last_inode.update(|it| it + 1);
        Attributes {
            device,
            inode: self.last_inode.get(),
            mode,
            links: if inode::kind(mode) == S_IFDIR { 2 } else { 1 },
            block_size: PAGE as u32,
            accessed: now,
            modified: now,
            changed: now,
            ..Attributes::default()
        }
    }
}

impl Task<'_> {
    /// A private file of the caller's.
    pub fn new_inode(&self, device: u64, mode: u32, body: Body) -> Rc<Inode> {
        let (kernel, ids) = (self.kernel, self.process.credentials.borrow());
        let attributes = Attributes {
            uid: ids.user.effective,
            gid: ids.group.effective,
            ..kernel.fs.attributes(device, mode, kernel.clock.date())
        };
        let node = Inode::private(attributes, body);
        if let Some(vault) = kernel.fs.stored.vault(&node) {
            vault.add(kernel, &node);
        }
        node
    }
}

impl Kernel {
    /// A bundle runs no code that Linux supplies.
    pub(crate) fn may_execute(&self, node: &Inode) -> bool {
        self.bundle.is_none() || !node.is_outside()
    }

    /// The attributes of `node` have changed, or are about to.
    fn note_change(&self, node: &Inode) {
        node.touch_outside();
        if let Some(vault) = self.fs.stored.vault(node) {
            vault.note_change(self, node);
        }
    }
}
