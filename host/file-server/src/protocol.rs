//! FUSE: decodes a request, has the [`Share`] carry it out, and encodes the reply.

use std::ffi::CString;
use std::io::{Error, Read, Result, Write};

use rustix::fs::{self, AtFlags, FallocateFlags, FileType, OFlags, RenameFlags, SeekFrom, Statx};
use rustix::io::Errno;
use virtiofsd::descriptor_utils::{Reader, Writer};
use virtiofsd::fuse::{self, FsOptions, InHeader, Opcode, OpenOptions, OutHeader, SetattrValid};
use virtiofsd::oslib::WritevFlags;
use virtiofsd::soft_idmap::Id as _;

use crate::host::{self, Name};
use crate::locks::{self, Kind, Lock};
use crate::nodes::Id;
use crate::share::{Access, Entry, New, Share};

const MAX_TRANSFER: u32 = 1 << 20;
/// The most that follows the fixed part of a request other than a write: an attribute and its name.
const MAX_TAIL: usize = 1 << 17;
/// Added to a lock's type by the guest's module, in `guest/share-module/locks.c`.
const LOCK_MAPPED: u32 = 0x40;
/// The guest's init.
const INIT_PID: u32 = 1;
/// In a guest that stays, each run has an init of its own, which flushes as this group.
const INIT_GID: u32 = u32::MAX - 1;

/// Returns the size of the reply.
pub fn serve(share: &mut Share, mut input: Reader, mut output: Writer) -> Result<u32> {
    let header: InHeader = input.read_obj()?;
    let opcode = Opcode::try_from(header.opcode);
    match opcode {
        Ok(Opcode::Forget) => {
            let fuse::ForgetIn { nlookup } = input.read_obj()?;
            share.nodes.forget(header.nodeid, nlookup);
            return Ok(0);
        }
        Ok(Opcode::BatchForget) => {
            for _ in 0..input.read_obj::<fuse::BatchForgetIn>()?.count {
                let fuse::ForgetOne { nodeid, nlookup } = input.read_obj()?;
                share.nodes.forget(nodeid, nlookup);
            }
            return Ok(0);
        }
        Ok(Opcode::Interrupt) => return Ok(0),
        _ => {}
    }

    let body = output.split_at(size_of::<OutHeader>());
    let mut request = Request {
        share,
        header,
        input,
        output: body.map_err(Error::other)?,
    };
    let opcode = opcode.map_err(|()| Errno::NOSYS.into());
    let (size, errno) = match opcode.and_then(|opcode| request.answer(opcode)) {
        Ok(()) => (request.output.bytes_written(), 0),
        Err(error) => (0, error.raw_os_error().unwrap_or(libc::EIO)),
    };
    let len = u32::try_from(size_of::<OutHeader>() + size).map_err(Error::other)?;
    output.write_obj(OutHeader {
        len,
        error: -errno,
        unique: header.unique,
    })?;
    Ok(len)
}

struct Request<'a, 'b> {
    share: &'a mut Share,
    header: InHeader,
    input: Reader<'b>,
    output: Writer<'b>,
}

impl Request<'_, '_> {
    fn answer(&mut self, opcode: Opcode) -> Result<()> {
        let node = self.header.nodeid;
        // Not for Mknod, which `bind` does not try again.
        if let Opcode::Create
        | Opcode::Mkdir
        | Opcode::Symlink
        | Opcode::Link
        | Opcode::Unlink
        | Opcode::Rmdir = opcode
        {
            self.share.confirm(self.header.pid, &[node])?;
        }
        match opcode {
            Opcode::Init => self.init(),
            Opcode::Destroy => Ok(()),
            Opcode::Statfs => self.statfs(),
            // Init only waits for the guest's queued writes, which came before this request.
            Opcode::Syncfs if self.header.pid == INIT_PID || self.header.gid == INIT_GID.into() => {
                Ok(())
            }
            Opcode::Syncfs => {
                let directory = self.share.nodes.file(node)?;
                Ok(fs::syncfs(host::reopen(&directory, OFlags::DIRECTORY)?)?)
            }

            Opcode::Lookup | Opcode::Mknod | Opcode::Mkdir | Opcode::Symlink | Opcode::Link => {
                let entry = self.entry(opcode)?;
                self.output.write_obj(self.entry_out(&entry))
            }
            Opcode::Create | Opcode::TmpFile => self.create(opcode),
            Opcode::Unlink | Opcode::Rmdir => {
                let name = self.name()?;
                let mut flags = AtFlags::empty();
                flags.set(AtFlags::REMOVEDIR, matches!(opcode, Opcode::Rmdir));
                self.share.remove(node, name, flags)
            }
            Opcode::Rename => {
                let fuse::RenameIn { newdir } = self.input.read_obj()?;
                self.rename(newdir, 0)
            }
            Opcode::Rename2 => {
                let fuse::Rename2In { newdir, flags, .. } = self.input.read_obj()?;
                self.rename(newdir, flags)
            }
            Opcode::Readlink => {
                let target = fs::readlinkat(self.share.nodes.file(node)?, c"", Vec::new())?;
                self.output.write_all(target.as_bytes())
            }

            Opcode::Getattr => self.attributes(),
            Opcode::Setattr => {
                let asked: fuse::SetattrIn = self.input.read_obj()?;
                let valid = SetattrValid::from_bits_truncate(asked.valid);
                if valid.contains(SetattrValid::SIZE) && asked.valid & fuse::FATTR_FH == 0 {
                    self.share.confirm(self.header.pid, &[node])?;
                }
                self.share.set_attributes(node, &asked)?;
                self.attributes()
            }
            Opcode::Getxattr | Opcode::Listxattr => self.get_xattr(opcode),
            Opcode::Setxattr => {
                let fuse::SetxattrInCompat { flags, .. } = self.input.read_obj()?;
                let (name, value) = self.string_and_rest()?;
                self.share.set_xattr(node, &name, &value, flags)
            }
            Opcode::Removexattr => {
                let (name, _) = self.string_and_rest()?;
                self.share.remove_xattr(node, &name)
            }

            Opcode::Open | Opcode::Opendir => {
                let fuse::OpenIn { flags, .. } = self.input.read_obj()?;
                let flags = OFlags::from_bits_retain(flags);
                if flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) {
                    self.share.confirm(self.header.pid, &[node])?;
                }
                let handle = self.share.open(node, flags)?;
                self.opened(handle, flags)
            }
            Opcode::Release | Opcode::Releasedir => {
                let fuse::ReleaseIn { fh, .. } = self.input.read_obj()?;
                self.share.release(fh)
            }
            Opcode::Read => self.read(),
            Opcode::Write => self.write(),
            Opcode::Readdir => self.list(false),
            Opcode::Readdirplus => self.list(true),
            Opcode::Getlk | Opcode::Setlk | Opcode::Setlkw => self.lock(opcode),
            Opcode::Fsync | Opcode::Fsyncdir => {
                let asked: fuse::FsyncIn = self.input.read_obj()?;
                let file = self.share.nodes.opened(asked.fh)?;
                match asked.fsync_flags & fuse::FSYNC_FDATASYNC {
                    0 => file.sync_all(),
                    _ => file.sync_data(),
                }
            }
            Opcode::Fallocate => {
                let asked: fuse::FallocateIn = self.input.read_obj()?;
                let file = self.share.nodes.opened(asked.fh)?;
                let mode = FallocateFlags::from_bits_retain(asked.mode);
                Ok(fs::fallocate(file, mode, asked.offset, asked.length)?)
            }
            Opcode::Lseek => self.seek(),
            Opcode::CopyFileRange => self.copy(),
            // The guest then stops asking. That spares each close a FLUSH.
            _ => Err(Errno::NOSYS.into()),
        }
    }

    /// A string, and what follows it in the request.
    fn string_and_rest(&mut self) -> Result<(CString, Vec<u8>)> {
        let size = (self.header.len as usize).checked_sub(self.input.bytes_read());
        let mut bytes = vec![0; size.filter(|&size| size <= MAX_TAIL).ok_or(Errno::INVAL)?];
        self.input.read_exact(&mut bytes)?;
        split_string(&bytes)
    }

    fn name(&mut self) -> Result<Name> {
        Name::new(self.string_and_rest()?.0.as_bytes())
    }

    fn new_file(&self, mode: u32) -> New {
        let (uid, gid) = (self.header.uid.into_inner(), self.header.gid.into_inner());
        New { mode, uid, gid }
    }

    fn init(&mut self) -> Result<()> {
        let offer: fuse::InitInCompat = self.input.read_obj()?;
        if offer.major != fuse::KERNEL_VERSION || offer.minor < fuse::MIN_KERNEL_MINOR_VERSION {
            return Err(Errno::PROTO.into());
        }
        let wanted = FsOptions::ASYNC_READ
            | FsOptions::ASYNC_DIO
            | FsOptions::ATOMIC_O_TRUNC
            | FsOptions::AUTO_INVAL_DATA
            | FsOptions::BIG_WRITES
            | FsOptions::DO_READDIRPLUS
            | FsOptions::READDIRPLUS_AUTO
            | FsOptions::MAX_PAGES
            | FsOptions::PARALLEL_DIROPS
            | FsOptions::SUBMOUNTS
            | FsOptions::POSIX_LOCKS
            | FsOptions::FLOCK_LOCKS
            // Or the guest would ask for `security.capability` before each write.
            | FsOptions::HANDLE_KILLPRIV_V2
            // For files that are opened to append.
            | FsOptions::DIRECT_IO_ALLOW_MMAP
            | FsOptions::INIT_EXT;
        let mut offered = u64::from(offer.flags);
        if offered & FsOptions::INIT_EXT.bits() != 0 {
            offered |= u64::from(self.input.read_obj::<fuse::InitInExt>()?.flags2) << 32;
        }
        let agreed = offered & wanted.bits();
        self.output.write_obj(fuse::InitOut {
            major: fuse::KERNEL_VERSION,
            minor: fuse::KERNEL_MINOR_VERSION,
            max_readahead: offer.max_readahead,
            flags: agreed as u32,
            flags2: (agreed >> 32) as u32,
            max_background: u16::MAX,
            congestion_threshold: u16::MAX / 4 * 3,
            max_write: MAX_TRANSFER,
            time_gran: 1,
            max_pages: (MAX_TRANSFER / 4096) as u16,
            ..Default::default()
        })
    }

    fn statfs(&mut self) -> Result<()> {
        let usage = fs::fstatvfs(self.share.nodes.file(self.header.nodeid)?)?;
        self.output.write_obj(fuse::Kstatfs {
            blocks: usage.f_blocks,
            bfree: usage.f_bfree,
            bavail: usage.f_bavail,
            files: usage.f_files,
            ffree: usage.f_ffree,
            bsize: usage.f_bsize as u32,
            namelen: usage.f_namemax as u32,
            frsize: usage.f_frsize as u32,
            ..Default::default()
        })
    }

    /// For how many seconds the guest may trust a name or attributes. Its module counts on the 1.
    fn validity(&self) -> u64 {
        match self.share.access {
            Access::Static => 24 * 60 * 60,
            _ => 1,
        }
    }

    fn attr(&self, stat: &Statx) -> fuse::Attr {
        let (uid, gid) = self.share.owners.shown(stat);
        fuse::Attr {
            ino: stat.stx_ino,
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            atime: stat.stx_atime.tv_sec.cast_unsigned(),
            mtime: stat.stx_mtime.tv_sec.cast_unsigned(),
            ctime: stat.stx_ctime.tv_sec.cast_unsigned(),
            atimensec: stat.stx_atime.tv_nsec,
            mtimensec: stat.stx_mtime.tv_nsec,
            ctimensec: stat.stx_ctime.tv_nsec,
            mode: stat.stx_mode.into(),
            nlink: stat.stx_nlink,
            uid: uid.into(),
            gid: gid.into(),
            rdev: fs::makedev(stat.stx_rdev_major, stat.stx_rdev_minor) as u32,
            blksize: stat.stx_blksize,
            flags: 0,
        }
    }

    fn attributes(&mut self) -> Result<()> {
        let stat = self.share.stat(self.header.nodeid)?;
        self.output.write_obj(fuse::AttrOut {
            attr_valid: self.validity(),
            attr: self.attr(&stat),
            ..Default::default()
        })
    }

    fn entry_out(&self, entry: &Entry) -> fuse::EntryOut {
        let mut attr = self.attr(&entry.stat);
        if entry.is_mount && host::kind(&entry.stat) == FileType::Directory {
            attr.flags = fuse::ATTR_SUBMOUNT;
        }
        fuse::EntryOut {
            nodeid: entry.node,
            entry_valid: self.validity(),
            attr_valid: self.validity(),
            attr,
            ..Default::default()
        }
    }

    fn entry(&mut self, opcode: Opcode) -> Result<Entry> {
        let parent = self.header.nodeid;
        match opcode {
            Opcode::Mknod => {
                let fuse::MknodIn { mode, .. } = self.input.read_obj()?;
                let name = self.name()?;
                self.share.make_node(parent, &name, self.new_file(mode))
            }
            Opcode::Mkdir => {
                let fuse::MkdirIn { mode, .. } = self.input.read_obj()?;
                let name = self.name()?;
                self.share
                    .make_directory(parent, &name, self.new_file(mode))
            }
            Opcode::Symlink => {
                let (name, rest) = self.string_and_rest()?;
                let (name, (target, _)) = (Name::new(name.as_bytes())?, split_string(&rest)?);
                self.share
                    .make_symlink(parent, &name, &target, self.new_file(0))
            }
            Opcode::Link => {
                let fuse::LinkIn { oldnodeid } = self.input.read_obj()?;
                let name = self.name()?;
                self.share.link(oldnodeid, parent, &name)
            }
            _ => {
                let name = self.name()?;
                self.share.look_up(parent, &name)
            }
        }
    }

    fn create(&mut self, opcode: Opcode) -> Result<()> {
        let fuse::CreateIn { flags, mode, .. } = self.input.read_obj()?;
        let (parent, new) = (self.header.nodeid, self.new_file(mode));
        let flags = OFlags::from_bits_retain(flags);
        let (entry, handle) = match opcode {
            Opcode::TmpFile => self.share.create_unnamed(parent, flags, new)?,
            _ => {
                let name = self.name()?;
                self.share.create(parent, &name, flags, new)?
            }
        };
        self.output.write_obj(self.entry_out(&entry))?;
        self.opened(handle, flags)
    }

    fn opened(&mut self, fh: Id, flags: OFlags) -> Result<()> {
        let options = match self.share.access {
            Access::Static => OpenOptions::KEEP_CACHE | OpenOptions::CACHE_DIR,
            // The page cache would split a write, and the host could append between the pieces.
            _ if flags.contains(OFlags::APPEND) => OpenOptions::DIRECT_IO,
            _ => OpenOptions::empty(),
        };
        self.output.write_obj(fuse::OpenOut {
            fh,
            open_flags: options.bits(),
            padding: 0,
        })
    }

    fn rename(&mut self, to: Id, flags: u32) -> Result<()> {
        let (old, rest) = self.string_and_rest()?;
        let old = (self.header.nodeid, Name::new(old.as_bytes())?);
        let new = (to, Name::new(split_string(&rest)?.0.as_bytes())?);
        self.share.confirm(self.header.pid, &[old.0, new.0])?;
        self.share
            .rename(old, new, RenameFlags::from_bits_retain(flags))
    }

    fn get_xattr(&mut self, opcode: Opcode) -> Result<()> {
        let fuse::GetxattrIn { size, .. } = self.input.read_obj()?;
        let bytes = match opcode {
            Opcode::Listxattr => self.share.list_xattrs(self.header.nodeid)?,
            _ => {
                let (name, _) = self.string_and_rest()?;
                self.share.get_xattr(self.header.nodeid, &name)?
            }
        };
        match size as usize {
            0 => self.output.write_obj(fuse::GetxattrOut {
                size: bytes.len() as u32,
                padding: 0,
            }),
            room if room < bytes.len() => Err(Errno::RANGE.into()),
            _ => self.output.write_all(&bytes),
        }
    }

    fn read(&mut self) -> Result<()> {
        let fuse::ReadIn {
            fh, offset, size, ..
        } = self.input.read_obj()?;
        let file = self.share.nodes.opened(fh)?;
        // The guest takes a short read for the end of the file.
        transfer(offset, size, &mut 0, |count, at| {
            self.output.read_from_file_at(&*file, count, at, None)
        })
    }

    fn write(&mut self) -> Result<()> {
        let asked: fuse::WriteIn = self.input.read_obj()?;
        // The pages of a shared mapping. Their program has moved on, or is gone.
        let is_write_back = asked.write_flags & fuse::WRITE_CACHE != 0;
        let appends = OFlags::from_bits_retain(asked.flags).contains(OFlags::APPEND);
        let flags = (appends && !is_write_back).then_some(WritevFlags::RWF_APPEND);
        let mut size = 0;
        let result = self.share.nodes.opened(asked.fh).and_then(|file| {
            transfer(asked.offset, asked.size, &mut size, |count, at| match self
                .input
                .write_to_file_at(&*file, count, at, flags)?
            {
                0 => Err(Errno::IO.into()),
                written => Ok(written),
            })
        });
        match result {
            Err(error) if is_write_back => {
                self.share.nodes.note_lost_write(self.header.nodeid, &error);
                Err(error)
            }
            Err(error) if size == 0 => Err(error),
            _ => self.output.write_obj(fuse::WriteOut { size, padding: 0 }),
        }
    }

    fn list(&mut self, with_attributes: bool) -> Result<()> {
        let fuse::ReadIn {
            fh, offset, size, ..
        } = self.input.read_obj()?;
        let directory = self.share.nodes.opened(fh)?;
        let parent = self.share.nodes.handle(fh)?.node;
        let mut room = self.output.available_bytes().min(size as usize);
        let fixed = match with_attributes {
            true => size_of::<fuse::Direntplus>(),
            false => size_of::<fuse::Dirent>(),
        };
        let result = host::list(&directory, offset, |entry| {
            let name = entry.file_name().to_bytes();
            if self.share.hides(parent, name)? {
                return Ok(true);
            }
            let padded = name.len().next_multiple_of(8);
            let Some(left) = room.checked_sub(fixed + padded) else {
                return Ok(false);
            };
            room = left;
            if with_attributes {
                // Without them, the guest looks the name up if it cares, and gets the error then.
                let found = Name::new(name).and_then(|name| self.share.look_up(parent, &name));
                let found = found.map(|found| self.entry_out(&found));
                self.output.write_obj(found.unwrap_or_default())?;
            }
            self.output.write_obj(fuse::Dirent {
                ino: entry.ino(),
                off: entry.next_entry_cookie(),
                namelen: name.len() as u32,
                type_: match entry.file_type() {
                    FileType::Unknown => libc::DT_UNKNOWN.into(),
                    kind => kind.as_raw_mode() >> 12,
                },
            })?;
            self.output.write_all(name)?;
            self.output.write_all(&[0; 8][..padded - name.len()])?;
            Ok(true)
        });
        // The guest must hear of the entries that have been counted as looked up.
        match self.output.bytes_written() {
            0 => result,
            _ => Ok(()),
        }
    }

    fn lock(&mut self, opcode: Opcode) -> Result<()> {
        let asked: fuse::LkIn = self.input.read_obj()?;
        let fuse::FileLock {
            start, end, type_, ..
        } = asked.lk;
        if start > end || end > locks::END {
            return Err(Errno::INVAL.into());
        }
        let lock = Lock {
            owner: asked.owner,
            kind: Kind::from_raw((type_ & !LOCK_MAPPED).cast_signed())?,
            bytes: start..=end,
        };
        if matches!(opcode, Opcode::Getlk) {
            let found = self.share.obstacle(asked.fh, &lock)?;
            let kind = Kind::Unlock;
            let Lock { kind, bytes, .. } = found.unwrap_or(Lock { kind, ..lock });
            return self.output.write_obj(fuse::FileLock {
                start: *bytes.start(),
                end: *bytes.end(),
                type_: kind.raw().cast_unsigned(),
                // The holder has no number in the guest.
                pid: 0,
            });
        }
        let result = match asked.lk_flags & fuse::LK_FLOCK {
            0 => self.share.lock(asked.fh, lock, type_ & LOCK_MAPPED != 0),
            _ => self.share.flock(asked.fh, lock.kind),
        };
        // Only a guest without our module asks us to wait. No signal could end that.
        result.map_err(|error| match (opcode, error.kind()) {
            (Opcode::Setlkw, std::io::ErrorKind::WouldBlock) => Errno::NOLCK.into(),
            _ => error,
        })
    }

    fn seek(&mut self) -> Result<()> {
        let asked: fuse::LseekIn = self.input.read_obj()?;
        let target = match asked.whence.cast_signed() {
            libc::SEEK_DATA => SeekFrom::Data(asked.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(asked.offset),
            _ => return Err(Errno::INVAL.into()),
        };
        let offset = fs::seek(self.share.nodes.opened(asked.fh)?, target)?;
        self.output.write_obj(fuse::LseekOut { offset })
    }

    fn copy(&mut self) -> Result<()> {
        let mut asked: fuse::CopyfilerangeIn = self.input.read_obj()?;
        let from = self.share.nodes.opened(asked.fh_in)?;
        let to = self.share.nodes.opened(asked.fh_out)?;
        // The reply has 32 bits for it.
        let size = asked.len.min(1 << 30) as usize;
        let (source, target) = (Some(&mut asked.off_in), Some(&mut asked.off_out));
        let size = fs::copy_file_range(from, source, to, target, size)? as u32;
        self.output.write_obj(fuse::WriteOut { size, padding: 0 })
    }
}

fn split_string(bytes: &[u8]) -> Result<(CString, Vec<u8>)> {
    let string = std::ffi::CStr::from_bytes_until_nul(bytes).map_err(|_| Errno::INVAL)?;
    Ok((string.into(), bytes[string.count_bytes() + 1..].into()))
}

/// Repeats `step`, which gets a count and an offset, until `size` bytes are `done` or it moves none.
fn transfer(
    offset: u64,
    size: u32,
    done: &mut u32,
    mut step: impl FnMut(usize, u64) -> Result<usize>,
) -> Result<()> {
    while *done < size {
        let at = offset.saturating_add((*done).into());
        if at > locks::END {
            return Err(Errno::INVAL.into());
        }
        match step((size - *done) as usize, at)? {
            0 => break,
            count => *done = done.saturating_add(count.try_into().unwrap_or(u32::MAX)),
        }
    }
    Ok(())
}
