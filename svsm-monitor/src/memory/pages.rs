//! The table that says who owns each page, and locks it.
//!
//! It is what keeps Linux from having the monitor validate, overwrite or give away a page that is not
//! Linux's, and it is believed over the RMP, which the host can change.
//!
//! A page's state in the RMP changes only under a [`Claim`], and the monitor touches a page of
//! Linux's only under one. No vCPU waits for a claim while it holds one that another might wait
//! for, so there is no deadlock.

use core::hint::spin_loop;
use core::ops::Range;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use vmpl_abi::LowerLevel;
use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE, PageSize, Rights};

use super::Region;
use crate::boot::Booting;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// Not RAM.
    Nobody,
    /// Linux's to validate. Until then it is the host's.
    Unvalidated,
    Linux(Grants),
    /// Linux's copy of the secrets page, which no lower level may ever see.
    Secrets,
    /// A VMSA of Linux's.
    Vmsa,
    /// Includes the VMSAs of the lower levels.
    Monitor,
    /// The text and read-only data of the proxy and of the enclave kernel.
    ProxyImage,
    /// The page tables and blocks of one lower level.
    Proxy(LowerLevel),
    /// Zeroed, and closed to every level: on its way to or from an enclave.
    Donated,
    /// Closed to VMPL1 and VMPL3.
    Enclave,
    /// Still open to Linux: on its way to or from being a ring.
    Lent,
    /// Open to Linux and to the enclave kernel, and so never any enclave's memory.
    Ring,
    /// The same, for good.
    Mailboxes,
}

const CLAIMED: u8 = 0x80;
/// The low six bits are then the grants.
const LINUX: u8 = 0x40;

impl Owner {
    /// A page of Linux's on which no lower level has a right.
    pub const LINUX: Self = Self::Linux(Grants(0));

    pub fn is_linux(self) -> bool {
        matches!(self, Self::Linux(_))
    }

    fn encode(self) -> u8 {
        match self {
            Self::Nobody => 0,
            Self::Unvalidated => 1,
            Self::Secrets => 2,
            Self::Vmsa => 3,
            Self::Monitor => 4,
            Self::ProxyImage => 5,
            Self::Proxy(LowerLevel::Two) => 6,
            Self::Proxy(LowerLevel::Three) => 7,
            Self::Donated => 8,
            Self::Enclave => 9,
            Self::Lent => 10,
            Self::Ring => 11,
            Self::Mailboxes => 12,
            Self::Linux(grants) => LINUX | grants.0,
        }
    }

    fn decode(byte: u8) -> Self {
        match byte & !CLAIMED {
            byte @ LINUX.. => Self::Linux(Grants(byte & !LINUX)),
            1 => Self::Unvalidated,
            2 => Self::Secrets,
            3 => Self::Vmsa,
            4 => Self::Monitor,
            5 => Self::ProxyImage,
            6 => Self::Proxy(LowerLevel::Two),
            7 => Self::Proxy(LowerLevel::Three),
            8 => Self::Donated,
            9 => Self::Enclave,
            10 => Self::Lent,
            11 => Self::Ring,
            12 => Self::Mailboxes,
            _ => Self::Nobody,
        }
    }
}

/// The rights of both lower levels on a page of Linux's. There is no room for supervisor execute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grants(u8);

impl Grants {
    const MASK: u8 = 0b111;

    pub fn of(self, level: LowerLevel) -> Rights {
        Rights::from_bits_truncate(self.0 >> Self::shift(level) & Self::MASK)
    }

    pub fn with(self, level: LowerLevel, rights: Rights) -> Self {
        assert!(!rights.contains(Rights::SUPERVISOR_EXECUTE));
        let shift = Self::shift(level);
        Self(self.0 & !(Self::MASK << shift) | rights.bits() << shift)
    }

    fn shift(level: LowerLevel) -> usize {
        3 * level.index()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimError {
    WrongOwner,
    Busy,
}

/// One byte for each 4 KiB from address zero to the end of RAM.
pub struct Pages(&'static [AtomicU8]);

impl Pages {
    /// The size of the table for RAM that ends at `end`.
    pub fn table_size(end: Gpa) -> u64 {
        end.0.next_multiple_of(PageSize::Large.bytes()) / PAGE_SIZE
    }

    /// Takes zeroed memory, in which nobody owns anything.
    pub fn new(_: Booting, table: &'static [AtomicU8]) -> Self {
        Self(table)
    }

    /// Sets owners while the table is not yet shared.
    pub fn assign(&mut self, range: GpaRange, owner: Owner) {
        let cells = &self.0[range.start().frame() as usize..range.end().frame() as usize];
        cells
            .iter()
            .for_each(|cell| cell.store(owner.encode(), Relaxed));
    }

    /// Locks the page that holds `address`, if `wanted` accepts the owner of all of it.
    pub fn try_claim(
        &self,
        address: Gpa,
        size: PageSize,
        wanted: impl Fn(Owner) -> bool,
    ) -> Result<Claim<'_>, ClaimError> {
        self.try_claim_run(address.align_down(size), size.bytes() / PAGE_SIZE, wanted)
    }

    fn try_claim_run(
        &self,
        start: Gpa,
        pages: u64,
        wanted: impl Fn(Owner) -> bool,
    ) -> Result<Claim<'_>, ClaimError> {
        let first = start.frame() as usize;
        let cells = self.0.get(first..first + pages as usize);
        let cells = cells.ok_or(ClaimError::WrongOwner)?;

        // It grows with each lock taken, so that an early return releases just those.
        let mut claim = Claim { start, cells: &[] };
        for (index, cell) in cells.iter().enumerate() {
            let byte = cell.load(Relaxed);
            // The owner comes first: a vCPU holds its VMSA's claim throughout a call.
            if !wanted(Owner::decode(byte)) {
                return Err(ClaimError::WrongOwner);
            }
            cell.compare_exchange(byte & !CLAIMED, byte | CLAIMED, Acquire, Relaxed)
                .map_err(|_| ClaimError::Busy)?;
            claim.cells = &cells[..=index];
        }
        Ok(claim)
    }

    /// Like [`Self::try_claim`], but waits for other vCPUs.
    pub fn claim(
        &self,
        address: Gpa,
        size: PageSize,
        wanted: impl Fn(Owner) -> bool,
    ) -> Option<Claim<'_>> {
        self.claim_run(address.align_down(size), size.bytes() / PAGE_SIZE, wanted)
    }

    /// The same for `pages` pages from the one at `start` on.
    pub fn claim_run(
        &self,
        start: Gpa,
        pages: u64,
        wanted: impl Fn(Owner) -> bool,
    ) -> Option<Claim<'_>> {
        loop {
            match self.try_claim_run(start, pages, &wanted) {
                Err(ClaimError::Busy) => spin_loop(),
                result => return result.ok(),
            }
        }
    }
}

/// The lock on a page of either size, or on a run of pages.
#[must_use]
pub struct Claim<'a> {
    start: Gpa,
    cells: &'a [AtomicU8],
}

impl Claim<'_> {
    /// The right to change the page, for as long as it is locked.
    ///
    /// # Panics
    ///
    /// Unless all of it is memory that is or was Linux's.
    pub fn region(&self) -> Region<'_> {
        self.parts(0..self.cells.len())
    }

    /// The same for one 4 KiB of it.
    pub fn part(&self, index: usize) -> Region<'_> {
        self.parts(index..index + 1)
    }

    fn parts(&self, indexes: Range<usize>) -> Region<'_> {
        self.cells[indexes.clone()].iter().for_each(assert_open);
        let address = |index: usize| self.start + index as u64 * PAGE_SIZE;
        Region::new(GpaRange::between(
            address(indexes.start),
            address(indexes.end),
        ))
    }

    /// The owner of each 4 KiB.
    pub fn owners(&self) -> impl Iterator<Item = Owner> + Clone {
        self.cells
            .iter()
            .map(|cell| Owner::decode(cell.load(Relaxed)))
    }

    /// The grants on the first 4 KiB.
    pub fn grants(&self) -> Grants {
        match self.owners().next() {
            Some(Owner::Linux(grants)) => grants,
            _ => Grants(0),
        }
    }

    pub fn set(&self, owner: Owner) {
        (0..self.cells.len()).for_each(|index| self.set_part(index, owner));
    }

    pub fn set_part(&self, index: usize, owner: Owner) {
        assert_open(&self.cells[index]);
        self.cells[index].store(owner.encode() | CLAIMED, Relaxed);
    }
}

/// The pages of the monitor and of the proxies never change, and never change hands.
fn assert_open(cell: &AtomicU8) {
    let owner = Owner::decode(cell.load(Relaxed));
    assert!(matches!(
        owner,
        Owner::Linux(_)
            | Owner::Unvalidated
            | Owner::Vmsa
            | Owner::Donated
            | Owner::Enclave
            | Owner::Lent
            | Owner::Ring
    ));
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        for cell in self.cells {
            cell.store(cell.load(Relaxed) & !CLAIMED, Release);
        }
    }
}
