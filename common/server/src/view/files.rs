//! Judges what is done to a file itself, by its path or through a handle.
//!
//! A handle keeps the path and the place by which it was opened, and is judged by those for anything more than
//! its descriptor allows. An inherited stream has neither, and so allows nothing more.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::inotify::ReadFlags;
use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::process::{getegid, geteuid, getgroups};
use vmpl_outside::{
    Attributes, Change, FileOp, HandleId, MAX_PATH, OpenFlags, Position, Target, is_within,
};
use vmpl_protection::host::{self, Inode};
use vmpl_protection::{Place, Restriction, SET_ID};

use super::walk::{Node, Spot, join};
use super::watcher::Sight;
use super::{Access, Namespace, disk, os};
use crate::attributes::Mounts;
use crate::files::open_at;
use crate::handles::{Table, path_of};

const WRITTEN: ReadFlags = ReadFlags::MODIFY.union(ReadFlags::ATTRIB);

/// How a file was reached.
#[derive(Clone)]
pub struct Opened {
    pub(super) path: Vec<u8>,
    pub(super) spot: Spot,
    /// The watcher's, when the path was last seen to lead to the file.
    generation: u64,
}

/// As in a share: only root can give a file away, and for anyone else it is no error to try.
fn applied(uid: Option<u32>, gid: Option<u32>) -> Result<Change> {
    if geteuid().is_root() {
        return Ok(Change::Owner(uid, gid));
    }
    let groups = getgroups()?;
    let is_ours = |&gid: &u32| (groups.iter().chain([&getegid()])).any(|it| it.as_raw() == gid);
    Ok(Change::Owner(None, gid.filter(is_ours)))
}

impl Namespace {
    pub(super) fn reached(&self, path: &[u8], spot: Spot) -> Opened {
        Opened {
            path: path.into(),
            spot,
            generation: self.watcher.generation,
        }
    }

    /// Notes that the file has become the handle `id`, and says how far its `attributes` can be cached.
    pub fn adopt(&mut self, id: HandleId, opened: Opened, attributes: Attributes) -> Attributes {
        let attributes = self.qualify(&opened.spot, attributes);
        self.opened.insert(id, opened);
        attributes
    }

    pub fn forget(&mut self, id: HandleId) {
        self.opened.remove(&id);
    }

    pub fn has_opened(&self, id: HandleId) -> bool {
        self.opened.contains_key(&id)
    }

    /// The worker has moved each of these paths to the other of its pair.
    pub(super) fn note_moves(&mut self, moves: &[(&[u8], &[u8])]) {
        for opened in self.opened.values_mut() {
            let mut moves = moves.iter().filter(|it| is_within(&opened.path, it.0));
            let moved = (moves.next()).map(|it| [it.1, &opened.path[it.0.len()..]].concat());
            if let Some(path) = moved.filter(|it| it.len() < MAX_PATH) {
                opened.path = path;
            }
        }
    }

    /// A handle is watched only while its path still leads to its file.
    fn refresh(&mut self, id: HandleId) -> Option<&Opened> {
        let (opened, generation) = (self.opened.get(&id)?, self.watcher.generation);
        if opened.generation != generation
            && self.mounts[opened.spot.mount].access != Access::Static
        {
            let (path, inode) = (opened.path.clone(), Inode::of(&opened.spot.stat));
            let found = self.find(&path).ok();
            let same = found.filter(|it| Inode::of(&it.spot.stat) == inode);
            let opened = self.opened.get_mut(&id)?;
            opened.spot.sight = same.map(|it| it.spot.sight).unwrap_or_default();
            opened.generation = generation;
        }
        self.opened.get(&id)
    }

    /// A descriptor that names the target, and how that was reached.
    pub(super) fn locate(&mut self, target: Target, all: &Table) -> Result<(OwnedFd, Opened)> {
        match target {
            Target::Path(path) => {
                let Node { file, spot } = self.find(path)?;
                Ok((file.into(), self.reached(path, spot)))
            }
            Target::Handle(id) => {
                let fd = &all.get(&id).ok_or(Errno::BADF)?.fd;
                let opened = self.refresh(id).ok_or(Errno::ACCESS)?.clone();
                Ok((rustix::io::fcntl_dupfd_cloexec(fd, 0)?, opened))
            }
        }
    }

    pub fn stat(&mut self, target: Target, all: &Table, mounts: &mut Mounts) -> Result<Attributes> {
        match target {
            Target::Path(path) => self.find(path).and_then(|it| self.describe(&it, mounts)),
            Target::Handle(id) => {
                let spot = self.refresh(id).map(|it| it.spot.clone());
                let attributes = mounts.of_fd(all.get(&id).ok_or(Errno::BADF)?.fd.as_fd())?;
                Ok(spot.map_or(attributes, |it| self.qualify(&it, attributes)))
            }
        }
    }

    /// For questions that change nothing: a descriptor of the target, and whether its root is read-only.
    pub fn inspect(&mut self, target: Target, all: &Table) -> Result<(OwnedFd, bool)> {
        if let Target::Handle(id) = target
            && !self.has_opened(id)
        {
            let fd = &all.get(&id).ok_or(Errno::BADF)?.fd;
            return Ok((rustix::io::fcntl_dupfd_cloexec(fd, 0)?, false));
        }
        let (fd, Opened { spot, .. }) = self.locate(target, all)?;
        Ok((fd, self.mounts[spot.mount].access != Access::ReadWrite))
    }

    pub(super) fn permit(&self, op: FileOp, it: &Opened) -> Result<()> {
        let is_closed = it.spot.is_closed || it.spot.place.restriction >= Restriction::Closed;
        self.policy.check(op, &it.path, is_closed)
    }

    /// EROFS if the file is protected, here or by another of its links.
    pub(super) fn check_changeable(&mut self, spot: &Spot) -> Result<()> {
        let mount = &mut self.mounts[spot.mount];
        let is_protected = spot.place.restriction >= Restriction::Protected
            || !spot.is_root && mount.protection.has_protected_link(&mount.file, &spot.stat);
        (!is_protected).then_some(()).ok_or(Errno::ROFS)
    }

    /// Whether the file could be opened for writing, as an exclusive lock needs.
    pub fn may_write(&mut self, id: HandleId) -> bool {
        self.opened.get(&id).cloned().is_some_and(|it| {
            self.permit(FileOp::Write, &it).is_ok() && self.check_changeable(&it.spot).is_ok()
        })
    }

    pub fn open(
        &mut self,
        target: Target,
        flags: OpenFlags,
        mode: u32,
        all: &Table,
    ) -> Result<(OwnedFd, Opened)> {
        let (creates, mode) = (flags.contains(OpenFlags::CREATE), mode & !SET_ID);
        if creates && flags.intersects(OpenFlags::DIRECTORY | OpenFlags::UNNAMED) {
            return Err(Errno::INVAL);
        }
        let is_exclusive = creates && flags.contains(OpenFlags::EXCLUSIVE);
        let (fd, opened) = match (self.locate(target, all), target) {
            (Err(Errno::NOENT), Target::Path(path)) if creates => {
                match self.create(path, flags - OpenFlags::EXECUTE, mode) {
                    // Someone else has made it since we looked.
                    Err(Errno::EXIST) if !is_exclusive => self.locate(target, all)?,
                    created => return created,
                }
            }
            (Ok(_), _) if is_exclusive => return Err(Errno::EXIST),
            (found, _) => found?,
        };
        match opened.spot.kind() {
            FileType::Symlink => Err(Errno::LOOP),
            FileType::Directory if creates => Err(Errno::ISDIR),
            _ if flags.contains(OpenFlags::UNNAMED) => {
                self.create_unnamed(fd.as_fd(), opened, flags, mode)
            }
            _ => {
                let flags = flags - OpenFlags::CREATE - OpenFlags::EXCLUSIVE;
                Ok((self.reopen(fd.as_fd(), &opened, flags)?, opened))
            }
        }
    }

    fn reopen(&mut self, fd: BorrowedFd, it: &Opened, flags: OpenFlags) -> Result<OwnedFd> {
        let (spot, kind) = (&it.spot, it.spot.kind());
        let writes = flags.intersects(OpenFlags::WRITE | OpenFlags::TRUNCATE);
        if flags.contains(OpenFlags::EXECUTE) {
            self.permit(FileOp::Execute, it)?;
        }
        match kind {
            _ if spot.is_device() && !spot.is_root => return Err(Errno::ACCESS),
            _ if writes => self.permit(FileOp::Write, it)?,
            FileType::Directory => self.permit(FileOp::List, it)?,
            _ => self.permit(FileOp::Read, it)?,
        }
        // To read a FIFO takes the data away from its proper reader.
        if writes && !kind.is_dir() || kind.is_fifo() && !spot.is_root {
            self.check_changeable(spot)?;
        }
        if kind.is_fifo()
            && !self
                .fifos
                .contains(&(Inode::of(&spot.stat), host::birth(&spot.stat)))
        {
            return Err(Errno::ACCESS);
        }
        let name = path_of(fd);
        let reopened = open_at((CWD, &name), flags, 0, ResolveFlags::empty())?;
        if writes && kind.is_file() {
            // A write would clear these bits, but not one by root. Linux clears them for all who may not chmod.
            let mode = u32::from(host::stat(fd).map_err(os)?.stx_mode);
            if mode & SET_ID != 0 {
                let cleared = fs::fchmod(&reopened, Mode::from_raw_mode(mode & !SET_ID));
                cleared.or_else(|error| {
                    if geteuid().is_root() {
                        Err(error)
                    } else {
                        Ok(())
                    }
                })?;
            }
            if mode & SET_ID != 0 || flags.contains(OpenFlags::TRUNCATE) {
                self.watcher.expect(&spot.sight, WRITTEN);
            }
        }
        Ok(reopened)
    }

    fn create_unnamed(
        &mut self,
        directory: BorrowedFd,
        around: Opened,
        flags: OpenFlags,
        mode: u32,
    ) -> Result<(OwnedFd, Opened)> {
        self.permit(FileOp::Scratch, &around)?;
        self.check_changeable(&around.spot)?;
        let flags = flags - OpenFlags::EXECUTE;
        let open = || open_at((directory, b"."), flags, mode, host::BENEATH);
        let fd = self.disk.spend(disk::ENTRY, open)?;
        let spot = Spot {
            is_root: false,
            place: Place::default(),
            sight: Sight::default(),
            stat: host::stat(&fd).map_err(os)?,
            ..around.spot
        };
        Ok((fd, self.reached(&join(&around.path, b"#"), spot)))
    }

    /// Has `act` make as much of `change` as may be made, to the file that it is given a descriptor of.
    pub fn change(
        &mut self,
        target: Target,
        change: Change,
        all: &Table,
        act: impl FnOnce(BorrowedFd, Change) -> Result<()>,
    ) -> Result<()> {
        if let Change::Size(_) | Change::Allocate { .. } = change {
            // Linux asks for a descriptor that is open for writing.
            let Target::Handle(id) = target else {
                return Err(Errno::INVAL);
            };
            let fd = all.get(&id).ok_or(Errno::BADF)?.fd.as_fd();
            if self.has_opened(id) {
                self.disk.charge_change(fd, change)?;
            } else if fs::fcntl_getfl(fd)?.contains(OFlags::APPEND) {
                // With `>>`, the user means to keep what is there.
                return Err(Errno::PERM);
            }
            return act(fd, change).map(|()| self.note_written(id));
        }
        let (fd, opened) = self.locate(target, all)?;
        self.permit(FileOp::Attributes, &opened)?;
        self.check_changeable(&opened.spot)?;
        let change = match (change, opened.spot.kind()) {
            // Its mode and owner decide who may use one of this machine's devices.
            _ if opened.spot.is_device() => return Err(Errno::PERM),
            (Change::Mode(_), FileType::Symlink) => return Err(Errno::OPNOTSUPP),
            // Any user of this machine could run such a program with the caller's rights.
            (Change::Mode(mode), kind) if !kind.is_dir() => Change::Mode(mode & !SET_ID),
            (Change::Owner(uid, gid), _) => applied(uid, gid)?,
            _ => change,
        };
        act(fd.as_fd(), change).map(|()| self.watcher.expect(&opened.spot.sight, WRITTEN))
    }

    /// What goes to an inherited stream does not count.
    pub fn charge_write(
        &mut self,
        id: HandleId,
        fd: BorrowedFd,
        at: Position,
        len: usize,
    ) -> Result<()> {
        match self.has_opened(id) {
            true => self.disk.charge_write(fd, at, len),
            false => Ok(()),
        }
    }

    /// A write to an inherited stream stays foreign: the kernel does not know which file that is.
    pub fn note_written(&mut self, id: HandleId) {
        if let Some(sight) = self.refresh(id).map(|it| it.spot.sight.clone()) {
            self.watcher.expect(&sight, WRITTEN);
        }
    }
}
