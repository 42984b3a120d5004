//! Shows and changes the attributes of files, and says how far they can be cached.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{
    self, Access, AtFlags, CWD, FallocateFlags, FileType, Gid, Mode, StatFs, Statx, StatxFlags,
    StatxTimestamp, Timespec, Timestamps, Uid,
};
use rustix::io::{Errno, Result};
use vmpl_outside::{Attributes, Change, HandleId, NewTime, Reply, Space, Stability, Target, Time};

use crate::Answer;
use crate::handles::{Handles, path_of};
use crate::limits::MAX_REMEMBERED;

/// After so many seconds, a further change must show in a file's times. It allows for coarse times,
/// and for a host whose clock is a little off.
const SETTLING_TIME: i64 = 3;
const WANTED: StatxFlags = StatxFlags::BASIC_STATS.union(StatxFlags::MNT_ID);

#[derive(Clone, Copy)]
struct Mount {
    is_read_only: bool,
    is_generated: bool,
}

#[derive(Default)]
pub struct Mounts(HashMap<(u64, u64), Mount>);

fn time(it: StatxTimestamp) -> Time {
    Time {
        seconds: it.tv_sec,
        nanoseconds: it.tv_nsec,
    }
}

impl Mounts {
    pub fn of_fd(&mut self, fd: BorrowedFd) -> Result<Attributes> {
        self.describe(fs::statx(fd, c"", AtFlags::EMPTY_PATH, WANTED)?, |_| {
            fs::fstatfs(fd)
        })
    }

    /// It does not follow a link at the end.
    pub fn of_path(&mut self, path: &[u8]) -> Result<Attributes> {
        let directory = &path[..path
            .iter()
            .rposition(|&it| it == b'/')
            .map_or(0, |it| it + 1)];
        let found = fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, WANTED)?;
        self.describe(found, |is_link| {
            fs::statfs(if is_link { directory } else { path })
        })
    }

    fn describe(
        &mut self,
        it: Statx,
        file_system: impl FnOnce(bool) -> Result<StatFs>,
    ) -> Result<Attributes> {
        let (device, mode) = (
            fs::makedev(it.stx_dev_major, it.stx_dev_minor),
            it.stx_mode.into(),
        );
        let kind = FileType::from_raw_mode(mode);
        if self.0.len() > MAX_REMEMBERED {
            self.0.clear();
        }
        let mount = match self.0.entry((it.stx_mnt_id, device)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => {
                let found = file_system(kind == FileType::Symlink)?;
                *slot.insert(Mount {
                    is_read_only: found.f_flags.cast_unsigned() & libc::ST_RDONLY != 0,
                    is_generated: [
                        libc::PROC_SUPER_MAGIC,
                        libc::SYSFS_MAGIC,
                        libc::CGROUP2_SUPER_MAGIC,
                    ]
                    .contains(&found.f_type),
                })
            }
        };
        // A link never changes. It can only be replaced.
        let is_settled = crate::now().seconds.saturating_sub(it.stx_ctime.tv_sec) >= SETTLING_TIME
            || kind == FileType::Symlink;
        let stability = match mount {
            Mount {
                is_generated: true, ..
            } => Stability::Generated,
            _ if !is_settled => Stability::Changing,
            Mount {
                is_read_only: true, ..
            } => Stability::Fixed,
            _ => Stability::Settled,
        };
        Ok(Attributes {
            device,
            inode: it.stx_ino,
            mode,
            links: it.stx_nlink,
            uid: it.stx_uid,
            gid: it.stx_gid,
            special_device: fs::makedev(it.stx_rdev_major, it.stx_rdev_minor),
            size: it.stx_size,
            blocks: it.stx_blocks,
            block_size: it.stx_blksize,
            accessed: time(it.stx_atime),
            modified: time(it.stx_mtime),
            changed: time(it.stx_ctime),
            stability,
            is_watched: false,
        })
    }
}

fn following(follows: bool) -> AtFlags {
    if follows {
        AtFlags::empty()
    } else {
        AtFlags::SYMLINK_NOFOLLOW
    }
}

/// `fd` is for the changes that only an open file takes.
fn apply(change: Change, (path, follows): (&[u8], bool), fd: Option<BorrowedFd>) -> Result<()> {
    let stamp = |new| match new {
        NewTime::Keep => Timespec {
            tv_sec: 0,
            tv_nsec: fs::UTIME_OMIT,
        },
        NewTime::Now => Timespec {
            tv_sec: 0,
            tv_nsec: fs::UTIME_NOW,
        },
        NewTime::At(it) => Timespec {
            tv_sec: it.seconds,
            tv_nsec: it.nanoseconds.into(),
        },
    };
    match (change, fd) {
        (Change::Mode(mode), _) => fs::chmod(path, Mode::from_bits_truncate(mode)),
        (Change::Owner(Some(u32::MAX), _) | Change::Owner(_, Some(u32::MAX)), _) => {
            Err(Errno::INVAL)
        }
        (Change::Owner(uid, gid), _) => fs::chownat(
            CWD,
            path,
            uid.map(Uid::from_raw),
            gid.map(Gid::from_raw),
            following(follows),
        ),
        (Change::Times([accessed, modified]), _) => {
            let times = Timestamps {
                last_access: stamp(accessed),
                last_modification: stamp(modified),
            };
            fs::utimensat(CWD, path, &times, following(follows))
        }
        (Change::Size(size), Some(fd)) => fs::ftruncate(fd, size),
        (Change::Allocate { span, keep_size }, Some(fd)) if span.is_valid() => {
            let flags = if keep_size {
                FallocateFlags::KEEP_SIZE
            } else {
                FallocateFlags::empty()
            };
            fs::fallocate(fd, flags, span.start, span.end - span.start)
        }
        _ => Err(Errno::INVAL),
    }
}

/// A file that a question is about.
struct Subject {
    path: Vec<u8>,
    follows: bool,
    /// It is in a worker's read-only root.
    is_read_only: bool,
    /// What `path` leads to.
    _held: Option<OwnedFd>,
}

impl Handles {
    pub fn attributes(&mut self, target: Target) -> Result<Attributes> {
        match (&mut self.namespace, target) {
            (Some(namespace), _) => namespace.stat(target, &self.all, &mut self.mounts),
            (None, Target::Handle(id)) => self
                .mounts
                .of_fd(self.all.get(&id).ok_or(Errno::BADF)?.fd.as_fd()),
            (None, Target::Path(path)) => self.mounts.of_path(&self.places.translate(path)?),
        }
    }

    pub fn stat(&mut self, target: Target) -> Answer {
        Ok((Reply::Attributes(self.attributes(target)?), 0))
    }

    /// The reply to a flush or a lock. The attributes of a watched file spare the kernel a round trip.
    pub fn stat_if_watched(&mut self, id: HandleId) -> (Reply, usize) {
        let is_opened = self.namespace.as_ref().is_some_and(|it| it.has_opened(id));
        let found = is_opened.then(|| self.attributes(Target::Handle(id)));
        let watched = found.and_then(Result::ok).filter(|it| it.is_watched);
        (watched.map_or(Reply::Done, Reply::Attributes), 0)
    }

    pub fn change(&mut self, target: Target, change: Change) -> Answer {
        if let Some(namespace) = &mut self.namespace {
            let act = |fd: BorrowedFd, change| apply(change, (&path_of(fd), true), Some(fd));
            namespace.change(target, change, &self.all, act)?;
        } else {
            let (path, follows) = self.path(target)?;
            let fd = match target {
                Target::Handle(id) => Some(self.get(id)?.fd.as_fd()),
                Target::Path(_) => None,
            };
            apply(change, (&path, follows), fd)?;
        }
        if let (Change::Size(size), Target::Handle(id)) = (change, target) {
            self.note_size(id, size);
        }
        self.stat(target)
    }

    fn subject(&mut self, target: Target) -> Result<Subject> {
        let found = (self.namespace.as_mut()).map(|it| it.inspect(target, &self.all));
        let (held, is_read_only) = found.transpose()?.unzip();
        let (path, follows) = match &held {
            // This leads to the file itself, even if that is a link.
            Some(fd) => (path_of(fd.as_fd()), true),
            None => self.path(target)?,
        };
        Ok(Subject {
            path,
            follows,
            is_read_only: is_read_only == Some(true),
            _held: held,
        })
    }

    pub fn access(&mut self, target: Target, rights: u32) -> Result<()> {
        let (it, rights) = (self.subject(target)?, Access::from_bits_retain(rights));
        if it.is_read_only && rights.contains(Access::WRITE_OK) {
            return Err(Errno::ROFS);
        }
        fs::accessat(
            CWD,
            &it.path,
            rights,
            following(it.follows) | AtFlags::EACCESS,
        )
    }

    pub fn space(&mut self, target: Target) -> Answer {
        let subject = self.subject(target)?;
        let (kind, mut it) = (
            fs::statfs(&subject.path)?.f_type.cast_unsigned(),
            fs::statvfs(&subject.path)?,
        );
        if subject.is_read_only {
            it.f_flag |= fs::StatVfsMountFlags::RDONLY;
        }
        let space = Space {
            kind,
            block_size: it.f_frsize as u32,
            blocks: it.f_blocks,
            free_blocks: it.f_bfree,
            available_blocks: it.f_bavail,
            files: it.f_files,
            free_files: it.f_ffree,
            id: it.f_fsid,
            flags: it.f_flag.bits(),
        };
        Ok((Reply::Space(space), 0))
    }
}
