//! Validates pages, and hands RAM to Linux.
//!
//! No address is ever validated twice without being rescinded. Otherwise the host would have two
//! frames for it, and could swap them unnoticed.

use core::hint::spin_loop;
use core::iter;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE, PageSize, PageState, Rights, RmpError, Vmpl};

use crate::memory::{Owner, Pages, Region};
use crate::{Platform, Reason, Stop};

const BLOCK: u64 = PageSize::Large.bytes();

/// Turns a refusal that only a faulty machine would give into a reason to stop.
pub fn must(page: &Region, result: Result<(), RmpError>) -> Result<(), Stop> {
    result.map_err(|error| match error {
        // Our table says otherwise, so this is not the page that we knew at this address.
        RmpError::UNCHANGED => Reason::PageSwapped.with(page.start().0),
        _ => Reason::Rmp.with(page.start().0),
    })
}

/// The only way in which a page becomes validated.
#[derive(Clone, Copy)]
pub struct Validator {
    /// The processor may keep stale cache lines for a page until its first and last byte are read.
    pub cache_erratum: bool,
}

impl Validator {
    /// Leaves the page zeroed, and VMPL0's alone. It must not have been validated before.
    pub fn validate(
        self,
        platform: &impl Platform,
        page: &Region,
        size: PageSize,
    ) -> Result<(), RmpError> {
        platform.pvalidate(page, size, true)?;
        if self.cache_erratum {
            for part in page.range().pages() {
                platform.read::<u8>(part);
                platform.read::<u8>(part + (PAGE_SIZE - 1));
            }
        }
        // The host picks the frame behind the address, and may pick one that held our keys. It
        // would still decrypt, for whoever is given the page next.
        platform.zero(page, size);
        Ok(())
    }
}

pub struct Ram {
    pub pages: Pages,
    validator: Validator,
    /// How many 2 MiB blocks lie below the end of RAM, and how far the vCPUs have got with them.
    blocks: u64,
    blocks_taken: AtomicU64,
    blocks_done: AtomicU64,
}

impl Ram {
    pub fn new(pages: Pages, validator: Validator, end: Gpa) -> Self {
        Self {
            pages,
            validator,
            blocks: end.0.div_ceil(BLOCK),
            blocks_taken: AtomicU64::new(0),
            blocks_done: AtomicU64::new(0),
        }
    }

    /// Validates a claimed page and gives Linux every right on it.
    pub fn give_to_linux(
        &self,
        platform: &impl Platform,
        page: &Region,
        size: PageSize,
    ) -> Result<Result<(), RmpError>, Stop> {
        match self.validator.validate(platform, page, size) {
            Ok(()) => {}
            Err(RmpError::UNCHANGED) => return Err(Reason::PageSwapped.with(page.start().0)),
            refused => return Ok(refused),
        }
        match platform.set_rights(page, size, Vmpl::One, Rights::all()) {
            // The host may split a large page at any moment.
            Err(RmpError::SIZE_MISMATCH) => {
                for part in page.pages() {
                    must(
                        &part,
                        platform.set_rights(&part, PageSize::Small, Vmpl::One, Rights::all()),
                    )?;
                }
            }
            result => must(page, result)?,
        }
        Ok(Ok(()))
    }

    /// Gives Linux whatever is unvalidated in and around `range`. Only before Linux runs.
    pub fn accept(&self, platform: &impl Platform, range: GpaRange) -> Result<(), Stop> {
        (range.start().0 / BLOCK..range.end().0.div_ceil(BLOCK))
            .try_for_each(|block| self.accept_block(platform, Gpa(block * BLOCK)))
    }

    /// Accepts blocks until every one has been taken, by this vCPU or by another.
    pub fn accept_share(&self, platform: &impl Platform) -> Result<(), Stop> {
        loop {
            let block = self.blocks_taken.fetch_add(1, Relaxed);
            if block >= self.blocks {
                return Ok(());
            }
            self.accept_block(platform, Gpa(block * BLOCK))?;
            self.blocks_done.fetch_add(1, Release);
        }
    }

    /// Without EFI, Linux expects all RAM to be validated when it starts.
    pub fn accept_all(&self, platform: &impl Platform) -> Result<(), Stop> {
        self.accept_share(platform)?;
        while self.blocks_done.load(Acquire) < self.blocks {
            spin_loop();
        }
        Ok(())
    }

    fn accept_block(&self, platform: &impl Platform, block: Gpa) -> Result<(), Stop> {
        let claim = self.pages.claim(block, PageSize::Large, |_| true);
        let claim = claim.expect("the table covers whole blocks");
        let address = |index: usize| block + index as u64 * PAGE_SIZE;
        let wanted = (claim.owners().enumerate())
            .filter_map(|(index, owner)| (owner == Owner::Unvalidated).then_some(index));

        if claim.owners().all(|owner| owner == Owner::Unvalidated) {
            platform
                .change_page_states(iter::once((block, PageSize::Large)), PageState::Private)?;
            match self.give_to_linux(platform, &claim.region(), PageSize::Large)? {
                Err(RmpError::SIZE_MISMATCH) => {}
                result => return must(&claim.region(), result).map(|()| claim.set(Owner::LINUX)),
            }
        } else {
            let pages = wanted
                .clone()
                .map(|index| (address(index), PageSize::Small));
            platform.change_page_states(pages, PageState::Private)?;
        }
        for index in wanted {
            let page = &claim.part(index);
            must(page, self.give_to_linux(platform, page, PageSize::Small)?)?;
            claim.set_part(index, Owner::LINUX);
        }
        Ok(())
    }
}
