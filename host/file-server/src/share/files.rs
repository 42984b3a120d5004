//! Open files and their locks.

use std::collections::hash_map;
use std::fs::File;
use std::io::Result;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustix::fs::{self, FileType, FlockOperation, OFlags};
use rustix::io::Errno;

use super::Share;
use crate::host;
use crate::locks::{Kind, Lock, Locks};
use crate::nodes::Id;

/// The bytes that SQLite locks in the `-shm` file of a database in WAL mode.
const WAL_LOCKS: RangeInclusive<u64> = 120..=128;

/// The flags of the guest's `open` that the host's gets. Each write says whether it appends.
pub(super) fn passed_on(flags: OFlags) -> OFlags {
    flags & (OFlags::ACCMODE | OFlags::TRUNC | OFlags::SYNC)
}

impl Share {
    /// Returns a handle. The guest's kernel serves devices, pipes and sockets itself.
    pub fn open(&mut self, node: Id, flags: OFlags) -> Result<Id> {
        if ![FileType::RegularFile, FileType::Directory].contains(&self.nodes.node(node)?.kind) {
            return Err(Errno::ACCESS.into());
        }
        let flags = passed_on(flags);
        let file = match flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) {
            true => self.changeable(node)?,
            false => self.readable(node)?.0,
        };
        self.nodes
            .add_handle(node, host::reopen(&file, flags)?, flags)
    }

    pub fn release(&mut self, handle: Id) -> Result<()> {
        if self.nodes.handle(handle)?.is_locked {
            // The byte-range locks may keep the description open.
            self.flock(handle, Kind::Unlock)?;
        }
        let node = self.nodes.handle(handle)?.node;
        if self.nodes.node(node)?.handles.len() == 1 {
            self.locks.remove(&node);
            self.nodes.held_by_locks = self.locks.len();
        }
        self.nodes.release(handle)
    }

    pub fn flock(&mut self, handle: Id, kind: Kind) -> Result<()> {
        let operation = match kind {
            Kind::Read => FlockOperation::NonBlockingLockShared,
            Kind::Write => FlockOperation::NonBlockingLockExclusive,
            Kind::Unlock => FlockOperation::NonBlockingUnlock,
        };
        fs::flock(self.nodes.opened(handle)?, operation)?;
        self.nodes.handle(handle)?.is_locked = kind != Kind::Unlock;
        Ok(())
    }

    pub fn obstacle(&mut self, handle: Id, lock: &Lock) -> Result<Option<Lock>> {
        match self.locks.get(&self.nodes.handle(handle)?.node) {
            Some(locks) => locks.obstacle(lock),
            None => Locks::new(self.nodes.opened(handle)?).obstacle(lock),
        }
    }

    /// `is_mapped` says that the guest can write the file through a shared mapping.
    pub fn lock(&mut self, handle: Id, lock: Lock, is_mapped: bool) -> Result<()> {
        let node = self.nodes.handle(handle)?.node;
        // SQLite locks this file before it maps it, and reports a refused lock as it should.
        let mut names = self.nodes.node(node)?.names.iter();
        let will_be_mapped = lock.kind != Kind::Unlock
            && WAL_LOCKS.contains(lock.bytes.start())
            && names.any(|(_, name)| name.bytes().ends_with(b"-shm"));

        let mut locks = match self.locks.entry(node) {
            hash_map::Entry::Occupied(locks) => locks.remove(),
            _ if lock.kind == Kind::Unlock => return Ok(()),
            _ => Locks::new(self.description_for_locks(handle)?),
        };
        let claimed = match is_mapped || will_be_mapped {
            true => locks.claim(),
            false => Ok(()),
        };
        let result = claimed.and_then(|()| locks.set(lock));
        if locks.is_empty() {
            locks.clear()?;
        } else {
            self.locks.insert(node, locks);
        }
        self.nodes.held_by_locks = self.locks.len();
        result
    }

    /// It serves every later lock on the file, so it is open for reading and writing if it can be.
    fn description_for_locks(&mut self, handle: Id) -> Result<Arc<File>> {
        let file = self.nodes.opened(handle)?;
        let handle = self.nodes.handle(handle)?;
        let (node, flags) = (handle.node, handle.flags);
        if flags & OFlags::ACCMODE != OFlags::RDWR
            && self.changeable(node).is_ok()
            && let Ok(wider) = host::reopen(&file, OFlags::RDWR)
        {
            return Ok(wider.into());
        }
        Ok(file)
    }
}
