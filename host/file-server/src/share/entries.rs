//! Making, moving and removing the entries of directories.

use std::ffi::CStr;
use std::fs::File;
use std::io::Result;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use virtiofsd::fuse::ROOT_ID;
use vmpl_protection::{Place, Restriction};

use super::files::passed_on;
use super::{Entry, SET_ID, Share};
use crate::host::{self, Found, Name};
use crate::nodes::Id;

/// The mode and owner that the guest wants for a new file.
#[derive(Clone, Copy)]
pub struct New {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl New {
    fn permissions(self) -> Mode {
        Mode::from_raw_mode(self.mode & !SET_ID)
    }
}

impl Share {
    /// The directory, and what now has `name` in it, if the guest may give that name to another file.
    fn free_entry(&mut self, parent: Id, name: &Name) -> Result<(Arc<File>, Option<Found>)> {
        let (directory, around) = self.readable(parent)?;
        let found = host::find(&directory, name)?;
        let stat = found.as_ref().map(|found| &found.stat);
        self.protection
            .check_free((&directory, around), name, stat)?;
        Ok((directory, found))
    }

    /// Has `make` create `name` in the directory that it is given. It must fail if the name exists.
    fn make(
        &mut self,
        parent: Id,
        name: &Name,
        new: New,
        make: impl FnOnce(&File) -> rustix::io::Result<()>,
    ) -> Result<Entry> {
        let (directory, _) = self.free_entry(parent, name)?;
        make(&directory)?;
        let found = host::find(&directory, name)?.ok_or(Errno::NOENT)?;
        self.adopt(parent, name, found, new)
    }

    fn adopt(&mut self, parent: Id, name: &Name, found: Found, new: New) -> Result<Entry> {
        let directory = self.nodes.file(parent)?;
        let found = self.hand_over(&directory, found, new)?;
        self.protection.named(&directory, name, &found.stat)?;
        let entry = self.enter(parent, name, found)?;
        self.nodes.node(entry.node)?.links_are_free |= entry.stat.stx_nlink == 1;
        Ok(entry)
    }

    /// Gives a new file to whoever made it in the guest.
    fn hand_over(&self, directory: &File, found: Found, new: New) -> Result<Found> {
        let uid = Some(new.uid).filter(|&uid| uid != self.owners.uid);
        let mut gid = Some(new.gid).filter(|&gid| gid != self.owners.gid);
        if gid.is_some() && u32::from(host::stat(directory)?.stx_mode) & libc::S_ISGID != 0 {
            gid = None;
        }
        match self.owners.applied(uid, gid) {
            (None, None) => Ok(found),
            (uid, gid) => {
                // Where the file system has no owners, the file stays the caller's.
                let _ = fs::chownat(&found.file, c"", uid, gid, AtFlags::EMPTY_PATH);
                Found::new(found.file)
            }
        }
    }

    pub fn make_directory(&mut self, parent: Id, name: &Name, new: New) -> Result<Entry> {
        self.make(parent, name, new, |directory| {
            fs::mkdirat(directory, name.get(), new.permissions())
        })
    }

    pub fn make_symlink(&mut self, parent: Id, name: &Name, to: &CStr, new: New) -> Result<Entry> {
        self.make(parent, name, new, |directory| {
            fs::symlinkat(to, directory, name.get())
        })
    }

    /// Anything but a device.
    pub fn make_node(&mut self, parent: Id, name: &Name, new: New) -> Result<Entry> {
        let kind = FileType::from_raw_mode(new.mode);
        if ![FileType::RegularFile, FileType::Fifo, FileType::Socket].contains(&kind) {
            return Err(Errno::PERM.into());
        }
        self.make(parent, name, new, |directory| {
            fs::mknodat(directory, name.get(), kind, new.permissions(), 0)
        })
    }

    /// Returns a handle too.
    pub fn create(
        &mut self,
        parent: Id,
        name: &Name,
        flags: OFlags,
        new: New,
    ) -> Result<(Entry, Id)> {
        let (directory, _) = self.free_entry(parent, name)?;
        let how = passed_on(flags) | OFlags::CREATE | OFlags::EXCL;
        let file = match fs::openat(&directory, name.get(), how, new.permissions()) {
            // The host has made it since the guest looked.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => {
                let entry = self.look_up(parent, name)?;
                let handle = self.open(entry.node, flags);
                let handle = handle.inspect_err(|_| self.nodes.forget(entry.node, 1))?;
                let stat = self.stat(entry.node)?;
                return Ok((Entry { stat, ..entry }, handle));
            }
            file => File::from(file?),
        };
        let found = Found::new(host::reopen(&file, OFlags::PATH)?)?;
        let entry = self.adopt(parent, name, found, new)?;
        let handle = self.nodes.add_handle(entry.node, file, passed_on(flags))?;
        Ok((entry, handle))
    }

    /// `O_TMPFILE`.
    pub fn create_unnamed(&mut self, parent: Id, flags: OFlags, new: New) -> Result<(Entry, Id)> {
        let directory = self.changeable(parent)?;
        let how = passed_on(flags) | flags & OFlags::EXCL | OFlags::TMPFILE;
        let file = File::from(fs::openat(&directory, c".", how, new.permissions())?);
        let found = Found::new(host::reopen(&file, OFlags::PATH)?)?;
        let found = self.hand_over(&directory, found, new)?;
        let stat = found.stat;
        let node = self.nodes.add(found, None, Place::default());
        let handle = self.nodes.add_handle(node, file, passed_on(flags))?;
        let entry = Entry {
            node,
            stat,
            is_mount: false,
        };
        Ok((entry, handle))
    }

    pub fn link(&mut self, node: Id, parent: Id, name: &Name) -> Result<Entry> {
        let file = self.changeable(node)?;
        let (directory, _) = self.free_entry(parent, name)?;
        let follow = AtFlags::SYMLINK_FOLLOW;
        fs::linkat(fs::CWD, host::path(&file), &directory, name.get(), follow)?;
        self.nodes.node(node)?.links_are_free = true;
        self.protection
            .named(&directory, name, &host::stat(&file)?)?;
        self.look_up(parent, name)
    }

    /// For a file that is about to lose a name. With one link left, nothing would show that the node
    /// which the guest still holds is a protected file.
    fn keep_protected(&mut self, found: &Found) -> Result<()> {
        let root = self.nodes.file(ROOT_ID)?;
        if let Some(id) = self.nodes.known(found)
            && let node = self.nodes.node(id)?
            && !node.links_are_free
            && self.protection.has_protected_link(&root, &found.stat)
        {
            node.place.restriction = node.place.restriction.max(Restriction::Protected);
        }
        Ok(())
    }

    pub fn remove(&mut self, parent: Id, name: Name, flags: AtFlags) -> Result<()> {
        let (directory, found) = self.free_entry(parent, &name)?;
        let found = found.ok_or(Errno::NOENT)?;
        self.keep_protected(&found)?;
        fs::unlinkat(&directory, name.get(), flags)?;
        self.protection.removed(&found.stat);
        self.nodes.rename(found, &(parent, name), None);
        Ok(())
    }

    pub fn rename(&mut self, old: (Id, Name), new: (Id, Name), flags: RenameFlags) -> Result<()> {
        // A whiteout is a device.
        if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
            return Err(Errno::INVAL.into());
        }
        let (from, moved) = self.free_entry(old.0, &old.1)?;
        let (to, replaced) = self.free_entry(new.0, &new.1)?;
        let moved = moved.ok_or(Errno::NOENT)?;
        let places = (self.nodes.node(old.0)?.place, self.nodes.node(new.0)?.place);
        for found in replaced.iter().chain([&moved]) {
            self.protection.check_move(found, places.0, places.1)?;
        }
        if let Some(replaced) = &replaced {
            self.keep_protected(replaced)?;
        }
        fs::renameat_with(&from, old.1.get(), &to, new.1.get(), flags)?;

        if let Some(replaced) = replaced {
            let is_exchange = flags.contains(RenameFlags::EXCHANGE);
            match is_exchange {
                true => self.protection.named(&from, &old.1, &replaced.stat)?,
                false => self.protection.removed(&replaced.stat),
            }
            self.nodes
                .rename(replaced, &new, is_exchange.then(|| old.clone()));
        }
        self.protection.named(&to, &new.1, &moved.stat)?;
        self.nodes.rename(moved, &old, Some(new));
        Ok(())
    }
}
