//! Modes, owners, sizes, times and extended attributes.

use std::ffi::CStr;
use std::io::Result;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use virtiofsd::fuse::{FATTR_FH, SetattrIn, SetattrValid as Valid};
use virtiofsd::soft_idmap::Id as _;

use super::{SET_ID, Share};
use crate::nodes::Id;
use crate::{confine, host};

/// Linux's limit on a value, and on a list of names.
const XATTR_MAX: usize = 1 << 16;

impl Share {
    pub fn stat(&mut self, node: Id) -> Result<Statx> {
        host::stat(&*self.nodes.file(node)?)
    }

    pub fn set_attributes(&mut self, node: Id, new: &SetattrIn) -> Result<()> {
        let valid = Valid::from_bits_truncate(new.valid);
        let file = self.changeable(node)?;
        let path = host::path(&file);
        let kind = self.nodes.node(node)?.kind;
        // Its mode and owner decide who may use one of the host's devices.
        if [FileType::BlockDevice, FileType::CharacterDevice].contains(&kind) {
            return Err(Errno::PERM.into());
        }

        if valid.contains(Valid::MODE) {
            self.set_mode(node, &path, new.mode)?;
        }
        let uid = valid.contains(Valid::UID).then_some(new.uid.into_inner());
        let gid = valid.contains(Valid::GID).then_some(new.gid.into_inner());
        let (uid, gid) = self.owners.applied(uid, gid);
        if uid.is_some() || gid.is_some() {
            fs::chownat(&file, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if valid.contains(Valid::SIZE) {
            let opened = match kind {
                FileType::RegularFile if new.valid & FATTR_FH != 0 => self.nodes.opened(new.fh)?,
                FileType::RegularFile => host::reopen(&file, OFlags::WRONLY)?.into(),
                _ => return Err(Errno::INVAL.into()),
            };
            fs::ftruncate(opened, new.size)?;
        }
        if valid.intersects(Valid::ATIME | Valid::MTIME) {
            let time = |given, now, seconds: u64, nanoseconds: u32| Timespec {
                tv_sec: seconds.cast_signed(),
                tv_nsec: match (valid.contains(given), valid.contains(now)) {
                    (false, _) => fs::UTIME_OMIT,
                    (true, true) => fs::UTIME_NOW,
                    (true, false) => nanoseconds.into(),
                },
            };
            let times = Timestamps {
                last_access: time(Valid::ATIME, Valid::ATIME_NOW, new.atime, new.atimensec),
                last_modification: time(Valid::MTIME, Valid::MTIME_NOW, new.mtime, new.mtimensec),
            };
            fs::utimensat(fs::CWD, &path, &times, AtFlags::empty())?;
        }
        Ok(())
    }

    fn set_mode(&mut self, node: Id, path: &str, mode: u32) -> Result<()> {
        // Those whose descriptors we have closed might not open again afterwards.
        let handles = self.nodes.node(node)?.handles.clone();
        let _open = Vec::from_iter(handles.into_iter().map(|id| self.nodes.opened(id)));
        let set = |mode| fs::chmodat(fs::CWD, path, Mode::from_raw_mode(mode), AtFlags::empty());
        Ok(match self.nodes.node(node)?.kind {
            FileType::Symlink => Err(Errno::OPNOTSUPP),
            FileType::Directory => confine::with_fsetid(|| set(mode))?,
            // Any user of the host could run such a program with the caller's rights.
            _ => set(mode & !SET_ID),
        }?)
    }

    pub fn get_xattr(&mut self, node: Id, name: &CStr) -> Result<Vec<u8>> {
        let (name, (file, _)) = (for_users(name)?, self.readable(node)?);
        let mut value = Vec::with_capacity(XATTR_MAX);
        fs::getxattr(host::path(&file), name, spare_capacity(&mut value))?;
        Ok(value)
    }

    pub fn list_xattrs(&mut self, node: Id) -> Result<Vec<u8>> {
        let (file, _) = self.readable(node)?;
        let mut names = Vec::with_capacity(XATTR_MAX);
        fs::listxattr(host::path(&file), spare_capacity(&mut names))?;
        let names = names.split_inclusive(|&byte| byte == 0);
        Ok(names
            .filter(|name| name.starts_with(b"user."))
            .flatten()
            .copied()
            .collect())
    }

    pub fn set_xattr(&mut self, node: Id, name: &CStr, value: &[u8], flags: u32) -> Result<()> {
        let (name, file) = (for_users(name)?, self.changeable(node)?);
        let flags = XattrFlags::from_bits_retain(flags);
        Ok(fs::setxattr(host::path(&file), name, value, flags)?)
    }

    pub fn remove_xattr(&mut self, node: Id, name: &CStr) -> Result<()> {
        let (name, file) = (for_users(name)?, self.changeable(node)?);
        Ok(fs::removexattr(host::path(&file), name)?)
    }
}

/// The other namespaces hold capabilities, labels and access lists, which grant rights on the host.
fn for_users(name: &CStr) -> Result<&CStr> {
    match name.to_bytes().starts_with(b"user.") {
        true => Ok(name),
        false => Err(Errno::OPNOTSUPP.into()),
    }
}
