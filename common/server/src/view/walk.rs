//! Resolves a path: from the root with the longest prefix of it, by one name at a time, through no link.
//!
//! Each step is an `openat2` beneath the directory before, and what is judged is the file that it opened. So a
//! rename can make a walk fail, but cannot lead it elsewhere.

use std::fs::File;
use std::os::fd::AsFd;

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};
use vmpl_outside::{Attributes, MAX_PATH, Stability, is_within};
use vmpl_protection::host::{self, Found, Name};
use vmpl_protection::{Place, Restriction};

use super::watcher::Sight;
use super::{Access, Namespace, os};
use crate::attributes::Mounts;

/// What the way to a file says about it.
#[derive(Clone)]
pub struct Spot {
    /// An index of the namespace's mounts.
    pub mount: usize,
    pub is_root: bool,
    pub place: Place,
    /// `deny` covers it.
    pub is_closed: bool,
    pub sight: Sight,
    /// As it was found.
    pub stat: Statx,
}

pub struct Node {
    pub file: File,
    pub spot: Spot,
}

/// The components of a path that has passed [`check`], or of its end.
pub fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&it| it == b'/').filter(|it| !it.is_empty())
}

pub fn check(path: &[u8]) -> Result<()> {
    let is_name = |it: &[u8]| !matches!(it, b"" | b"." | b"..") && !it.contains(&0);
    match path {
        _ if path.len() >= MAX_PATH => Err(Errno::NAMETOOLONG),
        b"/" => Ok(()),
        [b'/', rest @ ..] if rest.split(|&it| it == b'/').all(is_name) => Ok(()),
        _ => Err(Errno::INVAL),
    }
}

/// The directory and the last name. `/` has neither.
pub fn split(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = path.iter().rposition(|&it| it == b'/')?;
    (path.len() > 1).then(|| (&path[..at.max(1)], &path[at + 1..]))
}

pub fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    [directory.strip_suffix(b"/").unwrap_or(directory), name].join(&b'/')
}

impl Spot {
    pub fn kind(&self) -> FileType {
        host::kind(&self.stat)
    }

    pub fn is_device(&self) -> bool {
        [FileType::CharacterDevice, FileType::BlockDevice].contains(&self.kind())
    }
}

impl Node {
    /// This directory, as the protection takes it, if its entries can be reached.
    pub fn as_directory(&self) -> Result<(&File, Place)> {
        match self.spot.kind() {
            FileType::Symlink => Err(Errno::LOOP),
            _ if self.spot.place.restriction >= Restriction::Closed => Err(Errno::ACCESS),
            FileType::Directory => Ok((&self.file, self.spot.place)),
            _ => Err(Errno::NOTDIR),
        }
    }
}

impl Namespace {
    /// The mount that `path` is in, and the rest of the path.
    pub(super) fn mount_of<'a>(&self, path: &'a [u8]) -> Result<(usize, &'a [u8])> {
        check(path)?;
        let index = self.mounts.iter().position(|it| is_within(path, &it.path));
        let index = index.ok_or(Errno::NOENT)?;
        Ok((index, &path[self.mounts[index].path.len()..]))
    }

    pub(super) fn root(&mut self, index: usize) -> Result<Node> {
        let mount = &self.mounts[index];
        let Found { file, stat } = mount.file.try_clone().and_then(Found::new).map_err(os)?;
        let mut place = mount.protection.root();
        if mount.access != Access::ReadWrite {
            place.restriction = place.restriction.max(Restriction::Protected);
        }
        let may_change = mount.access != Access::Static && host::kind(&stat).is_dir();
        let own = may_change.then(|| self.watcher.watch(&file, &stat));
        let spot = Spot {
            mount: index,
            is_root: true,
            place,
            is_closed: self.policy.is_closed(&stat),
            sight: Sight {
                entry: None,
                own: own.flatten(),
            },
            stat,
        };
        Ok(Node { file, spot })
    }

    /// The entry `name` of `directory`. It starts no watch.
    pub(super) fn peek(&self, directory: &Node, name: &Name) -> Result<Node> {
        let (around, above) = (directory.as_directory()?, &directory.spot);
        let found = host::find(around.0, name).map_err(os)?;
        let found = found.ok_or(Errno::NOENT)?;
        let is_mount = host::is_mount(&above.stat, &found.stat);
        let protection = &self.mounts[above.mount].protection;
        let place = protection.enter(around, name, &found, is_mount);
        let Found { file, stat } = found;
        // A file that is mounted here tells its changes to its own directory.
        let watch = (above.sight.own).filter(|_| !is_mount || host::kind(&stat).is_dir());
        let spot = Spot {
            mount: above.mount,
            is_root: false,
            place: place.map_err(os)?,
            is_closed: above.is_closed || self.policy.is_closed(&stat),
            sight: Sight {
                entry: watch.map(|it| (it, name.clone())),
                own: watch.and_then(|_| self.watcher.existing(&stat)),
            },
            stat,
        };
        Ok(Node { file, spot })
    }

    pub(super) fn step(&mut self, directory: &Node, name: &[u8]) -> Result<Node> {
        let mut node = self.peek(directory, &Name::new(name).map_err(os)?)?;
        if node.spot.kind().is_dir() && node.spot.sight.entry.is_some() {
            node.spot.sight.own = self.watcher.watch(&node.file, &node.spot.stat);
        }
        Ok(node)
    }

    /// ELOOP if there is a link before the last name.
    pub(super) fn find(&mut self, path: &[u8]) -> Result<Node> {
        let (mount, rest) = self.mount_of(path)?;
        let root = self.root(mount)?;
        names(rest).try_fold(root, |directory, name| self.step(&directory, name))
    }

    /// They are read anew, since a watch may have begun after the file was found.
    pub(super) fn describe(&self, node: &Node, mounts: &mut Mounts) -> Result<Attributes> {
        Ok(self.qualify(&node.spot, mounts.of_fd(node.file.as_fd())?))
    }

    /// Says how far the kernel may cache `attributes`.
    pub(super) fn qualify(&self, spot: &Spot, mut attributes: Attributes) -> Attributes {
        let is_static = self.mounts[spot.mount].access == Access::Static;
        if is_static && attributes.stability != Stability::Generated {
            attributes.stability = Stability::Static;
        }
        attributes.is_watched = match spot.kind() {
            FileType::Directory => spot.sight.own.is_some(),
            // A change through another link shows only in that link's directory.
            FileType::RegularFile | FileType::Symlink => {
                spot.sight.entry.is_some() && attributes.links == 1
            }
            _ => false,
        };
        attributes
    }
}
