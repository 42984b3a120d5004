//! An address space: the areas that a program has mapped, and the tables that they fill on demand.

use core::ops::Range;

use super::Rights;
use super::tables::Tables;
use crate::Machine;
use crate::fs::Mapping;
use crate::prelude::*;

/// As in Linux, the last page is left out: a SYSCALL at its end would return to no valid address.
pub const TOP: u64 = (1 << 47) - PAGE;
pub const BOTTOM: u64 = 0x1_0000;
const MAX_AREAS: usize = 65_530;
/// A stack stops growing this far from the area below it.
const STACK_GAP: u64 = 1 << 20;

#[derive(Clone)]
pub struct Area {
    pub end: u64,
    pub rights: Rights,
    /// With the offset of the area's start. Shared memory is a file with no name.
    pub file: Option<(Rc<Mapping>, u64)>,
    pub is_stack: bool,
    pub(super) on_fork: OnFork,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnFork {
    Keep,
    Wipe,
    Drop,
}

impl Area {
    pub fn new(end: u64, rights: Rights, file: Option<(Rc<Mapping>, u64)>) -> Self {
        Self {
            end,
            rights,
            file,
            is_stack: false,
            on_fork: OnFork::Keep,
        }
    }

    pub fn shared(&self) -> Option<&Rc<Mapping>> {
        self.file
            .as_ref()
            .map(|(mapping, _)| mapping)
            .filter(|it| it.is_shared)
    }

    /// What lies `distance` bytes from the start on.
    pub(super) fn from(&self, distance: u64) -> Self {
        let file = self
            .file
            .clone()
            .map(|(mapping, offset)| (mapping, offset + distance));
        Self { file, ..*self }
    }

    fn continues(&self, before: &Self, distance: u64) -> bool {
        let key = |it: &Self, ahead: u64| {
            let file = it
                .file
                .as_ref()
                .map(|(mapping, offset)| (Rc::as_ptr(mapping), offset + ahead));
            (it.rights, it.is_stack, it.on_fork, file)
        };
        key(self, 0) == key(before, distance)
    }
}

pub struct Space {
    machine: Rc<dyn Machine>,
    pub(super) tables: RefCell<Tables>,
    /// By start. They never overlap, and lie between [`BOTTOM`] and [`TOP`].
    pub areas: RefCell<BTreeMap<u64, Area>>,
    /// What `brk` moves the end of.
    pub heap: Cell<(u64, u64)>,
    /// Areas are placed from here down.
    pub ceiling: Cell<u64>,
    /// Where the last one went, unless a higher one has gone since.
    search_from: Cell<u64>,
    pub stack_limit: Cell<u64>,
    /// The processes that run in it.
    pub users: Cell<usize>,
}

impl Space {
    pub fn new(machine: Rc<dyn Machine>) -> Self {
        Self {
            tables: RefCell::new(Tables::new(machine.clone())),
            machine,
            areas: RefCell::default(),
            heap: Cell::default(),
            ceiling: Cell::new(TOP),
            search_from: Cell::new(TOP),
            stack_limit: Cell::new(0),
            users: Cell::new(1),
        }
    }

    /// Notes that a carrier is about to load the root, which this returns.
    pub fn join(&self, carrier: u64) -> u64 {
        let mut tables = self.tables.borrow_mut();
        tables.carriers |= carrier;
        tables.root()
    }

    pub fn leave(&self, carrier: u64) {
        self.tables.borrow_mut().carriers &= !carrier;
    }

    /// One process is done with it. A carrier may hold on to the empty root for a while.
    pub fn release(&self) {
        self.users.update(|it| it - 1);
        if self.users.get() == 0 {
            self.unmap(0..TOP + PAGE);
        }
    }

    /// Whatever runs in it comes to the kernel with its next access. No page is lost.
    pub fn make_all_fault(&self) {
        self.tables
            .borrow_mut()
            .change_rights(0..TOP, |_| Rights::empty());
    }

    /// In pages: now, and at most.
    pub fn resident(&self) -> (u64, u64) {
        let tables = self.tables.borrow();
        (tables.resident, tables.peak)
    }

    pub fn size(&self) -> u64 {
        self.size_within(&(0..TOP))
    }

    pub(super) fn size_within(&self, range: &Range<u64>) -> u64 {
        let clamp = |at: u64| at.clamp(range.start, range.end);
        self.areas
            .borrow()
            .iter()
            .inspect(|_| self.machine.relax())
            .map(|(&start, area)| clamp(area.end) - clamp(start))
            .sum()
    }

    /// The part of an area that starts with `page`.
    pub(super) fn area_at(&self, page: u64) -> Option<Area> {
        let areas = self.areas.borrow();
        let (start, area) = areas.range(..=page).next_back()?;
        (page < area.end).then(|| area.from(page - start))
    }

    /// The file and the offset that `address` stands for, if it is in a shared mapping.
    pub fn shared_place(&self, address: Address) -> Result<Option<(usize, u64)>> {
        let file = self
            .area_at(address.page())
            .ok_or(EFAULT)?
            .file
            .filter(|it| it.0.is_shared);
        Ok(file.map(|(it, offset)| {
            (
                Rc::as_ptr(&it.file.inode).addr(),
                offset + address.offset() as u64,
            )
        }))
    }

    pub fn is_free(&self, range: &Range<u64>) -> bool {
        let areas = self.areas.borrow();
        areas
            .range(..range.end)
            .next_back()
            .is_none_or(|(_, area)| area.end <= range.start)
    }

    pub(super) fn is_mapped(&self, range: &Range<u64>) -> bool {
        let mut ends = core::iter::successors(Some(range.start), |&at| Some(self.area_at(at)?.end));
        ends.any(|end| end >= range.end)
    }

    /// Finds room for `len` bytes below the ceiling.
    pub fn place(&self, len: u64) -> Result<u64> {
        let ceiling = self.ceiling.get();
        let start = self.place_below(self.search_from.get().min(ceiling), len);
        start
            .or_else(|_| self.place_below(ceiling, len))
            .inspect(|&it| self.search_from.set(it))
    }

    pub(super) fn place_below(&self, mut end: u64, len: u64) -> Result<u64> {
        for (&start, area) in self.areas.borrow().range(..end).rev() {
            if end.saturating_sub(area.end) >= len {
                break;
            }
            end = start;
            self.machine.relax();
        }
        end.checked_sub(len)
            .filter(|&start| start >= BOTTOM)
            .ok_or(ENOMEM)
    }

    /// Refuses a change that could split one area too many.
    pub(super) fn check_count(&self) -> Result {
        require(self.areas.borrow().len() < MAX_AREAS, ENOMEM)
    }

    /// Replaces whatever is there.
    pub fn map(&self, start: u64, area: Area) -> Result {
        require(start < area.end && area.end <= TOP, ENOMEM)?;
        require(start >= BOTTOM, EPERM)?;
        self.check_count()?;
        let range = start..area.end;
        if !self.is_free(&range) {
            self.unmap(range.clone());
        }
        self.areas.borrow_mut().insert(start, area);
        self.merge(range);
        Ok(())
    }

    pub(super) fn unmap(&self, range: Range<u64>) {
        self.tables.borrow_mut().unmap(range.clone());
        self.split(&range);
        self.search_from.update(|it| it.max(range.end));
        let removed = Vec::from_iter(self.areas.borrow_mut().extract_if(range, |_, _| true));
        drop(removed);
    }

    /// Applies `edit` to all of `range`, and stops at its first error.
    pub(super) fn edit(
        &self,
        range: Range<u64>,
        mut edit: impl FnMut(u64, &mut Area) -> Result,
    ) -> Result {
        require(self.is_mapped(&range), ENOMEM)?;
        self.check_count()?;
        self.split(&range);
        let result = (self.areas.borrow_mut().range_mut(range.clone()))
            .try_for_each(|(&start, area)| edit(start, area));
        self.merge(range);
        result
    }

    /// Leaves no area that lies only partly in `range`.
    fn split(&self, range: &Range<u64>) {
        let mut areas = self.areas.borrow_mut();
        for at in [range.start, range.end] {
            if let Some((start, area)) =
                areas.range_mut(..at).next_back().filter(|it| it.1.end > at)
            {
                let rest = area.from(at - start);
                area.end = at;
                areas.insert(at, rest);
            }
        }
    }

    /// Joins the areas in and around `range` that are alike.
    fn merge(&self, range: Range<u64>) {
        let mut areas = self.areas.borrow_mut();
        let mut limit = range.end + 1;
        while limit > range.start {
            let mut last_two = areas.range_mut(..limit).rev();
            let (Some((&start, area)), Some((&earlier, before))) =
                (last_two.next(), last_two.next())
            else {
                return;
            };
            limit = start;
            if before.end == start && area.continues(before, start - earlier) {
                before.end = area.end;
                areas.remove(&start);
            }
        }
    }

    /// Extends the stack down to `page`, if that is just below it.
    pub(super) fn grow_stack(&self, page: u64) -> Option<Area> {
        let (start, area) = self
            .areas
            .borrow()
            .range(page..)
            .next()
            .map(|(&start, it)| (start, it.clone()))?;
        let fits = area.is_stack
            && area.end - page <= self.stack_limit.get()
            && self.is_free(&(page.checked_sub(STACK_GAP)?..start));
        fits.then(|| {
            self.map(
                page,
                Area {
                    end: start,
                    ..area.clone()
                },
            )
            .ok()
        })??;
        Some(area)
    }

    /// Makes the pages that map these bytes of `inode` fault again. Private copies go only with `all`.
    pub fn unmap_file(&self, inode: &Inode, bytes: &Range<u64>, all: bool) {
        for (&start, area) in self.areas.borrow().iter() {
            self.machine.relax();
            if let Some((mapping, offset)) = &area.file
                && core::ptr::eq(&*mapping.file.inode, inode)
                && (all || mapping.is_shared)
            {
                let address = |at: u64| start + at.saturating_sub(*offset).min(area.end - start);
                self.tables
                    .borrow_mut()
                    .unmap(address(bytes.start)..address(bytes.end));
            }
        }
    }

    /// Makes it a clone's own. To the program that is like a fork, but that it keeps all its areas.
    pub fn thaw(&self) {
        let mut tables = self.tables.borrow_mut();
        if tables.thaw() {
            let areas = self.areas.borrow();
            let wiped = areas.iter().filter(|it| it.1.on_fork == OnFork::Wipe);
            wiped.for_each(|(&start, area)| tables.unmap(start..area.end));
        }
    }

    /// A copy for a child. Both then copy a private page before they write it.
    pub fn fork(&self, kernel: &Kernel) -> Result<Self> {
        let child = Self {
            heap: self.heap.clone(),
            ceiling: self.ceiling.clone(),
            stack_limit: self.stack_limit.clone(),
            ..Self::new(kernel.machine.clone())
        };
        let (mut ours, mut theirs) = (self.tables.borrow_mut(), child.tables.borrow_mut());
        ours.change_rights(0..TOP, |rights| rights - Rights::WRITE);
        for (&start, area) in self
            .areas
            .borrow()
            .iter()
            .filter(|it| it.1.on_fork != OnFork::Drop)
        {
            kernel.reserve_memory()?;
            child.areas.borrow_mut().insert(start, area.clone());
            // What the file still has can be found again, and most children exec at once.
            let is_private = |(page, frame, _): &(u64, &Frame, Rights)| {
                area.on_fork == OnFork::Keep
                    && area.file.as_ref().is_none_or(|(mapping, offset)| {
                        !mapping.holds((offset + page - start) / PAGE, frame)
                    })
            };
            for (page, frame, rights) in ours.iter(start..area.end).filter(is_private) {
                kernel.reserve_memory()?;
                theirs.set(page, frame.clone(), rights);
            }
        }
        drop(theirs);
        Ok(child)
    }
}
