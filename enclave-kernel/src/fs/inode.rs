//! A file, and the names that lead to it.

use linux_raw_sys::general::{S_IFDIR, S_IFMT, S_IFREG};
use vmpl_outside::{Attributes, MAX_PATH, Target};

use super::contents::Contents;
use super::devices::Device;
use super::lease::{Lease, Stamp};
use super::locks::Locks;
use super::proc;
use crate::file::Pipe;
use crate::net::UnixSocket;
use crate::outside::Handle;
use crate::prelude::*;
use crate::sealed::Standard;

pub struct Inode {
    /// The type in the mode never changes.
    pub attributes: RefCell<Attributes>,
    pub body: Body,
    /// `None` for a private file.
    pub(super) lease: Option<Lease>,
    pub(super) locks: Locks,
}

pub enum Body {
    Directory(Directory),
    File(Contents),
    Link {
        target: Vec<u8>,
        /// Whether the outside has chosen where it leads.
        is_foreign: bool,
    },
    /// In an encrypted directory: its text cannot be read.
    DamagedLink,
    Fifo(RefCell<Weak<Pipe>>),
    Socket(RefCell<Weak<UnixSocket>>),
    Device(Device),
    Attestation,
    /// A stream of a sealed service.
    Standard(Standard),
    /// A stream that the enclave was launched with.
    Inherited(Weak<Handle>),
    /// In `/proc`: a file about a thread.
    Text(u32, proc::Render),
    /// In `/proc`: a link that leads to an open file, whatever its text.
    Jump(Location, Rc<Inode>),
    /// A device or a FIFO of the outside's, or something that cannot be opened by name.
    Other,
}

impl Body {
    pub fn link(target: &[u8]) -> Self {
        Self::Link {
            target: target.into(),
            is_foreign: false,
        }
    }
}

pub struct Directory {
    pub kind: Kind,
    /// Its one parent and name. The root's name is empty, and one that is removed has none.
    pub name: RefCell<Option<(Weak<Inode>, Vec<u8>)>>,
    pub entries: RefCell<BTreeMap<Vec<u8>, Entry>>,
    /// It lies in a private directory, and a link of the outside's has led here. So `..` may not be what
    /// the program takes it for.
    pub is_led_to: Cell<bool>,
    /// Whether the server watches its names, as far as is known.
    pub(super) is_watched: Cell<bool>,
    /// While this holds, a name that has no entry is missing outside too.
    pub(super) listed: Cell<Option<Stamp>>,
}

pub enum Kind {
    /// The entries are a cache.
    Outside,
    Memory,
    /// No entry can be added.
    Fixed,
    /// The same, and the bundle has only some of the entries that its builder saw.
    Partial,
    /// An encrypted directory that cannot be opened.
    Damaged,
    Proc(proc::Listing),
}

#[derive(Clone)]
pub struct Entry {
    /// `None` if the outside has said that there is none.
    pub node: Option<Rc<Inode>>,
    pub life: Life,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Life {
    Private,
    /// It can be neither removed nor renamed.
    Mounted,
    Cached(Stamp),
}

impl Entry {
    pub fn of(node: &Rc<Inode>, life: Life) -> Self {
        let node = Some(node.clone());
        Self { node, life }
    }
}

impl Directory {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            name: RefCell::default(),
            entries: RefCell::default(),
            is_led_to: Cell::new(false),
            is_watched: Cell::new(false),
            listed: Cell::new(None),
        }
    }

    pub fn entry(&self, name: &[u8]) -> Option<Entry> {
        self.entries.borrow().get(name).cloned()
    }

    pub fn child(&self, name: &[u8]) -> Option<Rc<Inode>> {
        self.entry(name)?.node
    }

    pub fn parent(&self) -> Option<Rc<Inode>> {
        self.name.borrow().as_ref()?.0.upgrade()
    }

    /// Takes the name away, also from a directory that has it.
    pub fn detach(&self, name: &[u8]) {
        let node = self
            .entries
            .borrow_mut()
            .remove(name)
            .and_then(|it| it.node);
        if let Some(Body::Directory(directory)) = node.as_ref().map(|it| &it.body) {
            directory.name.take();
        }
    }
}

/// A deep tree must not take a deep stack.
impl Drop for Directory {
    fn drop(&mut self) {
        let mut orphans = vec![self.entries.take()];
        while let Some(entries) = orphans.pop() {
            for node in entries.into_values().filter_map(|it| it.node) {
                if let (Body::Directory(directory), 1) = (&node.body, Rc::strong_count(&node)) {
                    orphans.push(directory.entries.take());
                }
            }
        }
    }
}

pub fn kind(mode: u32) -> u32 {
    mode & S_IFMT
}

impl Inode {
    pub fn private(attributes: Attributes, body: Body) -> Rc<Self> {
        Self::new(attributes, body, None)
    }

    pub(super) fn new(attributes: Attributes, body: Body, lease: Option<Lease>) -> Rc<Self> {
        Rc::new(Self {
            attributes: RefCell::new(attributes),
            body,
            lease,
            locks: Locks::default(),
        })
    }

    /// A file of the outside's about which nothing has been asked yet.
    pub(super) fn unseen(mode: u32) -> Rc<Self> {
        let body = match mode {
            S_IFDIR => Body::Directory(Directory::new(Kind::Outside)),
            _ => Body::Other,
        };
        Self::new(
            Attributes {
                mode,
                ..Attributes::default()
            },
            body,
            Some(Lease::default()),
        )
    }

    pub fn is_outside(&self) -> bool {
        self.lease.is_some()
    }

    pub fn kind(&self) -> u32 {
        kind(self.attributes.borrow().mode)
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.body, Body::Directory(_))
    }

    pub fn is_regular(&self) -> bool {
        self.kind() == S_IFREG
    }

    pub fn device(&self) -> u64 {
        self.attributes.borrow().device
    }

    pub fn size(&self) -> u64 {
        self.attributes.borrow().size
    }

    pub(super) fn directory(&self) -> Result<&Directory> {
        match &self.body {
            Body::Directory(directory) => Ok(directory),
            _ => Err(ENOTDIR),
        }
    }

    /// Sets an entry of this directory, in place of any other.
    pub(super) fn attach(self: &Rc<Self>, name: &[u8], entry: Entry) {
        let directory = self
            .directory()
            .expect("only directories are given entries");
        directory.detach(name);
        if let Some(Body::Directory(child)) = entry.node.as_ref().map(|it| &it.body) {
            child.name.replace(Some((Rc::downgrade(self), name.into())));
        }
        directory.entries.borrow_mut().insert(name.into(), entry);
    }

    /// This directory, and then each one above it.
    pub(super) fn ancestors(self: &Rc<Self>) -> impl Iterator<Item = Rc<Self>> + use<> {
        core::iter::successors(Some(self.clone()), |it| it.directory().ok()?.parent())
    }

    /// Of a directory. ENOENT once it has been removed.
    pub fn path(self: &Rc<Self>) -> Result<Vec<u8>> {
        let mut reversed = Vec::new();
        for node in self.ancestors() {
            match &*node.directory()?.name.borrow() {
                Some((_, name)) if name.is_empty() => {
                    reversed.reverse();
                    return Ok(if reversed.is_empty() {
                        b"/".into()
                    } else {
                        reversed
                    });
                }
                Some((_, name)) => reversed.extend(name.iter().rev().chain(b"/")),
                None => break,
            }
            require(reversed.len() < MAX_PATH, ENAMETOOLONG)?;
        }
        Err(ENOENT)
    }
}

/// How a file was reached.
#[derive(Clone)]
pub struct Location {
    /// `None` for what is in no directory, such as a pipe.
    pub directory: Option<Rc<Inode>>,
    /// Empty for the directory itself. Without a directory, it is what `/proc` shows.
    pub name: Vec<u8>,
    /// It names an open file of the outside's even after that has been renamed or removed.
    pub handle: Option<Rc<Handle>>,
}

impl Location {
    pub fn new(directory: &Rc<Inode>, name: &[u8]) -> Self {
        Self {
            directory: Some(directory.clone()),
            name: name.into(),
            handle: None,
        }
    }

    pub fn nowhere(name: impl Into<Vec<u8>>) -> Self {
        Self {
            directory: None,
            name: name.into(),
            handle: None,
        }
    }

    pub fn path(&self) -> Result<Vec<u8>> {
        let mut path = self
            .directory
            .as_ref()
            .map_or(Ok(Vec::new()), Inode::path)?;
        if path.len() > 1 && !self.name.is_empty() {
            path.push(b'/');
        }
        path.extend(&self.name);
        require(path.len() < MAX_PATH, ENAMETOOLONG).map(|()| path)
    }

    pub fn is_outside(&self) -> bool {
        self.directory.as_ref().is_some_and(|it| it.is_outside())
    }

    /// As much of the path as the outside knows anyway.
    pub fn public_path(&self) -> Vec<u8> {
        let is_public = |node: &Rc<Inode>| {
            let directory = node.directory().ok();
            let (parent, name) = directory
                .and_then(|it| it.name.borrow().clone())
                .unwrap_or_default();
            parent.upgrade().is_some_and(|it| it.is_mount(&name))
        };
        let path = match &self.directory {
            Some(it) if !it.is_outside() && !it.is_mount(&self.name) => it
                .ancestors()
                .find(is_public)
                .ok_or(ENOENT)
                .and_then(|it| it.path()),
            _ => self.path(),
        };
        path.unwrap_or_default()
    }

    /// Gives `request` the outside's name for the file.
    pub fn as_target<T>(&self, request: impl FnOnce(Target) -> Result<T>) -> Result<T> {
        match &self.handle {
            Some(handle) => request(Target::Handle(handle.id)),
            None => request(Target::Path(&self.path()?)),
        }
    }
}

impl Inode {
    pub(super) fn is_mount(&self, name: &[u8]) -> bool {
        let entry = self.directory().ok().and_then(|it| it.entry(name));
        entry.is_some_and(|it| it.life == Life::Mounted)
    }
}
