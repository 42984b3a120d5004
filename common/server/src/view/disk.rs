//! Counts what is written against `[limits] disk`.

use std::os::fd::BorrowedFd;

use rustix::fs::{self, FileType};
use rustix::io::{Errno, Result};
use vmpl_outside::{Change, Position};

/// What a new file, directory or link counts as.
pub const ENTRY: u64 = 4096;

pub struct Disk {
    left: Option<u64>,
    pub is_over: bool,
}

/// `None` unless it is a regular file, since nothing else counts.
fn size(fd: BorrowedFd) -> Result<Option<u64>> {
    let stat = fs::fstat(fd)?;
    let is_file = FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile;
    Ok(is_file.then_some(stat.st_size.cast_unsigned()))
}

impl Disk {
    pub fn new(limit: Option<u64>) -> Self {
        Self {
            left: limit,
            is_over: false,
        }
    }

    /// Runs `act` if `cost` is within the limit. After the first refusal nothing is.
    pub fn spend<T>(&mut self, cost: u64, act: impl FnOnce() -> Result<T>) -> Result<T> {
        let left = self.left;
        self.charge(cost)?;
        act().inspect_err(|_| self.left = left)
    }

    fn charge(&mut self, cost: u64) -> Result<()> {
        self.is_over |= self.left.is_some_and(|it| cost > it);
        if self.is_over && cost > 0 {
            return Err(Errno::DQUOT);
        }
        self.left = self.left.map(|it| it - cost);
        Ok(())
    }

    /// A write that fails may have written a part, so it counts all the same.
    pub fn charge_write(&mut self, fd: BorrowedFd, at: Position, len: usize) -> Result<()> {
        let Some(size) = self.left.map_or(Ok(None), |_| size(fd))? else {
            return Ok(());
        };
        let start = match at {
            _ if len == 0 => 0,
            Position::At(offset) => offset,
            Position::Current | Position::Stream => fs::tell(fd)?,
            Position::End => size,
        };
        self.charge(start.saturating_sub(size).saturating_add(len as u64))
    }

    /// The same holds for `fallocate`.
    pub fn charge_change(&mut self, fd: BorrowedFd, change: Change) -> Result<()> {
        let Some(size) = self.left.map_or(Ok(None), |_| size(fd))? else {
            return Ok(());
        };
        self.charge(match change {
            Change::Size(new) => new.saturating_sub(size),
            Change::Allocate { span, keep_size } => {
                let start = if keep_size { span.start } else { size };
                span.end.saturating_sub(start.min(span.start))
            }
            _ => 0,
        })
    }
}
