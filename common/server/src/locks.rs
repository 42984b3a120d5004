//! The enclave's locks against everyone else, and its claims on the files that it has mapped.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::os::fd::{AsFd, OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, Result};
use vmpl_outside::{HandleId, LockKind, Locking, Position, Reply, Span};
use vmpl_shared::{Bytes, PAGE_SIZE};

use crate::Answer;
use crate::files::write_all;
use crate::handles::{Handles, path_of};
use crate::limits::MAX_CLAIMED_PAGES;

const PAGE: u64 = PAGE_SIZE as u64;

/// A device and an inode.
pub type Identity = (u64, u64);

#[derive(Default)]
pub struct Locks {
    /// The locks go with the last of these.
    pub handles: usize,
    /// The one open file that owns them all.
    owner: Option<OwnedFd>,
    /// While the file is claimed: a hash of each page as the enclave last saw it.
    seen: Option<BTreeMap<u64, u64>>,
}

/// Zeros at the end do not count, so that a page hashes alike when the file grows.
fn hash(page: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(&page[..page.iter().rposition(|&it| it != 0).map_or(0, |it| it + 1)]);
    hasher.finish()
}

fn hash_in_file(fd: &OwnedFd, index: u64) -> Result<u64> {
    let mut page = [0; PAGE_SIZE];
    rustix::io::pread(fd, &mut page, index * PAGE).map(|_| hash(&page))
}

fn describe(span: Span, kind: Option<LockKind>) -> Result<libc::flock> {
    let l_type = match kind {
        _ if !span.is_valid() => return Err(Errno::INVAL),
        Some(LockKind::Shared) => libc::F_RDLCK,
        Some(LockKind::Exclusive) => libc::F_WRLCK,
        None => libc::F_UNLCK,
    };
    Ok(libc::flock {
        l_type: l_type as i16,
        l_whence: 0,
        l_start: span.start.cast_signed(),
        l_len: if span.end == Span::ALL.end {
            0
        } else {
            (span.end - span.start).cast_signed()
        },
        l_pid: 0,
    })
}

fn control(fd: &OwnedFd, argument: FcntlArg) -> Result<()> {
    fcntl(fd, argument)
        .map(drop)
        .map_err(|errno| Errno::from_raw_os_error(errno as i32))
}

impl Handles {
    fn locks_of(&mut self, id: HandleId) -> Result<(&OwnedFd, &mut Locks)> {
        let handle = self.all.get(&id).ok_or(Errno::BADF)?;
        Ok((
            &handle.fd,
            handle
                .identity
                .and_then(|it| self.locks.get_mut(&it))
                .ok_or(Errno::BADF)?,
        ))
    }

    pub fn lock(&mut self, id: HandleId, action: Locking) -> Answer {
        let is_first = self.locks_of(id)?.1.owner.is_none();
        let may_write = is_first && (self.namespace.as_mut()).is_none_or(|it| it.may_write(id));
        let (fd, locks) = self.locks_of(id)?;
        if is_first {
            // A later lock may be of the other kind, and through another handle.
            let is_file =
                fs::FileType::from_raw_mode(fs::fstat(fd)?.st_mode) == fs::FileType::RegularFile;
            let needs_more = may_write && is_file && !fs::fcntl_getfl(fd)?.contains(OFlags::RDWR);
            let reopened = needs_more.then(|| {
                fs::open(
                    path_of(fd.as_fd()),
                    OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK,
                    Mode::empty(),
                )
            });
            locks.owner = Some(
                reopened
                    .and_then(Result::ok)
                    .map_or_else(|| rustix::io::fcntl_dupfd_cloexec(fd, 0), Ok)?,
            );
        }
        let owner = locks.owner.as_ref().expect("it has just been opened");
        let set = |span, kind| control(owner, FcntlArg::F_OFD_SETLK(&describe(span, kind)?));
        match action {
            Locking::Bytes(span, kind) => set(span, kind),
            Locking::File(None) => fs::flock(owner, FlockOperation::Unlock),
            Locking::File(Some(LockKind::Shared)) => {
                fs::flock(owner, FlockOperation::NonBlockingLockShared)
            }
            Locking::File(Some(LockKind::Exclusive)) => {
                fs::flock(owner, FlockOperation::NonBlockingLockExclusive)
            }
            Locking::Claim => set(Span::ALL, Some(LockKind::Exclusive))
                .map(|()| locks.seen = Some(BTreeMap::new())),
            Locking::Unclaim => {
                locks.seen = None;
                Ok(())
            }
            Locking::Test(span, kind) => {
                let mut found = describe(span, Some(kind))?;
                control(owner, FcntlArg::F_OFD_GETLK(&mut found))?;
                let start = found.l_start.cast_unsigned();
                let span = Span {
                    start,
                    end: if found.l_len == 0 {
                        Span::ALL.end
                    } else {
                        start + found.l_len.cast_unsigned()
                    },
                };
                let reply = match found.l_type.into() {
                    libc::F_RDLCK => Reply::Conflict(span, LockKind::Shared),
                    libc::F_WRLCK => Reply::Conflict(span, LockKind::Exclusive),
                    _ => Reply::Done,
                };
                return Ok((reply, 0));
            }
        }?;
        Ok(match action {
            Locking::Bytes(_, Some(_)) | Locking::File(Some(_)) | Locking::Claim => {
                self.stat_if_watched(id)
            }
            _ => (Reply::Done, 0),
        })
    }

    /// The kernel reads whole pages, and keeps those that it has.
    pub fn note_read(&mut self, id: HandleId, offset: u64, bytes: &Bytes) -> Result<()> {
        if self.namespace.is_some() && self.locks_of(id).is_ok_and(|it| it.1.seen.is_some()) {
            let claims = self.locks.values().filter_map(|it| it.seen.as_ref());
            let pages = claims.map(BTreeMap::len).sum::<usize>() + bytes.len().div_ceil(PAGE_SIZE);
            (pages <= MAX_CLAIMED_PAGES)
                .then_some(())
                .ok_or(Errno::NOMEM)?;
        }
        if let Ok((
            _,
            Locks {
                seen: Some(seen), ..
            },
        )) = self.locks_of(id)
        {
            for (index, page) in (offset / PAGE..).zip(bytes.to_vec().chunks(PAGE_SIZE)) {
                seen.entry(index).or_insert_with(|| hash(page));
            }
        }
        Ok(())
    }

    pub fn note_size(&mut self, id: HandleId, size: u64) {
        if let Ok((
            _,
            Locks {
                seen: Some(seen),
                owner: Some(owner),
                ..
            },
        )) = self.locks_of(id)
        {
            let was_seen = seen.split_off(&(size / PAGE)).contains_key(&(size / PAGE));
            seen.extend(
                hash_in_file(owner, size / PAGE)
                    .ok()
                    .filter(|_| was_seen)
                    .map(|it| (size / PAGE, it)),
            );
        }
    }

    /// EBUSY if the file is claimed, and someone else has changed a page that this would overwrite.
    pub fn guarded_write(&mut self, id: HandleId, at: Position, bytes: &Bytes) -> Result<()> {
        let (fd, locks) = self.locks_of(id)?;
        let (Some(seen), Some(owner), Position::At(start)) = (&mut locks.seen, &locks.owner, at)
        else {
            return write_all(fd, at, bytes);
        };
        let pages = start / PAGE..start.saturating_add(bytes.len() as u64).div_ceil(PAGE);
        for (&index, &expected) in seen.range(pages.clone()) {
            (hash_in_file(owner, index)? == expected)
                .then_some(())
                .ok_or(Errno::BUSY)?;
        }
        let written = write_all(fd, at, bytes);
        seen.range_mut(pages)
            .try_for_each(|(&index, hash)| hash_in_file(owner, index).map(|it| *hash = it))
            .and(written)
    }
}
