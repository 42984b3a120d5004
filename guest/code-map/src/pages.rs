//! Sets of a file's pages.

use std::ops::Range;

pub const PAGE_SIZE: u64 = 4096;
/// What lies beyond 16 GiB is in no set.
pub(crate) const MAX_FILE_SIZE: u64 = 16 << 30;

/// A set of the pages of one file. Its methods take offsets in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pages {
    bitmap: Vec<u8>,
    limit: u32,
}

impl Pages {
    pub fn none(file_size: u64) -> Self {
        let limit = file_size.min(MAX_FILE_SIZE).div_ceil(PAGE_SIZE) as u32;
        let bitmap = vec![0; limit.div_ceil(8) as usize];
        Self { bitmap, limit }
    }

    pub fn all(file_size: u64) -> Self {
        let mut pages = Self::none(file_size);
        pages.insert(0..file_size);
        pages
    }

    /// Adds every page that `bytes` touches.
    pub fn insert(&mut self, bytes: Range<u64>) {
        self.update(bytes, |byte, mask| byte | mask);
    }

    /// Takes out every page that `bytes` touches.
    pub fn remove(&mut self, bytes: Range<u64>) {
        self.update(bytes, |byte, mask| byte & !mask);
    }

    fn update(&mut self, bytes: Range<u64>, change: impl Fn(u8, u8) -> u8) {
        if bytes.is_empty() {
            return;
        }
        let end = bytes.end.div_ceil(PAGE_SIZE).min(self.limit.into());
        let mut page = bytes.start / PAGE_SIZE;
        while page < end {
            let count = (end - page).min(8 - page % 8);
            let byte = &mut self.bitmap[(page / 8) as usize];
            *byte = change(*byte, u8::MAX >> (8 - count) << (page % 8));
            page += count;
        }
    }

    pub fn contains(&self, offset: u64) -> bool {
        let page = offset / PAGE_SIZE;
        let byte = self.bitmap.get((page / 8) as usize);
        byte.is_some_and(|byte| byte >> (page % 8) & 1 != 0)
    }

    pub fn count(&self) -> u32 {
        self.bitmap.iter().map(|byte| byte.count_ones()).sum()
    }

    pub(crate) fn count_without(&self, other: &Self) -> u32 {
        let pairs = self.bitmap.iter().zip(&other.bitmap);
        pairs.map(|(a, b)| (a & !b).count_ones()).sum()
    }

    /// Bit `n % 8` of byte `n / 8` stands for page `n`. The number is that of the bits.
    pub fn bitmap(&self) -> (&[u8], u32) {
        (&self.bitmap, self.limit)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_range_changes_the_pages_that_it_touches(
            size in 0..200_000u64, start in 0..220_000u64, end in 0..220_000u64,
        ) {
            let (mut added, mut rest) = (Pages::none(size), Pages::all(size));
            added.insert(start..end);
            rest.remove(start..end);
            for page in (0..240_000).step_by(PAGE_SIZE as usize) {
                let touched = start.max(page) < end.min(page + PAGE_SIZE);
                prop_assert_eq!(added.contains(page), page < size && touched);
                prop_assert_eq!(rest.contains(page), page < size && !touched);
            }
        }
    }
}
