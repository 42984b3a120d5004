//! Judges the making, moving and removing of names. Each operation gets an open directory and one name in it.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::inotify::ReadFlags;
use rustix::io::{Errno, Result};
use vmpl_outside::{FileOp, NewNode, OpenFlags, RenameMode, is_within};
use vmpl_protection::SET_ID;
use vmpl_protection::host::{self, Found, Inode, Name};

use super::files::Opened;
use super::walk::{Node, check, split};
use super::watcher::Sight;
use super::{Namespace, disk, os};
use crate::files::open_at;
use crate::handles::{At, Table, path_of};
use crate::limits::MAX_FIFOS;
use crate::names::make_at;

/// A name in a directory, and the file that has it.
struct Entry<'a> {
    path: &'a [u8],
    directory: Node,
    name: Name,
    found: Option<Node>,
}

impl Entry<'_> {
    fn at(&self) -> At<'_> {
        (self.directory.file.as_fd(), self.name.bytes())
    }

    fn sight(&self) -> Sight {
        Sight {
            entry: (self.directory.spot.sight.own).map(|it| (it, self.name.clone())),
            own: self.found.as_ref().and_then(|it| it.spot.sight.own),
        }
    }

    fn mount(&self) -> usize {
        self.directory.spot.mount
    }

    fn shares_directory(&self, path: &[u8]) -> bool {
        split(self.path).map(|it| it.0) == split(path).map(|it| it.0)
    }
}

impl Namespace {
    /// A mount point gives `error`.
    fn entry<'a>(&mut self, path: &'a [u8], error: Errno) -> Result<Entry<'a>> {
        check(path)?;
        let is_point = self.mounts.iter().any(|it| it.path == path);
        let (parent, name) = split(path).filter(|_| !is_point).ok_or(error)?;
        let (directory, name) = (self.find(parent)?, Name::new(name).map_err(os)?);
        let found = match self.peek(&directory, &name) {
            Err(Errno::NOENT) => None,
            found => Some(found?),
        };
        Ok(Entry {
            path,
            directory,
            name,
            found,
        })
    }

    /// Whether the name may be taken from its file, or given to another. Only `mkdir` may make a directory on
    /// the way to a path of the policy's or to a root, or the worker could choose where that way leads.
    fn check_free(&self, entry: &Entry, op: FileOp, is_mkdir: bool) -> Result<()> {
        let spot = &entry.found.as_ref().unwrap_or(&entry.directory).spot;
        self.policy.check(op, entry.path, spot.is_closed)?;
        if !is_mkdir {
            self.policy.check(FileOp::Remove, entry.path, false)?;
        }
        let protection = &self.mounts[entry.mount()].protection;
        let found = entry.found.as_ref().map(|it| &it.spot.stat);
        let free = protection.check_free(entry.directory.as_directory()?, &entry.name, found);
        free.map_err(os)?;
        let leads_on = self.policy.leads_to_denied(entry.path)
            || self.mounts.iter().any(|it| is_within(&it.path, entry.path));
        (is_mkdir || !leads_on).then_some(()).ok_or(Errno::BUSY)
    }

    fn new_entry<'a>(&mut self, path: &'a [u8], is_mkdir: bool) -> Result<Entry<'a>> {
        let entry = self.entry(path, Errno::EXIST)?;
        entry.found.is_none().then_some(()).ok_or(Errno::EXIST)?;
        self.check_free(&entry, FileOp::Create, is_mkdir)?;
        Ok(entry)
    }

    /// Notes that the worker has given `entry` to a file.
    fn note_named(&mut self, entry: &Entry, stat: &rustix::fs::Statx) -> Result<()> {
        let protection = &mut self.mounts[entry.mount()].protection;
        (protection.named(&entry.directory.file, &entry.name, stat)).map_err(os)
    }

    pub(super) fn create(
        &mut self,
        path: &[u8],
        flags: OpenFlags,
        mode: u32,
    ) -> Result<(OwnedFd, Opened)> {
        let entry = self.new_entry(path, false)?;
        let flags = flags | OpenFlags::EXCLUSIVE;
        let open = || open_at(entry.at(), flags, mode, host::BENEATH);
        let fd = self.disk.spend(disk::ENTRY, open)?;
        self.watcher.expect(&entry.sight(), ReadFlags::CREATE);
        // The name may be another file's by now, so it is not looked up again.
        let mut spot = entry.directory.spot.clone();
        (spot.is_root, spot.sight) = (false, entry.sight());
        (spot.place, spot.stat) = (Default::default(), host::stat(&fd).map_err(os)?);
        self.note_named(&entry, &spot.stat)?;
        Ok((fd, self.reached(path, spot)))
    }

    pub fn make(&mut self, path: &[u8], node: NewNode, all: &Table) -> Result<()> {
        let entry = self.new_entry(path, matches!(node, NewNode::Directory(_)))?;
        let (mut old, mut node) = (None, node);
        match &mut node {
            NewNode::Directory(mode) | NewNode::Plain(mode) => *mode &= !SET_ID,
            NewNode::Symlink(_) => {}
            &mut NewNode::Link(target) => {
                let (fd, opened) = self.locate(target, all)?;
                self.permit(FileOp::Link, &opened)?;
                if opened.spot.mount != entry.mount() || opened.spot.is_root {
                    return Err(Errno::XDEV);
                }
                self.check_changeable(&opened.spot)?;
                self.check_gain(&opened.path, &entry)?;
                old = Some(fd);
            }
        }
        let source = |_| Ok((path_of(old.as_ref().ok_or(Errno::INVAL)?.as_fd()), true));
        (self.disk).spend(disk::ENTRY, || make_at(entry.at(), node, source))?;
        self.watcher.expect(&entry.sight(), ReadFlags::CREATE);
        match host::stat_at(&entry.directory.file, &entry.name).map_err(os)? {
            Some(stat) => {
                let is_new_fifo = matches!(node, NewNode::Plain(_)) && host::kind(&stat).is_fifo();
                if is_new_fifo && self.fifos.len() < MAX_FIFOS {
                    self.fifos.insert((Inode::of(&stat), host::birth(&stat)));
                }
                self.note_named(&entry, &stat)
            }
            None => Ok(()),
        }
    }

    /// As Landlock does, between directories.
    fn check_gain(&self, from: &[u8], to: &Entry) -> Result<()> {
        let gains = !to.shares_directory(from) && self.policy.would_gain(from, to.path);
        (!gains).then_some(()).ok_or(Errno::XDEV)
    }

    /// Comes before a file loses a name. With one link left, no later search would show that a handle which the
    /// worker still holds is of a protected file.
    fn keep_protected(&mut self, Node { spot, .. }: &Node) {
        let is_same = |it: &Opened| Inode::of(&it.spot.stat) == Inode::of(&spot.stat);
        if spot.stat.stx_nlink > 1 && !spot.kind().is_dir() && self.opened.values().any(is_same) {
            let _ = self.check_changeable(spot);
        }
    }

    pub fn remove(&mut self, path: &[u8], act: impl FnOnce(At) -> Result<()>) -> Result<()> {
        let entry = self.entry(path, Errno::BUSY)?;
        let found = entry.found.as_ref().ok_or(Errno::NOENT)?;
        self.check_free(&entry, FileOp::Remove, false)?;
        self.keep_protected(found);
        act(entry.at())?;
        (self.mounts[entry.mount()].protection).removed(&found.spot.stat);
        (self.watcher).expect(&entry.sight(), ReadFlags::DELETE);
        self.watcher.generation += 1;
        Ok(())
    }

    pub fn rename(
        &mut self,
        (from, to): (&[u8], &[u8]),
        mode: RenameMode,
        act: impl FnOnce(At, At) -> Result<()>,
    ) -> Result<()> {
        let (old, new) = (self.entry(from, Errno::BUSY)?, self.entry(to, Errno::BUSY)?);
        if old.mount() != new.mount() {
            return Err(Errno::XDEV);
        }
        let moved = old.found.as_ref().ok_or(Errno::NOENT)?;
        let is_exchange = mode == RenameMode::Exchange;
        self.check_free(&old, FileOp::Remove, false)?;
        self.check_free(&new, FileOp::Create, false)?;
        self.check_gain(from, &new)?;
        if is_exchange {
            self.check_gain(to, &old)?;
        }
        for node in new.found.iter().chain([moved]) {
            let found = Found {
                file: node.file.try_clone().map_err(os)?,
                stat: node.spot.stat,
            };
            let places = (old.directory.spot.place, new.directory.spot.place);
            let protection = &self.mounts[old.mount()].protection;
            (protection.check_move(&found, places.0, places.1)).map_err(os)?;
        }
        new.found.iter().for_each(|it| self.keep_protected(it));
        act(old.at(), new.at())?;

        // What has moved out of sight must not stay in the kernel's cache.
        let sights = [old.sight(), new.sight()];
        if sights.iter().all(|it| it.entry.is_some()) {
            let changes = ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO | ReadFlags::ATTRIB;
            (sights.iter()).for_each(|it| self.watcher.expect(it, changes));
        }
        self.watcher.generation += 1;
        self.note_moves(&[(from, to), (to, from)][..1 + usize::from(is_exchange)]);
        match &new.found {
            Some(other) if is_exchange => self.note_named(&old, &other.spot.stat)?,
            Some(other) => (self.mounts[old.mount()].protection).removed(&other.spot.stat),
            None => {}
        }
        self.note_named(&new, &moved.spot.stat)
    }
}
