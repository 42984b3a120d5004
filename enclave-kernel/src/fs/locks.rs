//! The locks of `fcntl` and `flock`.
//!
//! The kernel settles conflicts between its own processes. On an outside file, the server holds the
//! union of their locks against everyone else.

use linux_raw_sys::general::*;
use vmpl_outside::{LockKind, Locking, Reply, Request, Span};

use crate::outside::Handle;
use crate::prelude::*;

/// Of one file.
const MAX_LOCKS: usize = 4096;

#[derive(Clone, Copy)]
struct Lock {
    /// The address of a table of descriptors, or of an open file.
    owner: usize,
    /// -1 for a lock of an open file.
    pid: i32,
    span: Span,
    kind: LockKind,
}

#[derive(Default)]
pub struct Locks {
    bytes: RefCell<Vec<Lock>>,
    /// Those of `flock`, which never conflict with the others.
    whole: RefCell<Vec<Lock>>,
    queue: WaitQueue,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Flock {
    kind: u16,
    whence: u16,
    padding: u32,
    start: i64,
    len: i64,
    pid: i32,
    more_padding: u32,
}

fn conflict(locks: &[Lock], owner: usize, span: Span, kind: LockKind) -> Option<Lock> {
    let excludes = |it: &&Lock| kind == LockKind::Exclusive || it.kind == LockKind::Exclusive;
    locks
        .iter()
        .filter(|it| it.owner != owner && it.span.overlaps(span))
        .find(excludes)
        .copied()
}

/// Takes `span` out of the locks of `owner`. Returns whether there was anything to take.
fn cut(locks: &mut Vec<Lock>, owner: usize, span: Span) -> bool {
    let hit =
        Vec::from_iter(locks.extract_if(.., |it| it.owner == owner && it.span.overlaps(span)));
    for lock in &hit {
        let parts = [
            Span {
                end: span.start,
                ..lock.span
            },
            Span {
                start: span.end,
                ..lock.span
            },
        ];
        locks.extend(
            parts
                .into_iter()
                .filter(|it| it.is_valid())
                .map(|span| Lock { span, ..*lock }),
        );
    }
    !hit.is_empty()
}

/// Adds `new`, joined with its owner's neighbours of the same kind.
fn add(locks: &mut Vec<Lock>, mut new: Lock) {
    cut(locks, new.owner, new.span);
    let Lock {
        owner, kind, span, ..
    } = new;
    let touches = |it: &mut Lock| {
        (it.owner, it.kind) == (owner, kind)
            && (it.span.end == span.start || it.span.start == span.end)
    };
    for other in locks.extract_if(.., touches) {
        new.span = Span {
            start: new.span.start.min(other.span.start),
            end: new.span.end.max(other.span.end),
        };
    }
    locks.push(new);
}

fn post(handle: &Handle, action: Locking) {
    handle.link.post(Request::Lock {
        handle: handle.id,
        action,
    });
}

impl Locks {
    /// Unlocks outside what nobody holds of `span`.
    fn release_gaps(&self, handle: &Handle, span: Span) {
        let mut held = Vec::from_iter(
            self.bytes
                .borrow()
                .iter()
                .map(|it| it.span)
                .filter(|it| it.overlaps(span)),
        );
        held.sort_unstable_by_key(|it| it.start);
        let mut start = span.start;
        for next in held.into_iter().chain([Span {
            start: span.end,
            ..span
        }]) {
            if start < next.start {
                post(
                    handle,
                    Locking::Bytes(
                        Span {
                            start,
                            end: next.start,
                        },
                        None,
                    ),
                );
            }
            start = start.max(next.end);
        }
    }

    /// After a claim, which has locked everything.
    pub(super) fn restore(&self, handle: &Handle) {
        for lock in self
            .bytes
            .borrow()
            .iter()
            .filter(|it| it.kind == LockKind::Shared)
        {
            post(handle, Locking::Bytes(lock.span, Some(lock.kind)));
        }
        self.release_gaps(handle, Span::ALL);
    }
}

impl File {
    /// Where byte locks must be taken too.
    fn lock_handle(&self) -> Option<&Rc<Handle>> {
        self.at.handle.as_ref().filter(|_| !self.inode.is_claimed())
    }

    pub fn unlock(&self, owner: usize, span: Span) {
        let locks = &self.inode.locks;
        if cut(&mut locks.bytes.borrow_mut(), owner, span) {
            self.lock_handle()
                .inspect(|handle| locks.release_gaps(handle, span));
            locks.queue.wake(0);
        }
    }

    pub fn unlock_whole(&self) {
        let (locks, mut whole) = (&self.inode.locks, self.inode.locks.whole.borrow_mut());
        if cut(&mut whole, self.id(), Span::ALL) {
            self.at
                .handle
                .as_ref()
                .filter(|_| whole.is_empty())
                .inspect(|it| post(it, Locking::File(None)));
            locks.queue.wake(0);
        }
    }
}

impl Task<'_> {
    /// Takes `lock` in `list`, and through `outside`.
    fn acquire(
        &self,
        file: &File,
        list: &RefCell<Vec<Lock>>,
        lock: Lock,
        outside: Option<(&Rc<Handle>, Locking)>,
        waits: bool,
    ) -> Result {
        let locks = &file.inode.locks;
        require(list.borrow().len() < MAX_LOCKS, ENOLCK)?;
        if conflict(&list.borrow(), lock.owner, lock.span, lock.kind).is_some() {
            require(waits, EAGAIN)?;
            locks.queue.add(self.thread);
            return Err(WAIT);
        }
        let covers = |it: &Lock| {
            it.span.start <= lock.span.start
                && lock.span.end <= it.span.end
                && (it.kind == LockKind::Exclusive || it.kind == lock.kind)
        };
        if list.borrow().iter().any(covers) {
            // No outsider can be in the way.
            outside.inspect(|&(handle, action)| post(handle, action));
        } else if let Some((handle, action)) = outside {
            let attributes = match handle.link.order_on_file(Request::Lock {
                handle: handle.id,
                action,
            }) {
                Err(EAGAIN) if waits => return Err(self.try_again_soon()),
                result => result?,
            };
            // Whoever had the lock may have changed any file.
            self.kernel.expect_changes();
            if !self.kernel.renew(&file.inode, attributes)? {
                file.inode.end_lease();
            }
        }
        add(&mut list.borrow_mut(), lock);
        locks.queue.wake(0);
        Ok(())
    }

    pub fn sys_flock(&self, fd: u32, operation: u32) -> Result {
        let file = self.file(fd)?;
        let kind = match operation & !LOCK_NB {
            LOCK_SH => LockKind::Shared,
            LOCK_EX => LockKind::Exclusive,
            LOCK_UN => {
                file.unlock_whole();
                return Ok(());
            }
            _ => return Err(EINVAL),
        };
        let (lock, list) = (
            Lock {
                owner: file.id(),
                pid: -1,
                span: Span::ALL,
                kind,
            },
            &file.inode.locks.whole,
        );
        // As in Linux, the old lock goes before the new one is tried.
        if list
            .borrow()
            .iter()
            .any(|it| it.owner == lock.owner && it.kind != kind)
        {
            file.unlock_whole();
        }
        let outside = file
            .at
            .handle
            .as_ref()
            .map(|it| (it, Locking::File(Some(kind))));
        self.acquire(&file, list, lock, outside, operation & LOCK_NB == 0)
    }

    pub fn lock_bytes(&self, file: &File, command: u32, address: Address) -> Result {
        let flock: Flock = self.get(address)?;
        let span = self.span_of(file, &flock)?;
        let (owner, pid) = match command {
            F_GETLK | F_SETLK | F_SETLKW => (
                self.process.descriptors.borrow().id(),
                self.process.pid.cast_signed(),
            ),
            _ => require(flock.pid == 0, EINVAL).map(|()| (file.id(), -1))?,
        };
        let kind = match flock.kind.into() {
            F_RDLCK => LockKind::Shared,
            F_WRLCK => LockKind::Exclusive,
            F_UNLCK if !matches!(command, F_GETLK | F_OFD_GETLK) => {
                file.unlock(owner, span);
                return Ok(());
            }
            _ => return Err(EINVAL),
        };
        let lock = Lock {
            owner,
            pid,
            span,
            kind,
        };
        if matches!(command, F_GETLK | F_OFD_GETLK) {
            return self.put(address, &self.test_lock(file, lock, flock)?);
        }
        require(
            if kind == LockKind::Shared {
                file.can_read()
            } else {
                file.can_write()
            },
            EBADF,
        )?;
        let outside = file
            .lock_handle()
            .map(|it| (it, Locking::Bytes(span, Some(kind))));
        self.acquire(
            file,
            &file.inode.locks.bytes,
            lock,
            outside,
            matches!(command, F_SETLKW | F_OFD_SETLKW),
        )
    }

    fn span_of(&self, file: &File, flock: &Flock) -> Result<Span> {
        let base = match flock.whence.into() {
            SEEK_SET => 0,
            SEEK_CUR => file.object.seek(self, file, 0, SEEK_CUR).unwrap_or(0),
            SEEK_END => self.kernel.attributes(&file.inode, &file.at)?.size,
            _ => return Err(EINVAL),
        };
        let from = base.checked_add_signed(flock.start).ok_or(EINVAL)?;
        let to = if flock.len == 0 {
            Span::ALL.end
        } else {
            from.checked_add_signed(flock.len).ok_or(EINVAL)?
        };
        Some(Span {
            start: from.min(to),
            end: from.max(to),
        })
        .filter(|it| it.is_valid())
        .ok_or(EOVERFLOW)
    }

    fn test_lock(&self, file: &File, lock: Lock, asked: Flock) -> Result<Flock> {
        let mut found = conflict(
            &file.inode.locks.bytes.borrow(),
            lock.owner,
            lock.span,
            lock.kind,
        );
        if let Some(handle) = file.lock_handle().filter(|_| found.is_none()) {
            match handle.link.call(Request::Lock {
                handle: handle.id,
                action: Locking::Test(lock.span, lock.kind),
            })? {
                Reply::Conflict(span, kind) if span.is_valid() => {
                    found = Some(Lock {
                        owner: 0,
                        pid: -1,
                        span,
                        kind,
                    })
                }
                Reply::Done => {}
                _ => return Err(handle.link.misfit()),
            }
        }
        Ok(found.map_or(
            Flock {
                kind: F_UNLCK as u16,
                ..asked
            },
            |Lock {
                 pid, span, kind, ..
             }| Flock {
                kind: if kind == LockKind::Shared {
                    F_RDLCK
                } else {
                    F_WRLCK
                } as u16,
                whence: SEEK_SET as u16,
                start: span.start.cast_signed(),
                len: if span.end == Span::ALL.end {
                    0
                } else {
                    (span.end - span.start).cast_signed()
                },
                pid,
                ..asked
            },
        ))
    }
}
