//! Reading a file that may shrink meanwhile, which a mapping would turn into SIGBUS.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub trait Input {
    /// Fills `buffer` from `offset`, or fails.
    fn fill(&self, buffer: &mut [u8], offset: u64) -> Option<()>;
}

impl Input for File {
    fn fill(&self, buffer: &mut [u8], offset: u64) -> Option<()> {
        self.read_exact_at(buffer, offset).ok()
    }
}

impl Input for [u8] {
    fn fill(&self, buffer: &mut [u8], offset: u64) -> Option<()> {
        let bytes = self.get(offset.try_into().ok()?..)?.get(..buffer.len())?;
        buffer.copy_from_slice(bytes);
        Some(())
    }
}

/// The first `limit` bytes of `range`.
pub(crate) fn read(file: &(impl Input + ?Sized), range: Range<u64>, limit: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; range.end.saturating_sub(range.start).min(limit) as usize];
    file.fill(&mut bytes, range.start)?;
    Some(bytes)
}

/// Serves small reads at rising offsets from a few large ones.
pub(crate) struct Window<'a, F: ?Sized> {
    file: &'a F,
    buffer: Vec<u8>,
    holds: Range<u64>,
    budget: u64,
}

impl<'a, F: Input + ?Sized> Window<'a, F> {
    /// All that one window will ever read.
    const BUDGET: u64 = 128 << 20;

    pub fn new(file: &'a F) -> Self {
        Self {
            file,
            buffer: Vec::new(),
            holds: 0..0,
            budget: Self::BUDGET,
        }
    }

    /// The bytes of `range`. If it has to read them, it reads on to where `ahead` says.
    pub fn get(&mut self, range: Range<u64>, ahead: impl FnOnce() -> u64) -> Option<&[u8]> {
        if range.start < self.holds.start || range.end > self.holds.end {
            if self.budget == 0 {
                return None;
            }
            let size = ahead().max(range.end) - range.start;
            // A small read costs as much as a page.
            let left = self.budget.checked_sub(size.max(crate::PAGE_SIZE));
            self.budget = left.unwrap_or(0);
            left?;
            self.holds = 0..0;
            if self.buffer.len() < size as usize {
                self.buffer = vec![0; size as usize];
            }
            self.file
                .fill(&mut self.buffer[..size as usize], range.start)?;
            self.holds = range.start..range.start + size;
        }
        let at = |offset| (offset - self.holds.start) as usize;
        Some(&self.buffer[at(range.start)..at(range.end)])
    }
}
