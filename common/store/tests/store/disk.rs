//! A disk in memory, which records what is asked of it, and can fail.

use vmpl_outside::Errno;
use vmpl_outside::errno::{EIO, ENOSPC};
use vmpl_store::Disk;

#[derive(Clone)]
pub enum Change {
    Write(usize, Vec<u8>),
    SetLen(usize),
    Sync,
}

impl Change {
    pub fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Write(offset, new) => {
                let end = offset + new.len();
                if end > bytes.len() {
                    bytes.extend_from_slice(&vec![0; end - bytes.len()]);
                }
                bytes[*offset..end].copy_from_slice(new);
            }
            Self::SetLen(length) => bytes.resize(*length, 0),
            Self::Sync => {}
        }
    }
}

#[derive(Default)]
pub struct Memory {
    pub bytes: Vec<u8>,
    pub log: Vec<Change>,
    /// The length of each.
    pub reads: Vec<usize>,
    pub reads_fail: bool,
    /// The one change that fails, as an index into `log`.
    pub fails_at: Option<usize>,
    /// Whether a failed write says so only at the next sync.
    pub is_posted: bool,
    lost_a_write: bool,
}

impl Memory {
    pub fn holding(bytes: &[u8]) -> Self {
        Self {
            bytes: bytes.to_vec(),
            ..Self::default()
        }
    }

    /// The length of each write since the last call.
    pub fn take_writes(&mut self) -> Vec<usize> {
        let length = |change| match change {
            Change::Write(_, bytes) => Some(bytes.len()),
            _ => None,
        };
        self.log.drain(..).filter_map(length).collect()
    }

    fn change(&mut self, change: Change) -> Result<(), Errno> {
        if self.fails_at.take_if(|at| *at == self.log.len()).is_some() {
            self.lost_a_write = self.is_posted && matches!(change, Change::Write(..));
            return self.lost_a_write.then_some(()).ok_or(ENOSPC);
        }
        change.apply(&mut self.bytes);
        self.log.push(change);
        Ok(())
    }
}

impl Disk for Memory {
    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<usize, Errno> {
        if self.reads_fail {
            return Err(EIO);
        }
        let rest = self.bytes.get(offset as usize..).unwrap_or_default();
        let length = rest.len().min(into.len());
        into[..length].copy_from_slice(&rest[..length]);
        self.reads.push(length);
        Ok(length)
    }

    fn write(&mut self, offset: u64, from: &[u8]) -> Result<(), Errno> {
        self.change(Change::Write(offset as usize, from.to_vec()))
    }

    /// As on Linux, a lost write is reported only once.
    fn sync(&mut self) -> Result<(), Errno> {
        if std::mem::take(&mut self.lost_a_write) {
            return Err(ENOSPC);
        }
        self.change(Change::Sync)
    }

    fn set_len(&mut self, len: u64) -> Result<(), Errno> {
        self.change(Change::SetLen(len as usize))
    }
}
