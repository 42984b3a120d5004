//! Who may change which private memory.
//!
//! VMPL0 can write any page, its own stacks and statics too, and Linux chooses many of the addresses
//! that the monitor works on. So [`Platform`](crate::Platform) changes memory only through a
//! [`Region`], and only this module can make one: from the [`Arena`] during the boot, and from a
//! [`Claim`] afterwards. The boot is trusted to use what it takes for one purpose, and to enter it
//! in [`Pages`]. From then on a wrong address in a call is a refusal or a panic, and never a write to
//! the monitor.

mod arena;
mod pages;
mod tables;

use core::marker::PhantomData;

use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE};

pub use arena::{Arena, change_state};
pub use pages::{Claim, ClaimError, Owner, Pages};
pub use tables::PageTables;

use crate::layout;

/// The right to change a range of private memory, in which no Rust object lives.
pub struct Region<'a> {
    range: GpaRange,
    holder: PhantomData<&'a ()>,
}

impl Region<'static> {
    /// It lies below the monitor's memory.
    pub(crate) const LINUX_ACPI: Self = Self::new(layout::LINUX_ACPI);
}

impl Region<'_> {
    const fn new(range: GpaRange) -> Self {
        Self {
            range,
            holder: PhantomData,
        }
    }

    pub fn start(&self) -> Gpa {
        self.range.start()
    }

    pub fn range(&self) -> GpaRange {
        self.range
    }

    /// The address of the first `len` bytes.
    ///
    /// # Panics
    ///
    /// If the region is shorter.
    pub fn first(&self, len: u64) -> Gpa {
        assert!(len <= self.range.len());
        self.start()
    }

    /// Gives up the right, for memory in which Rust objects are to live.
    pub(crate) fn into_range(self) -> GpaRange {
        self.range
    }

    /// All that lies from `offset` on.
    pub(crate) fn at(&self, offset: u64) -> Region<'_> {
        Region::new(GpaRange::between(
            self.first(offset) + offset,
            self.range.end(),
        ))
    }

    /// Each 4 KiB.
    pub(crate) fn pages(&self) -> impl Iterator<Item = Region<'_>> {
        let whole = 0..self.range.len() / PAGE_SIZE;
        let starts = whole.map(|n| self.start() + n * PAGE_SIZE);
        starts.map(|page| Region::new(GpaRange::between(page, page + PAGE_SIZE)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: Region = Region::new(GpaRange::between(Gpa(0x1000), Gpa(0x2000)));

    #[test]
    fn a_part_reaches_to_the_last_byte() {
        assert_eq!(PAGE.at(0xff8).first(8), Gpa(0x1ff8));
    }

    #[test]
    #[should_panic = "len <= self.range.len()"]
    fn a_part_reaches_no_further() {
        PAGE.at(0xff8).first(9);
    }
}
