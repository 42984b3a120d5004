//! Holds the guest's byte-range locks on the host.
//!
//! All locks on one file share one open file description, whose OFD locks are their union. Nothing
//! here waits: the guest's kernel asks again, in a sleep that a signal can end.

use std::fs::File;
use std::io::{Error, Result};
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;

/// As a last byte: however far the file grows.
pub const END: u64 = i64::MAX.cast_unsigned();
/// Bounds the time that a request can take.
const MAX_LOCKS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Read,
    Write,
    Unlock,
}

impl Kind {
    pub fn from_raw(raw: i32) -> Result<Self> {
        let mut kinds = [Self::Read, Self::Write, Self::Unlock].into_iter();
        Ok(kinds.find(|kind| kind.raw() == raw).ok_or(Errno::INVAL)?)
    }

    pub fn raw(self) -> i32 {
        match self {
            Self::Read => libc::F_RDLCK,
            Self::Write => libc::F_WRLCK,
            Self::Unlock => libc::F_UNLCK,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lock {
    /// A process of the guest, or an open file.
    pub owner: u64,
    pub kind: Kind,
    pub bytes: RangeInclusive<u64>,
}

impl Lock {
    fn overlaps(&self, other: &Self) -> bool {
        self.bytes.start() <= other.bytes.end() && other.bytes.start() <= self.bytes.end()
    }

    /// The parts on either side of `other`.
    fn without(&self, other: &Self) -> impl Iterator<Item = Self> + use<> {
        let (&start, &end) = (self.bytes.start(), self.bytes.end());
        let before = other
            .bytes
            .start()
            .checked_sub(1)
            .map(|last| start..=end.min(last));
        let after = start.max(other.bytes.end() + 1)..=end;
        let parts = before
            .into_iter()
            .chain([after])
            .filter(|bytes| !bytes.is_empty());
        let (owner, kind) = (self.owner, self.kind);
        parts.map(move |bytes| Self { owner, kind, bytes })
    }
}

/// The guest's locks on one file.
pub struct Locks {
    file: Arc<File>,
    held: Vec<Lock>,
    /// Whether the host sees one lock on the whole file instead.
    is_claimed: bool,
}

impl Locks {
    pub fn new(file: Arc<File>) -> Self {
        Self {
            file,
            held: Vec::new(),
            is_claimed: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// A lock of the host's, or of another guest's, that stands in the way of `lock`.
    pub fn obstacle(&self, lock: &Lock) -> Result<Option<Lock>> {
        let found = fcntl(&self.file, libc::F_OFD_GETLK, lock.kind, &lock.bytes)?;
        Ok(Some(found).filter(|found| found.kind != Kind::Unlock))
    }

    /// Keeps everybody outside this guest from locking any part of the file, until the guest's last
    /// lock is gone. That is for a file that the guest maps, since the two sides share no memory.
    pub fn claim(&mut self) -> Result<()> {
        if self.is_claimed {
            return Ok(());
        }
        let mut kind = Kind::Write;
        if !fcntl_getfl(&self.file)?.intersects(OFlags::ACCMODE) {
            if fcntl(&self.file, libc::F_OFD_GETLK, kind, &(0..=END))?.kind != Kind::Unlock {
                return Err(Errno::AGAIN.into());
            }
            kind = Kind::Read;
        }
        fcntl(&self.file, libc::F_OFD_SETLK, kind, &(0..=END))?;
        self.is_claimed = true;
        Ok(())
    }

    pub fn set(&mut self, lock: Lock) -> Result<()> {
        let others = self.held.iter();
        let mut others = others.filter(|held| held.owner != lock.owner && held.overlaps(&lock));
        let mut changes = vec![lock.clone()];
        if lock.kind == Kind::Unlock {
            for other in others {
                changes = changes
                    .iter()
                    .flat_map(|part| part.without(other))
                    .collect();
            }
        } else if others.any(|other| other.kind == Kind::Write || lock.kind == Kind::Write) {
            return Err(Errno::AGAIN.into());
        }
        let splits = |held: &Lock| held.owner == lock.owner && held.without(&lock).count() == 2;
        if self.held.len() >= MAX_LOCKS
            && (lock.kind != Kind::Unlock || self.held.iter().any(splits))
        {
            return Err(Errno::NOLCK.into());
        }
        for change in changes.iter().filter(|_| !self.is_claimed) {
            fcntl(&self.file, libc::F_OFD_SETLK, change.kind, &change.bytes)?;
        }

        let is_replaced = |held: &mut Lock| held.owner == lock.owner && held.overlaps(&lock);
        let replaced = Vec::from_iter(self.held.extract_if(.., is_replaced));
        self.held
            .extend(replaced.iter().flat_map(|held| held.without(&lock)));
        if lock.kind != Kind::Unlock {
            self.held.push(lock);
        }
        Ok(())
    }

    /// Gives up every lock. The description may live on, in a handle.
    pub fn clear(self) -> Result<()> {
        fcntl(&self.file, libc::F_OFD_SETLK, Kind::Unlock, &(0..=END)).map(drop)
    }
}

#[expect(unsafe_code, reason = "rustix has no OFD locks")]
fn fcntl(file: &File, command: i32, kind: Kind, bytes: &RangeInclusive<u64>) -> Result<Lock> {
    let (start, end) = (bytes.start().cast_signed(), bytes.end().cast_signed());
    let mut lock = libc::flock {
        l_type: kind.raw() as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start,
        l_len: if end == i64::MAX { 0 } else { end - start + 1 },
        l_pid: 0,
    };
    // SAFETY: both commands take a `flock`, which lives through the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } != 0 {
        return Err(Error::last_os_error());
    }
    let (start, length) = (lock.l_start.cast_unsigned(), lock.l_len.cast_unsigned());
    Ok(Lock {
        owner: 0,
        kind: Kind::from_raw(lock.l_type.into())?,
        bytes: start..=length.checked_sub(1).map_or(END, |rest| start + rest),
    })
}
