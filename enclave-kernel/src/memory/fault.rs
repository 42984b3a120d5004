//! Fills the page tables from the areas: demand paging, and copy on write.

use super::{Area, Memory, Rights};
use crate::prelude::*;

/// A fault on a file maps the cached pages in this aligned span too.
const AROUND: u64 = 16 * PAGE;
/// A fault on fresh memory maps at most so many pages.
const AHEAD: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Unmapped,
    Forbidden,
    /// It is beyond the end of its file, or cannot be had.
    NoPage,
}

impl Memory<'_> {
    /// Makes the tables allow `access` at `address`, if its area does.
    pub fn fault(&self, address: Address, access: Rights) -> core::result::Result<(), Fault> {
        let (space, page) = (&self.space, address.page());
        let area = space.area_at(page).or_else(|| space.grow_stack(page));
        let area = area.ok_or(Fault::Unmapped)?;
        if !area.rights.allow(access) {
            return Err(Fault::Forbidden);
        }
        self.fill(page, &area, access == Rights::WRITE)
            .map_err(|_| Fault::NoPage)
    }

    /// `area` starts at `page`.
    fn fill(&self, page: u64, area: &Area, writes: bool) -> Result {
        self.kernel.reserve_memory()?;
        let tables = &self.space.tables;
        let mapped = tables
            .borrow()
            .get(page)
            .map(|(frame, rights)| (frame.is_shared(), rights, frame.clone()));
        let (is_new, read_only) = (
            mapped.is_none(),
            (area.rights - Rights::WRITE) | Rights::READ,
        );
        let (is_shared, frame) = match (mapped, &area.file) {
            // Another thread has been here first.
            (Some((_, rights, _)), _) if rights.contains(Rights::WRITE) => return Ok(()),
            (Some((is_shared, _, frame)), _) => (is_shared, frame),
            (None, Some((mapping, offset))) => (true, mapping.page(self.kernel, offset / PAGE)?),
            (None, None) if writes => return self.fill_fresh(page, area),
            (None, None) => (true, self.kernel.zeros.clone()),
        };
        let frame = match &area.file {
            Some((mapping, offset)) if writes && mapping.is_shared => {
                mapping.page_to_write(self.kernel, offset / PAGE)?
            }
            _ if writes && (is_shared || self.kernel.machine.is_frozen(&frame)) => {
                Frame::with(&frame)
            }
            _ => frame,
        };
        tables
            .borrow_mut()
            .set(page, frame, if writes { area.rights } else { read_only });
        if is_new && !writes && area.file.is_some() {
            self.map_around(page, read_only);
        }
        Ok(())
    }

    /// A program that has been writing its way up will go on, so it gets as many pages again.
    fn fill_fresh(&self, page: u64, area: &Area) -> Result {
        let mut tables = self.space.tables.borrow_mut();
        let is_written = |back: &u64| {
            tables
                .get(page - back * PAGE)
                .is_some_and(|it| it.1.contains(Rights::WRITE))
        };
        let behind = (1..=AHEAD).take_while(is_written).count().max(1);
        for page in (page..area.end).step_by(PAGE as usize).take(behind) {
            if tables.get(page).is_some() {
                break;
            }
            tables.set(page, Frame::zeroed(), area.rights);
        }
        Ok(())
    }

    fn map_around(&self, page: u64, rights: Rights) {
        let (areas, mut tables) = (self.space.areas.borrow(), self.space.tables.borrow_mut());
        let Some((
            &start,
            Area {
                end,
                file: Some((mapping, offset)),
                ..
            },
        )) = areas.range(..=page).next_back()
        else {
            return;
        };
        let first = page - page % AROUND;
        let index = |page: u64| (offset + page.clamp(start, *end) - start) / PAGE;
        mapping.each_cached(index(first)..index(first + AROUND), |index, frame| {
            let page = start + (index * PAGE - offset);
            if tables.get(page).is_none() {
                tables.set(page, frame.clone(), rights);
            }
        });
    }
}
