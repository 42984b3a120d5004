//! Calls that take a list of pages, and flush once for all of them.

use core::mem::offset_of;

use arrayvec::ArrayVec;
use vmpl_abi::monitor::LIST_CAPACITY;
use vmpl_snp::{Gpa, PageSize};
use zerocopy::{FromBytes, IntoBytes};

use super::{Failure, Refusal, Reply};
use crate::memory::{Claim, ClaimError, Owner, Pages};
use crate::{Platform, Vcpu};

/// The start of a list. Its entries follow, within the same page.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Header {
    pub count: u16,
    pub next: u16,
    /// Each call gives these its own meaning.
    pub rest: [u8; 4],
}

impl Header {
    pub fn has_work(self) -> bool {
        self.next < self.count
    }
}

/// The pages that have lost a right since the last flush.
///
/// They stay claimed until then. Another vCPU would otherwise find the right gone from the table,
/// and tell its caller so while a TLB still held it.
pub struct Batch<'a, P> {
    platform: &'a P,
    pages: &'a Pages,
    stale: ArrayVec<Claim<'a>, LIST_CAPACITY>,
}

impl<'a, P: Platform> Batch<'a, P> {
    pub fn claim(
        &mut self,
        page: Gpa,
        size: PageSize,
        wanted: fn(Owner) -> bool,
    ) -> Result<Claim<'a>, Refusal> {
        let claim = match self.pages.try_claim(page, size, wanted) {
            Err(ClaimError::Busy) => {
                // Whoever has it may be waiting for one of ours, or be this very batch.
                self.flush(false);
                self.pages.claim(page, size, wanted)
            }
            result => result.ok(),
        };
        claim.ok_or(Refusal::INVALID_ADDRESS)
    }

    pub fn release_after_flush(&mut self, claim: Claim<'a>) {
        self.stale.push(claim);
    }

    fn flush(&mut self, always_flush: bool) {
        if always_flush || !self.stale.is_empty() {
            self.platform.flush();
            self.stale.clear();
        }
    }
}

impl<'a, P: Platform> Vcpu<'a, P> {
    /// Applies the entries from `header.next` on, and leaves `next` at the first that fails.
    pub(super) fn run_list(
        &self,
        list: Gpa,
        header: Header,
        always_flush: bool,
        mut apply: impl FnMut(&mut Batch<'a, P>, u64) -> Result<(), Failure>,
    ) -> Reply {
        let entry_offset = |index: u16| size_of::<Header>() as u64 + 8 * u64::from(index);
        let mut entries = ArrayVec::<u64, LIST_CAPACITY>::new();
        let claim = self.claim_linux(list, entry_offset(header.count))?;
        for index in header.next..header.count {
            entries.push(self.platform.read(list + entry_offset(index)));
        }
        drop(claim);

        let mut batch = Batch {
            platform: self.platform,
            pages: &self.monitor.ram.pages,
            stale: ArrayVec::new(),
        };
        let mut next = header.next;
        let result = entries
            .iter()
            .try_for_each(|&entry| apply(&mut batch, entry).map(|()| next += 1));
        batch.flush(always_flush);

        // An entry may have taken the list's own page away.
        let recorded = self.write_linux(list + offset_of!(Header, next) as u64, &next);
        result?;
        recorded?;
        Ok(None)
    }
}
