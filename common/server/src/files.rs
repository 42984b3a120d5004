//! Opens, reads and writes files.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, Access, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, SeekFrom};
use rustix::io::{Errno, Result};
use vmpl_outside::{
    Durability, Event, HandleId, News, OpenFlags, Position, Reply, Stability, Target,
};
use vmpl_shared::Bytes;

use crate::handles::{At, Handles, close, path_of};
use crate::limits::MAX_HANDLES;
use crate::{Answer, Breach, errno, raw};

fn open_flags(flags: OpenFlags) -> OFlags {
    let access = match (
        flags.contains(OpenFlags::READ),
        flags.contains(OpenFlags::WRITE),
    ) {
        (true, true) => OFlags::RDWR,
        (false, true) => OFlags::WRONLY,
        _ => OFlags::RDONLY,
    };
    let others = [
        (OpenFlags::CREATE, OFlags::CREATE),
        (OpenFlags::EXCLUSIVE, OFlags::EXCL),
        (OpenFlags::TRUNCATE, OFlags::TRUNC),
        (OpenFlags::DIRECTORY, OFlags::DIRECTORY),
        (OpenFlags::UNNAMED, OFlags::TMPFILE),
    ];
    let others = others
        .into_iter()
        .filter(|it| flags.contains(it.0))
        .map(|it| it.1);
    access | others.collect() | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK
}

/// It never waits, for a FIFO's peer or for the holder of a lease.
pub fn open_at(
    (directory, path): At,
    flags: OpenFlags,
    mode: u32,
    resolve: ResolveFlags,
) -> Result<OwnedFd> {
    if flags.contains(OpenFlags::EXECUTE) {
        fs::accessat(directory, path, Access::EXEC_OK, AtFlags::EACCESS)?;
    }
    let mode = if flags.intersects(OpenFlags::CREATE | OpenFlags::UNNAMED) {
        Mode::from_bits_truncate(mode & 0o7777)
    } else {
        Mode::empty()
    };
    fs::openat2(directory, path, open_flags(flags), mode, resolve)
}

/// The server runs outside the sandbox's syscall policy, so its own memory must stay out of reach,
/// wherever `/proc` is mounted. Only what is about the whole system can be had of that.
fn check_not_a_process(fd: &OwnedFd) -> Result<()> {
    if fs::fstatfs(fd)?.f_type != fs::PROC_SUPER_MAGIC {
        return Ok(());
    }
    let path = fs::readlink(path_of(fd.as_fd()), Vec::new())?;
    let is_general = matches!(
        path.as_bytes().strip_prefix(b"/proc/"),
        Some([b'a'..=b'z', ..])
    );
    is_general.then_some(()).ok_or(Errno::ACCESS)
}

impl Handles {
    pub fn open(&mut self, target: Target, flags: OpenFlags, mode: u32, ahead: &Bytes) -> Answer {
        let (fd, opened) = match &mut self.namespace {
            Some(_) if self.all.len() >= MAX_HANDLES => return Err(Errno::MFILE),
            Some(_) if flags.contains(OpenFlags::BULK) => return Err(Errno::INVAL),
            Some(namespace) => {
                let (fd, opened) = namespace.open(target, flags, mode, &self.all)?;
                (fd, Some(opened))
            }
            None => {
                let (path, follows) = self.path(target)?;
                let resolve = if follows {
                    ResolveFlags::empty()
                } else {
                    ResolveFlags::NO_SYMLINKS
                };
                (open_at((CWD, &path), flags, mode, resolve)?, None)
            }
        };
        let mut attributes = self.mounts.of_fd(fd.as_fd())?;
        let is_generated = attributes.stability == Stability::Generated;
        if is_generated {
            check_not_a_process(&fd)?;
        }
        // A share takes direct requests at any alignment, and filling Linux's cache would halve their speed.
        let is_bulk = flags.contains(OpenFlags::BULK);
        if is_bulk
            && attributes.mode & libc::S_IFMT == libc::S_IFREG
            && fs::fstatfs(&fd)?.f_type == libc::FUSE_SUPER_MAGIC
        {
            fs::fcntl_setfl(&fd, OFlags::DIRECT)?;
        }
        let id = self.add_file(fd, &attributes);
        self.get(id)?.is_bulk = is_bulk;
        if let Some((namespace, opened)) = self.namespace.as_mut().zip(opened) {
            attributes = namespace.adopt(id, opened, attributes);
        }
        if flags.contains(OpenFlags::TRUNCATE) {
            self.note_size(id, 0);
        }
        let is_cached =
            FileType::from_raw_mode(attributes.mode) == FileType::RegularFile && !is_generated;
        let ahead = ahead.part(
            ..if is_cached {
                ahead.len().min(attributes.size as usize)
            } else {
                0
            },
        );
        // A failure will come again when the program reads.
        Ok((
            Reply::Opened(id, attributes),
            self.read_at(id, 0, ahead).unwrap_or(0),
        ))
    }

    /// Returns whether it is a bulk file, whose transfers are counted.
    fn count_transfer(&mut self, id: HandleId, len: usize) -> bool {
        let is_bulk = self.get(id).is_ok_and(|it| it.is_bulk);
        self.bulk_bytes += if is_bulk { len as u64 } else { 0 };
        is_bulk
    }

    /// It stops short only at the end of the file.
    fn read_at(&mut self, id: HandleId, offset: u64, into: &Bytes) -> Result<usize> {
        let (fd, mut len) = (self.get(id)?.fd.as_fd(), 0);
        while len < into.len() {
            match raw::read(
                fd,
                into.part(len..),
                Some(offset.saturating_add(len as u64)),
            )? {
                0 => break,
                more => len += more,
            }
        }
        self.note_read(id, offset, into.part(..len))?;
        Ok(len)
    }

    pub fn read(&mut self, id: HandleId, offset: Option<u64>, into: &Bytes) -> Answer {
        let Some(offset) = offset else {
            self.watch(id)?;
            // Someone else may have been quicker.
            let len = raw::read(self.get(id)?.fd.as_fd(), into, None)
                .inspect_err(|_| self.await_input(id))?;
            return Ok((Reply::Done, len));
        };
        let len = self.read_at(id, offset, into)?;
        if self.count_transfer(id, len) {
            return Ok((Reply::Done, len));
        }
        Ok((self.stat(Target::Handle(id))?.0, len))
    }

    pub fn write(
        &mut self,
        id: HandleId,
        at: Position,
        bytes: &Bytes,
    ) -> std::result::Result<(), Breach> {
        let is_channel = self
            .get(id)
            .map_err(|_| Breach("it wrote to a handle that is not open"))?
            .channel
            .is_some();
        if is_channel != (at == Position::Stream) {
            return Err(Breach(
                "it wrote to a file as if to a stream, or the reverse",
            ));
        }
        if is_channel {
            return self.send(id, bytes);
        }
        self.count_transfer(id, bytes.len());
        if let Err(error) = self.counted_write(id, at, bytes) {
            self.note_failure(id, error);
        }
        Ok(())
    }

    fn counted_write(&mut self, id: HandleId, at: Position, bytes: &Bytes) -> Result<()> {
        if let Some(namespace) = &mut self.namespace {
            let fd = self.all.get(&id).ok_or(Errno::BADF)?.fd.as_fd();
            namespace.charge_write(id, fd, at, bytes.len())?;
        }
        self.guarded_write(id, at, bytes)?;
        if let Some(namespace) = self.namespace.as_mut().filter(|_| !bytes.is_empty()) {
            namespace.note_written(id);
        }
        Ok(())
    }

    pub fn note_failure(&mut self, id: HandleId, error: Errno) {
        // Far from its files, a program may write much more before it hears, and few look at what `close` says.
        if self.namespace.is_some() {
            self.lost_write.get_or_insert(error);
        }
        if self
            .get(id)
            .is_ok_and(|it| it.failure.replace(error).is_none())
        {
            self.events
                .push_back(Event::Handle(id, News::Failed(errno(error))));
        }
    }

    pub fn flush(&mut self, id: HandleId, durability: Durability) -> Answer {
        let is_workers = self.namespace.is_some();
        let handle = self.get(id)?;
        handle.failure.take().map_or(Ok(()), Err)?;
        match durability {
            Durability::None if is_workers => {
                let closed = close(rustix::io::fcntl_dupfd_cloexec(&handle.fd, 0)?);
                closed.inspect_err(|&error| _ = self.lost_write.get_or_insert(error))?;
            }
            Durability::None => {}
            Durability::Data => fs::fdatasync(&handle.fd)?,
            Durability::All => fs::fsync(&handle.fd)?,
        }
        Ok(self.stat_if_watched(id))
    }

    pub fn seek(&mut self, id: HandleId, offset: i64, whence: u32) -> Answer {
        let position = match whence.cast_signed() {
            libc::SEEK_SET => SeekFrom::Start(offset.cast_unsigned()),
            libc::SEEK_CUR => SeekFrom::Current(offset),
            libc::SEEK_END => SeekFrom::End(offset),
            libc::SEEK_DATA => SeekFrom::Data(offset.cast_unsigned()),
            libc::SEEK_HOLE => SeekFrom::Hole(offset.cast_unsigned()),
            _ => return Err(Errno::INVAL),
        };
        Ok((Reply::Number(fs::seek(&self.get(id)?.fd, position)?), 0))
    }
}

pub fn write_all(fd: &OwnedFd, at: Position, bytes: &Bytes) -> Result<()> {
    let mut len = 0;
    while len < bytes.len() {
        let (offset, flags) = match at {
            Position::At(offset) => (Some(offset.saturating_add(len as u64)), 0),
            Position::End => (Some(0), libc::RWF_APPEND),
            _ => (None, 0),
        };
        len += Some(raw::write(fd.as_fd(), bytes.part(len..), offset, flags)?)
            .filter(|&it| it > 0)
            .ok_or(Errno::IO)?;
    }
    Ok(())
}
