//! What the guest can do with the shared directory.
//!
//! The guest's kernel checks its users' rights, and the host's kernel the caller's. This module adds
//! what must hold against root in the guest: the protected places, and that nothing is made that
//! gives anybody more rights on the host.

mod attributes;
mod entries;
mod files;

use std::collections::HashMap;
use std::fs::File;
use std::io::Result;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::Statx;
use rustix::io::Errno;
use virtiofsd::fuse::ROOT_ID;
use vmpl_protection::{Place, Protection, Restriction, SET_ID};

pub use self::entries::New;
use crate::host::{self, Found, Name};
use crate::locks::Locks;
use crate::nodes::{Id, Key, Nodes};
use crate::owners::Owners;

/// Bounds the host's memory.
const MAX_RETRIES: usize = 4096;
/// A task that has not come back by then found nothing at its path.
const RETRY_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Access {
    /// Read-only, and the guest may assume that nothing changes
    Static,
    ReadOnly,
    ReadWrite,
}

pub struct Share {
    pub access: Access,
    pub owners: Owners,
    pub nodes: Nodes,
    protection: Protection,
    locks: HashMap<Id, Locks>,
    /// When each task was told to resolve its path again.
    retries: HashMap<u32, Instant>,
}

/// A file that the guest has been told of.
pub struct Entry {
    pub node: Id,
    pub stat: Statx,
    /// Whether another file system starts here, with inode numbers of its own.
    pub is_mount: bool,
}

impl Share {
    pub fn new(
        root: File,
        access: Access,
        protection: Protection,
        owners: Owners,
        budget: usize,
    ) -> Result<Self> {
        let mut place = protection.root();
        if access != Access::ReadWrite {
            place.restriction = place.restriction.max(Restriction::Protected);
        }
        Ok(Self {
            access,
            owners,
            nodes: Nodes::new(Found::new(root)?, place, budget),
            protection,
            locks: HashMap::new(),
            retries: HashMap::new(),
        })
    }

    pub fn lost_write(&self) -> Option<(&Path, std::io::Error)> {
        let (path, errno) = self.nodes.lost_write.as_ref()?;
        Some((path, (*errno).into()))
    }

    pub fn look_up(&mut self, parent: Id, name: &Name) -> Result<Entry> {
        let (directory, _) = self.readable(parent)?;
        let found = host::find(&directory, name)?.ok_or(Errno::NOENT)?;
        self.enter(parent, name, found)
    }

    /// Call it before `task` changes something by a path that led to `nodes`.
    ///
    /// The guest trusts a name for a second. If the host has meanwhile removed or moved that file,
    /// a write would be lost, or would harm the wrong one. On ESTALE, Linux resolves the path afresh.
    /// It does that only once, so the second attempt passes. That may even be for the same node, which
    /// the task holds, say as its working directory.
    pub fn confirm(&mut self, task: u32, nodes: &[Id]) -> Result<()> {
        let refused = self.retries.remove(&task);
        let is_retry = refused.is_some_and(|time| time.elapsed() < RETRY_LIMIT);
        if is_retry || nodes.iter().all(|&id| self.nodes.is_in_place(id)) {
            return Ok(());
        }
        if self.retries.len() == MAX_RETRIES {
            self.retries.clear();
        }
        self.retries.insert(task, Instant::now());
        Err(Errno::STALE.into())
    }

    pub fn hides(&mut self, directory: Id, name: &[u8]) -> Result<bool> {
        Ok(self
            .protection
            .hides(self.nodes.node(directory)?.place, name))
    }

    fn enter(&mut self, parent: Id, name: &Name, found: Found) -> Result<Entry> {
        let (directory, around) = self.readable(parent)?;
        let stat = found.stat;
        let is_mount = !Key::of(&stat).is_on_mount_of(self.nodes.node(parent)?.key);
        let place = self
            .protection
            .enter((&directory, around), name, &found, is_mount)?;
        let node = self.nodes.add(found, Some((parent, name.clone())), place);
        Ok(Entry {
            node,
            stat,
            is_mount,
        })
    }

    fn readable(&mut self, node: Id) -> Result<(Arc<File>, Place)> {
        match self.nodes.node(node)?.place {
            place if place.restriction >= Restriction::Closed => Err(Errno::ACCESS.into()),
            place => Ok((self.nodes.file(node)?, place)),
        }
    }

    /// The node's file, if the guest may change its contents and attributes.
    fn changeable(&mut self, id: Id) -> Result<Arc<File>> {
        let (file, place) = self.readable(id)?;
        let root = self.nodes.file(ROOT_ID)?;
        if place.restriction == Restriction::Protected
            || !self.nodes.node(id)?.links_are_free
                && self
                    .protection
                    .has_protected_link(&root, &host::stat(&file)?)
        {
            return Err(Errno::ROFS.into());
        }
        Ok(file)
    }
}
