//! The syscalls that show and change a file's attributes.

use linux_raw_sys::general::*;
use vmpl_outside::{Attributes, Change, FileOp, NewTime, Reply, Request, Space, Span, Time};

use super::walk::WRITE;
use super::{Body, Location, Volume};
use crate::prelude::*;

const LOOKUP_FLAGS: u32 = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH;

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn timespec(time: Time) -> [u64; 2] {
    [time.seconds.cast_unsigned(), time.nanoseconds.into()]
}

/// Splits a device number into its major and minor halves.
fn halves(device: u64) -> u64 {
    pair(
        (device >> 8 & 0xfff | device >> 32 & !0xfff) as u32,
        (device & 0xff | device >> 12 & 0xffff_ff00) as u32,
    )
}

impl Task<'_> {
    fn stat(&self, at: &Location, node: &Inode) -> Result<Attributes> {
        let mut attributes = self.kernel.attributes(node, at)?;
        match &node.body {
            Body::File(_) if self.kernel.fs.stored.backing(node).is_some() => {
                attributes.blocks = attributes.size.div_ceil(PAGE) * (PAGE / 512)
            }
            Body::File(it) if !node.is_outside() => {
                attributes.blocks = it.pages.borrow().len() as u64 * (PAGE / 512)
            }
            Body::Link { target, .. } => attributes.size = target.len() as u64,
            _ => {}
        }
        Ok(attributes)
    }

    fn put_stat(&self, into: Address, it: Attributes) -> Result {
        let [[a, b], [c, d], [e, f]] = [it.accessed, it.modified, it.changed].map(timespec);
        #[rustfmt::skip]
        let stat = [
            it.device, it.inode, it.links.into(), pair(it.mode, it.uid), it.gid.into(), it.special_device,
            it.size, it.block_size.into(), it.blocks, a, b, c, d, e, f, 0, 0, 0,
        ];
        self.put(into, &stat)
    }

    pub fn sys_newfstatat(&self, start: i32, path: Address, into: Address, flags: u32) -> Result {
        only(flags, LOOKUP_FLAGS | AT_NO_AUTOMOUNT | AT_STATX_SYNC_TYPE)?;
        let (at, node) = self.find(start, path, flags)?;
        self.put_stat(into, self.stat(&at, &node)?)
    }

    pub fn sys_fstat(&self, fd: u32, into: Address) -> Result {
        let file = self.any_file(fd)?;
        self.put_stat(into, self.stat(&file.at, &file.inode)?)
    }

    pub fn sys_statx(
        &self,
        start: i32,
        path: Address,
        flags: u32,
        _wanted: u32,
        into: Address,
    ) -> Result {
        only(flags, LOOKUP_FLAGS | AT_NO_AUTOMOUNT | AT_STATX_SYNC_TYPE)?;
        let (at, node) = self.find(start, path, flags)?;
        let it = self.stat(&at, &node)?;
        let [[a, b], [c, d], [e, f]] = [it.accessed, it.changed, it.modified].map(timespec);
        #[rustfmt::skip]
        let known = [
            pair(STATX_BASIC_STATS, it.block_size), 0, pair(it.links, it.uid), pair(it.gid, it.mode), it.inode,
            it.size, it.blocks, 0, a, b, 0, 0, c, d, e, f, halves(it.special_device), halves(it.device),
        ];
        self.put(into, &[&known[..], &[0; 14]].concat()[..])
    }

    pub fn sys_statfs(&self, path: Address, into: Address) -> Result {
        let (at, node) = self.find(AT_FDCWD, path, 0)?;
        self.put_statfs(into, &at, &node)
    }

    pub fn sys_fstatfs(&self, fd: u32, into: Address) -> Result {
        let file = self.any_file(fd)?;
        self.put_statfs(into, &file.at, &file.inode)
    }

    fn put_statfs(&self, into: Address, at: &Location, node: &Inode) -> Result {
        const HAS_FLAGS: u64 = 0x20;
        let (kernel, device) = (self.kernel, node.attributes.borrow().device);
        let vault = kernel.fs.stored.vault(node);
        let it = if node.is_outside() || vault.is_some() {
            let at = vault.map_or(at.clone(), |it| Location::nowhere(it.path.clone()));
            match at.as_target(|target| kernel.link.call(Request::Space(target)))? {
                Reply::Space(space) => space,
                _ => return Err(kernel.link.misfit()),
            }
        } else {
            let (blocks, free) = (kernel.system.memory / PAGE, kernel.free_memory() / PAGE);
            Space {
                kind: if device == Volume::Processes as u64 {
                    PROC_SUPER_MAGIC
                } else {
                    TMPFS_MAGIC
                }
                .into(),
                block_size: PAGE as u32,
                blocks,
                free_blocks: free,
                available_blocks: free,
                files: blocks,
                free_files: free,
                id: device,
                flags: 0,
            }
        };
        let size = it.block_size.into();
        #[rustfmt::skip]
        let statfs = [
            it.kind, size, it.blocks, it.free_blocks, it.available_blocks, it.files, it.free_files, it.id, 255,
            size, it.flags | HAS_FLAGS, 0, 0, 0, 0,
        ];
        self.put(into, &statfs)
    }

    pub fn sys_faccessat2(&self, start: i32, path: Address, rights: u32, flags: u32) -> Result {
        only(rights, 7)?;
        only(flags, LOOKUP_FLAGS | AT_EACCESS)?;
        let (at, node) = self.find(start, path, flags)?;
        if rights == 0 {
            return Ok(());
        }
        let attributes = self.attributes_to_judge(&node, &at)?;
        let ids = self.process.credentials.borrow().clone();
        require(
            attributes.is_none_or(|it| ids.may(&it, rights, flags & AT_EACCESS == 0)),
            EACCES,
        )?;
        match node.is_outside() {
            true => {
                at.as_target(|target| self.kernel.link.order(Request::Access { target, rights }))
            }
            false => Ok(()),
        }
    }

    /// Makes the change, with no more checks.
    pub(super) fn change_file(&self, node: &Inode, at: &Location, change: Change) -> Result {
        let (kernel, old) = (self.kernel, *node.attributes.borrow());
        if node.is_outside() {
            let new =
                at.as_target(|target| kernel.ask_attributes(Request::Change(target, change)))?;
            node.touch_outside();
            kernel.close_recent_of(node);
            if node.is_directory() && matches!(change, Change::Mode(_) | Change::Owner(..)) {
                // Only the server knows which names can still be reached.
                kernel.link.changes.update(|it| it + 1);
            }
            kernel.update(node, new);
        } else {
            if let Some(vault) = kernel.fs.stored.vault(node) {
                vault.prepare(kernel, node, change)?;
            }
            let (mut it, now) = (node.attributes.borrow_mut(), kernel.clock.date());
            let time = |new, old| match new {
                NewTime::Keep => old,
                NewTime::Now => now,
                NewTime::At(time) => time,
            };
            it.changed = now;
            match change {
                Change::Mode(mode) => it.mode = it.mode & S_IFMT | mode,
                Change::Owner(uid, gid) => {
                    (it.uid, it.gid) = (uid.unwrap_or(it.uid), gid.unwrap_or(it.gid))
                }
                Change::Times([a, m]) => {
                    (it.accessed, it.modified) = (time(a, it.accessed), time(m, it.modified))
                }
                Change::Size(size) => (it.size, it.modified) = (size, now),
                Change::Allocate {
                    span,
                    keep_size: false,
                } => it.size = it.size.max(span.end),
                Change::Allocate { .. } => {}
            }
        }
        if let (Body::File(contents), Change::Size(size)) = (&node.body, change) {
            contents.truncate(kernel, node, old.size, size);
        }
        Ok(())
    }

    /// For the changes that are the owner's to make.
    fn change_attributes(&self, (at, node): (Location, Rc<Inode>), change: Change) -> Result {
        self.permitted(FileOp::Attributes, &at, || {
            if let Some(it) = self.attributes_to_judge(&node, &at)? {
                let ids = self.process.credentials.borrow();
                match change {
                    _ if ids.is_root() => {}
                    Change::Owner(None, None) => {}
                    Change::Times([NewTime::Now, NewTime::Now]) => {
                        require(ids.owns(it.uid) || ids.may(&it, WRITE, false), EACCES)?
                    }
                    Change::Owner(uid, gid) => {
                        let is_member =
                            gid.is_none_or(|gid| gid == it.gid || ids.is_in(gid, false));
                        require(
                            ids.owns(it.uid) && uid.is_none_or(|uid| uid == it.uid) && is_member,
                            EPERM,
                        )?;
                    }
                    _ => require(ids.owns(it.uid), EPERM)?,
                }
            }
            self.change_file(&node, &at, change)
        })
    }

    fn find_open(&self, fd: u32) -> Result<(Location, Rc<Inode>)> {
        self.file(fd).map(|it| (it.location(), it.inode.clone()))
    }

    pub fn sys_fchmod(&self, fd: u32, mode: u32) -> Result {
        self.change_attributes(self.find_open(fd)?, Change::Mode(mode & 0o7777))
    }

    pub fn sys_fchmodat2(&self, start: i32, path: Address, mode: u32, flags: u32) -> Result {
        only(flags, LOOKUP_FLAGS)?;
        let found = self.find(start, path, flags)?;
        require(found.1.kind() != S_IFLNK, EOPNOTSUPP)?;
        self.change_attributes(found, Change::Mode(mode & 0o7777))
    }

    pub fn sys_fchown(&self, fd: u32, uid: u32, gid: u32) -> Result {
        self.change_attributes(self.find_open(fd)?, owner(uid, gid))
    }

    pub fn sys_fchownat(
        &self,
        start: i32,
        path: Address,
        uid: u32,
        gid: u32,
        flags: u32,
    ) -> Result {
        only(flags, LOOKUP_FLAGS)?;
        self.change_attributes(self.find(start, path, flags)?, owner(uid, gid))
    }

    pub fn sys_utimensat(&self, start: i32, path: Address, times: Address, flags: u32) -> Result {
        only(flags, LOOKUP_FLAGS)?;
        let time = |[seconds, nanoseconds]: [i64; 2]| match u32::try_from(nanoseconds) {
            Ok(UTIME_NOW) => Ok(NewTime::Now),
            Ok(UTIME_OMIT) => Ok(NewTime::Keep),
            Ok(nanoseconds @ ..1_000_000_000) => Ok(NewTime::At(Time {
                seconds,
                nanoseconds,
            })),
            _ => Err(EINVAL),
        };
        let [accessed, modified] = self
            .get_optional(times)?
            .unwrap_or([[0, UTIME_NOW.into()]; 2])
            .map(time);
        let found = match path.non_null() {
            None if start != AT_FDCWD => self.find_open(start.cast_unsigned())?,
            _ => self.find(start, path, flags)?,
        };
        self.change_attributes(found, Change::Times([accessed?, modified?]))
    }

    pub fn sys_ftruncate(&self, fd: u32, size: i64) -> Result {
        require(size >= 0, EINVAL)?;
        self.truncate(&*self.file(fd)?, size)
    }

    pub(super) fn truncate(&self, file: &File, size: i64) -> Result {
        require(file.inode.is_regular() && file.can_write(), EINVAL)?;
        let size = size.cast_unsigned();
        if size > file.inode.size() {
            self.size_limit(size - 1)?;
        }
        self.change_file(&file.inode, &file.at, Change::Size(size))
    }

    pub fn sys_fallocate(&self, fd: u32, mode: u32, start: i64, len: i64) -> Result {
        let file = self.file(fd)?;
        require(start >= 0 && len > 0, EINVAL)?;
        let is_in_memory =
            !file.inode.is_outside() && self.kernel.fs.stored.backing(&file.inode).is_none();
        let punches = mode == FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE && is_in_memory;
        require(mode & !FALLOC_FL_KEEP_SIZE == 0 || punches, EOPNOTSUPP)?;
        require(file.can_write(), EBADF)?;
        require(
            file.inode.is_regular(),
            if file.inode.kind() == S_IFIFO {
                ESPIPE
            } else {
                ENODEV
            },
        )?;
        let span = Span {
            start: start.cast_unsigned(),
            end: start.checked_add(len).ok_or(EFBIG)?.cast_unsigned(),
        };
        if let (Body::File(contents), true) = (&file.inode.body, punches) {
            contents.punch_hole(self.kernel, &file.inode, span);
            return Ok(());
        }
        self.size_limit(span.end - 1)?;
        require(
            !is_in_memory || len.cast_unsigned() <= self.kernel.free_memory(),
            ENOSPC,
        )?;
        self.change_file(
            &file.inode,
            &file.at,
            Change::Allocate {
                span,
                keep_size: mode != 0,
            },
        )
    }

    /// Every call about extended attributes, of which no file has any here.
    pub fn sys_xattr(&self, path: Address, flags: u32) -> Result {
        self.find(AT_FDCWD, path, flags).and(Err(EOPNOTSUPP))
    }
}

fn owner(uid: u32, gid: u32) -> Change {
    let [uid, gid] = [uid, gid].map(|id| (id != u32::MAX).then_some(id));
    Change::Owner(uid, gid)
}

impl Kernel {
    pub(crate) fn free_memory(&self) -> u64 {
        self.system
            .memory
            .saturating_sub(self.machine.memory_used())
    }
}
