//! Hands out the RAM that follows the launch image, during the boot. Nothing is ever freed.

use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE, PageSize, PageState};

use super::Region;
use crate::boot::Booting;
use crate::launch::Parameters;
use crate::ram::{Ram, Validator, must};
use crate::{Platform, Reason, Stop, layout};

pub struct Arena<'a, P> {
    pub platform: &'a P,
    validator: Validator,
    free: GpaRange,
}

impl<'a, P: Platform> Arena<'a, P> {
    /// There must be only one, or two could hand out the same page.
    pub fn new(_: Booting, platform: &'a P, validator: Validator, free: GpaRange) -> Self {
        assert!(free.is_empty() || free.start() >= layout::PROGRAM.end());
        Self {
            platform,
            validator,
            free,
        }
    }

    /// Where the next allocation starts.
    pub fn next(&self) -> Gpa {
        self.free.start()
    }

    /// Takes whole pages, and leaves them as they are.
    pub fn take(&mut self, bytes: u64) -> Result<Region<'static>, Stop> {
        let taken = bytes
            .checked_next_multiple_of(PAGE_SIZE)
            .and_then(|len| GpaRange::checked(self.next(), len))
            .filter(|&taken| self.free.covers(taken))
            .ok_or(Reason::OutOfMemory.with(bytes))?;
        self.free = GpaRange::between(taken.end(), self.free.end());
        Ok(Region::new(taken))
    }

    /// Zeroed pages on which no other level has a right.
    pub fn private(&mut self, bytes: u64) -> Result<Region<'static>, Stop> {
        let region = self.take(bytes)?;
        change_state(self.platform, region.range(), PageState::Private)?;
        for page in region.pages() {
            must(
                &page,
                self.validator
                    .validate(self.platform, &page, PageSize::Small),
            )?;
        }
        Ok(region)
    }

    pub fn private_page(&mut self) -> Result<Region<'static>, Stop> {
        self.private(PAGE_SIZE)
    }

    /// Also returns all that `allocate` has taken, which must hold no Rust object.
    pub fn gather<T>(
        &mut self,
        allocate: impl FnOnce(&mut Self) -> Result<T, Stop>,
    ) -> Result<(T, Region<'static>), Stop> {
        let start = self.next();
        let made = allocate(self)?;
        Ok((made, Region::new(GpaRange::between(start, self.next()))))
    }

    /// A kernel's text and read-only data, which lie between the monitor's program and the arena.
    pub fn kernel_image(
        &self,
        parameters: &Parameters,
        parts: [GpaRange; 2],
    ) -> [Region<'static>; 2] {
        parts.map(|range| {
            assert!(range.start() >= layout::PROGRAM.end() && range.end() <= parameters.end());
            Region::new(range)
        })
    }

    /// A private page that can become a VMSA.
    pub fn vmsa_page(&mut self) -> Result<Region<'static>, Stop> {
        self.avoid_large_boundary()?;
        self.private_page()
    }

    /// An erratum forbids a VMSA at the start of a large page.
    pub fn avoid_large_boundary(&mut self) -> Result<(), Stop> {
        if self.next().is_aligned(PageSize::Large) {
            self.take(PAGE_SIZE)?;
        }
        Ok(())
    }

    /// Zeroed pages that the host can read and write.
    pub fn shared(&mut self, bytes: u64) -> Result<GpaRange, Stop> {
        let range = self.take(bytes)?.into_range();
        change_state(self.platform, range, PageState::Shared)?;
        for page in range.pages() {
            self.platform.write_shared(page, &[0; PAGE_SIZE as usize]);
        }
        Ok(range)
    }

    /// Zeroed pages of Linux's.
    pub fn for_linux(&mut self, ram: &Ram, bytes: u64) -> Result<Region<'static>, Stop> {
        let region = self.take(bytes)?;
        ram.accept(self.platform, region.range())?;
        Ok(region)
    }
}

pub fn change_state(
    platform: &impl Platform,
    range: GpaRange,
    state: PageState,
) -> Result<(), Stop> {
    let pages = range.pages().map(|page| (page, PageSize::Small));
    Ok(platform.change_page_states(pages, state)?)
}
