//! Anonymous `mmap`, `munmap`, `mprotect` and `mremap`, served from the pool of [`vmpl_abi::pool`].
//!
//! Only calls that succeed are served. Linux gets everything else, and so gives every error.

use core::ops::Range;

use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_PRIVATE, MREMAP_MAYMOVE, PROT_NONE, PROT_READ, PROT_WRITE,
};
use syscalls::x86_64::Sysno;
use vmpl_abi::pool::Pool;

use crate::Call;

const MMAP: u32 = Sysno::mmap as u32;
const MPROTECT: u32 = Sysno::mprotect as u32;
const MUNMAP: u32 = Sysno::munmap as u32;
const MREMAP: u32 = Sysno::mremap as u32;

const PRIVATE_ANONYMOUS: u64 = (MAP_PRIVATE | MAP_ANONYMOUS) as u64;
const MAY_MOVE: u64 = MREMAP_MAYMOVE as u64;
const PAGE_SIZE: u64 = 4096;
/// Linux's interrupts wait while one call zeroes or copies this many pages.
const MOST_AT_ONCE: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    None,
    Read,
    ReadWrite,
}

impl Protection {
    fn new(bits: u64) -> Option<Self> {
        const READ_WRITE: u32 = PROT_READ | PROT_WRITE;
        match bits.try_into().ok()? {
            PROT_NONE => Some(Self::None),
            PROT_READ => Some(Self::Read),
            READ_WRITE => Some(Self::ReadWrite),
            _ => None,
        }
    }
}

/// The pool's pages, by their place in it.
pub trait Pages {
    /// `None` for a free page.
    fn protection(&self, page: usize) -> Option<Protection>;
    /// Takes the page into use if it is free, and keeps its contents.
    fn protect(&mut self, page: usize, protection: Protection);
    /// Leaves it zeroed.
    fn free(&mut self, page: usize);
    /// Both are in use.
    fn copy(&mut self, from: usize, to: usize);
}

pub struct Allocator<P> {
    pages: P,
    base: u64,
    count: usize,
    top: usize,
}

impl<P: Pages> Allocator<P> {
    pub fn new(range: &Pool, pages: P) -> Self {
        Self {
            pages,
            base: range.base,
            count: range.pages as usize,
            top: range.top as usize,
        }
    }

    /// No page from this one on is in use. Zero means that Linux's view is complete.
    pub fn top(&self) -> u32 {
        self.top as u32
    }

    pub fn serve(&mut self, call: &Call) -> Option<u64> {
        let [address, length, third, fourth, _, offset] = call.args;
        match call.number {
            MMAP if (address, fourth, offset) == (0, PRIVATE_ANONYMOUS, 0) => {
                let protection = Protection::new(third)?;
                let range = self.find_free(self.pages_in(length)?)?;
                self.protect(range.clone(), protection);
                Some(self.address(range.start))
            }
            MUNMAP => {
                self.free(self.range(address, length)?);
                Some(0)
            }
            MPROTECT => {
                let range = self.range(address, length)?;
                let mapped = range.clone().all(|it| self.pages.protection(it).is_some());
                self.protect(range, Protection::new(third).filter(|_| mapped)?);
                Some(0)
            }
            MREMAP if fourth <= MAY_MOVE => {
                let (old, pages) = (self.range(address, length)?, self.pages_in(third)?);
                let start = self.resize(old, pages, fourth == MAY_MOVE)?;
                Some(self.address(start))
            }
            _ => None,
        }
    }

    fn resize(&mut self, old: Range<usize>, pages: usize, may_move: bool) -> Option<usize> {
        let protection = self.pages.protection(old.start)?;
        if !self.all_are(old.clone(), Some(protection)) {
            return None;
        }
        let end = old.start + pages;
        if end <= old.end {
            self.free(end..old.end);
            return Some(old.start);
        }
        if end <= self.count && self.all_are(old.end..end, None) {
            self.protect(old.end..end, protection);
            return Some(old.start);
        }
        let new = self.find_free(pages).filter(|_| may_move)?;
        self.protect(new.clone(), protection);
        for (from, to) in old.clone().zip(new.clone()) {
            self.pages.copy(from, to);
        }
        self.free(old);
        Some(new.start)
    }

    fn address(&self, page: usize) -> u64 {
        self.base + page as u64 * PAGE_SIZE
    }

    fn pages_in(&self, length: u64) -> Option<usize> {
        let pages = usize::try_from(length.div_ceil(PAGE_SIZE)).ok()?;
        (1..=self.count.min(MOST_AT_ONCE))
            .contains(&pages)
            .then_some(pages)
    }

    fn range(&self, address: u64, length: u64) -> Option<Range<usize>> {
        let offset = address.checked_sub(self.base)?;
        let start = usize::try_from(offset / PAGE_SIZE).ok()?;
        let end = start + self.pages_in(length)?;
        (offset % PAGE_SIZE == 0 && end <= self.count).then_some(start..end)
    }

    fn all_are(&self, mut range: Range<usize>, protection: Option<Protection>) -> bool {
        range.all(|page| self.pages.protection(page) == protection)
    }

    /// The lowest that fits, since the module's work grows with `top`.
    fn find_free(&self, pages: usize) -> Option<Range<usize>> {
        let mut start = 0;
        for page in 0..self.top {
            if page - start == pages {
                break;
            }
            if self.pages.protection(page).is_some() {
                start = page + 1;
            }
        }
        (start + pages <= self.count).then_some(start..start + pages)
    }

    fn protect(&mut self, range: Range<usize>, protection: Protection) {
        self.top = self.top.max(range.end);
        range.for_each(|page| self.pages.protect(page, protection));
    }

    fn free(&mut self, range: Range<usize>) {
        (range.start..range.end.min(self.top)).for_each(|page| self.pages.free(page));
        while self.top > 0 && self.pages.protection(self.top - 1).is_none() {
            self.top -= 1;
        }
    }
}
