//! The syscalls that change an address space.

use core::ops::Range;

use linux_raw_sys::general::*;

use super::space::{BOTTOM, OnFork};
use super::{Area, Rights, Space, TOP};
use crate::fs::Mapping;
use crate::prelude::*;

fn whole_pages(len: u64) -> Result<u64> {
    len.checked_next_multiple_of(PAGE)
        .filter(|&it| it <= TOP)
        .ok_or(ENOMEM)
}

fn pages(start: Address, len: u64) -> Result<Range<u64>> {
    require(start.offset() == 0, EINVAL)?;
    let end = start
        .0
        .checked_add(whole_pages(len)?)
        .filter(|&end| end <= TOP);
    Ok(start.0..end.ok_or(ENOMEM)?)
}

impl Task<'_> {
    /// Linux's own guess: what could never be had is refused at once.
    fn check_growth(&self, space: &Space, new: Range<u64>, is_committed: bool) -> Result {
        let (limit, len) = (self.process.limit(RLIMIT_AS), new.end - new.start);
        require(
            limit == u64::MAX || space.size() - space.size_within(&new) + len <= limit,
            ENOMEM,
        )?;
        require(!is_committed || len <= self.kernel.system.memory, ENOMEM)
    }

    pub fn sys_brk(&self, Address(wanted): Address) -> Result<u64> {
        let space = self.memory().space;
        let (start, end) = space.heap.get();
        let resize = || {
            require(
                wanted >= start && wanted - start <= self.process.limit(RLIMIT_DATA),
                ENOMEM,
            )?;
            let (old, new) = (whole_pages(end)?, whole_pages(wanted)?);
            if new > old {
                require(space.is_free(&(old..new + PAGE)), ENOMEM)?;
                self.check_growth(&space, old..new, true)?;
                return space.map(old, Area::new(new, Rights::DATA, None));
            }
            space.unmap(new..old);
            Ok(())
        };
        if resize().is_ok() {
            space.heap.set((start, wanted));
        }
        Ok(space.heap.get().1)
    }

    pub fn sys_mmap(
        &self,
        hint: Address,
        len: u64,
        rights: u32,
        flags: u32,
        fd: u32,
        offset: u64,
    ) -> Result<u64> {
        let (space, rights) = (self.memory().space, Rights::from_bits_truncate(rights));
        require(offset.is_multiple_of(PAGE), EINVAL)?;
        let file = (flags & MAP_ANONYMOUS == 0)
            .then(|| self.file(fd))
            .transpose()?;
        require(
            len > 0
                && matches!(
                    flags & MAP_TYPE,
                    MAP_SHARED | MAP_PRIVATE | MAP_SHARED_VALIDATE
                ),
            EINVAL,
        )?;
        require(flags & MAP_HUGETLB == 0, ENOMEM)?;
        require(
            !self.kernel.policy.refuse_jit || !rights.contains(Rights::WRITE | Rights::EXECUTE),
            EACCES,
        )?;
        let (len, is_shared) = (whole_pages(len)?, flags & MAP_SHARED != 0);

        let start = if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0 {
            let range = pages(hint, len)?;
            require(
                flags & MAP_FIXED_NOREPLACE == 0 || space.is_free(&range),
                EEXIST,
            )?;
            range.start
        } else {
            match pages(Address(hint.page()), len) {
                Ok(range) if range.start >= BOTTOM && space.is_free(&range) => range.start,
                _ if flags & MAP_32BIT != 0 => space.place_below(1 << 31, len)?,
                _ => space.place(len)?,
            }
        };
        let file = file.filter(|it| !it.maps_as_zeros());
        if let Some(file) = file.as_ref().filter(|_| rights.contains(Rights::EXECUTE)) {
            require(self.kernel.may_execute(&file.inode), EPERM)?;
        }
        let is_committed =
            flags & MAP_NORESERVE == 0 && rights.contains(Rights::WRITE) && file.is_none();
        self.check_growth(&space, start..start + len, is_committed)?;
        let file = match file {
            Some(file) => {
                require(
                    offset
                        .checked_add(len)
                        .is_some_and(|end| end.cast_signed() >= 0),
                    EOVERFLOW,
                )?;
                Some((Mapping::new(self, file, is_shared, rights)?, offset))
            }
            None if is_shared => Some((
                Mapping::new(self, self.shared_memory(len), true, rights)?,
                0,
            )),
            None => None,
        };
        let mut area = Area::new(start + len, rights, file);
        area.is_stack = flags & MAP_GROWSDOWN != 0 && area.file.is_none();
        space.map(start, area)?;
        if flags & MAP_POPULATE != 0 {
            let copies = !is_shared && rights.contains(Rights::WRITE);
            // The mapping stands in any case.
            let _ = self.populate(
                start..start + len,
                if copies { Rights::WRITE } else { Rights::READ },
            );
        }
        Ok(start)
    }

    fn populate(&self, range: Range<u64>, access: Rights) -> Result {
        range.step_by(PAGE as usize).try_for_each(|page| {
            self.kernel.machine.relax();
            self.memory().pin(Address(page), 1, access).map(drop)
        })
    }

    pub fn sys_munmap(&self, start: Address, len: u64) -> Result {
        let range = pages(start, len)
            .ok()
            .filter(|it| !it.is_empty())
            .ok_or(EINVAL)?;
        let space = self.memory().space;
        let splits_one = space
            .area_at(range.start.wrapping_sub(PAGE))
            .is_some_and(|it| it.end > range.end);
        if splits_one {
            space.check_count()?;
        }
        space.unmap(range);
        Ok(())
    }

    pub fn sys_mprotect(&self, start: Address, len: u64, bits: u32) -> Result {
        only(bits, Rights::all().bits() | PROT_SEM | PROT_GROWSDOWN)?;
        let (space, mut range, rights) = (
            self.memory().space,
            pages(start, len)?,
            Rights::from_bits_truncate(bits),
        );
        if range.is_empty() {
            return Ok(());
        }
        if bits & PROT_GROWSDOWN != 0 {
            let areas = space.areas.borrow();
            let stack = areas
                .range(..=range.start)
                .next_back()
                .filter(|it| it.1.is_stack);
            range.start = *stack.ok_or(EINVAL)?.0;
        }
        // First, since it may ask the outside, which can change any space.
        if rights.contains(Rights::WRITE) {
            self.shared_mappings(&range)
                .iter()
                .try_for_each(|it| it.allow_writes(self.kernel))?;
        }
        space.edit(range, |start, area| {
            let is_new_code = rights.contains(Rights::EXECUTE)
                && (rights.contains(Rights::WRITE) || !area.rights.contains(Rights::EXECUTE));
            require(!(self.kernel.policy.refuse_jit && is_new_code), EACCES)?;
            area.rights = rights;
            // The right to write comes by a fault, which copies the page if it must.
            let change = |old: Rights| match rights.is_empty() {
                true => rights,
                false => rights & (old | !Rights::WRITE) | Rights::READ,
            };
            space
                .tables
                .borrow_mut()
                .change_rights(start..area.end, change);
            Ok(())
        })
    }

    fn shared_mappings(&self, range: &Range<u64>) -> Vec<Rc<Mapping>> {
        let space = self.memory().space;
        let areas = space.areas.borrow();
        let within = areas
            .range(..range.end)
            .rev()
            .take_while(|it| it.1.end > range.start);
        within
            .filter_map(|(_, area)| area.shared().cloned())
            .collect()
    }

    pub fn sys_mremap(
        &self,
        old: Address,
        old_len: u64,
        new_len: u64,
        flags: u32,
        wanted: Address,
    ) -> Result<u64> {
        only(flags, MREMAP_MAYMOVE | MREMAP_FIXED)?;
        require(new_len > 0 && flags != MREMAP_FIXED, EINVAL)?;
        let (space, new_len) = (
            self.memory().space,
            whole_pages(new_len).map_err(|_| EINVAL)?,
        );
        let mut old = pages(old, old_len).map_err(|_| EINVAL)?;
        let area = space.area_at(old.start).ok_or(EFAULT)?;
        // With no length, it makes a second mapping of the same shared pages.
        require(!old.is_empty() || area.shared().is_some(), EINVAL)?;
        let fixed = (flags & MREMAP_FIXED != 0)
            .then(|| pages(wanted, new_len).map_err(|_| EINVAL))
            .transpose()?;
        require(
            fixed
                .as_ref()
                .is_none_or(|it| it.end <= old.start || old.end <= it.start),
            EINVAL,
        )?;
        if old.start + new_len < old.end {
            space.unmap(old.start + new_len..old.end);
            old.end = old.start + new_len;
        }
        let growth = old.end..old.start + new_len;
        if fixed.is_none() && growth.is_empty() {
            return Ok(old.start);
        }
        require(old.end <= area.end, EFAULT)?;
        require(
            area.file
                .as_ref()
                .is_none_or(|it| (it.1 + new_len).cast_signed() >= 0),
            EINVAL,
        )?;
        self.check_growth(
            &space,
            TOP..TOP + (growth.end - growth.start),
            area.file.is_none() && area.rights.contains(Rights::WRITE),
        )?;
        if fixed.is_none() && growth.end <= TOP && space.is_free(&growth) {
            let more = Area {
                end: growth.end,
                ..area.from(old.end - old.start)
            };
            return space.map(old.end, more).map(|()| old.start);
        }
        require(flags & MREMAP_MAYMOVE != 0, ENOMEM)?;
        let start = fixed.map_or_else(|| space.place(new_len), |it| Ok(it.start))?;
        space.map(
            start,
            Area {
                end: start + new_len,
                ..area
            },
        )?;
        space.tables.borrow_mut().move_pages(old.clone(), start);
        space.unmap(old);
        Ok(start)
    }

    pub fn sys_madvise(&self, start: Address, len: u64, advice: u32) -> Result {
        let (space, range) = (self.memory().space, pages(start, len)?);
        let on_fork = |wanted| {
            space.edit(range.clone(), |_, area| {
                require(wanted != OnFork::Wipe || area.file.is_none(), EINVAL)?;
                area.on_fork = wanted;
                Ok(())
            })
        };
        match advice {
            MADV_DONTNEED | MADV_FREE => space.tables.borrow_mut().unmap(range.clone()),
            MADV_WIPEONFORK => on_fork(OnFork::Wipe)?,
            MADV_DONTFORK => on_fork(OnFork::Drop)?,
            MADV_KEEPONFORK | MADV_DOFORK => on_fork(OnFork::Keep)?,
            MADV_POPULATE_READ => self.populate(range.clone(), Rights::READ)?,
            MADV_POPULATE_WRITE => self.populate(range.clone(), Rights::WRITE)?,
            // Nothing is ever swapped, merged or dumped.
            MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_HUGEPAGE
            | MADV_NOHUGEPAGE | MADV_DONTDUMP | MADV_DODUMP | MADV_COLD | MADV_PAGEOUT => {}
            _ => return Err(EINVAL),
        }
        require(space.is_mapped(&range), ENOMEM)
    }

    pub fn sys_msync(&self, start: Address, len: u64, flags: u32) -> Result {
        only(flags, MS_ASYNC | MS_SYNC | MS_INVALIDATE)?;
        require(flags & (MS_ASYNC | MS_SYNC) != MS_ASYNC | MS_SYNC, EINVAL)?;
        let range = pages(start, len)?;
        for mapping in self.shared_mappings(&range) {
            mapping.sync(self.kernel, flags & MS_SYNC != 0)?;
        }
        require(self.memory().space.is_mapped(&range), ENOMEM)
    }

    pub fn sys_mincore(&self, start: Address, len: u64, vector: Address) -> Result {
        let (space, range) = (self.memory().space, pages(start, len)?);
        require(space.is_mapped(&range), ENOMEM)?;
        (0..)
            .zip(range.step_by(PAGE as usize))
            .try_for_each(|(index, page)| {
                self.kernel.machine.relax();
                let is_there = space.tables.borrow().get(page).is_some();
                self.put(vector + index, &u8::from(is_there))
            })
    }

    /// And `munlock`. No page of an enclave is ever swapped.
    pub fn sys_mlock(&self, start: Address, len: u64) -> Result {
        let range = pages(
            Address(start.page()),
            len.saturating_add(start.offset() as u64),
        )?;
        require(self.memory().space.is_mapped(&range), ENOMEM)
    }
}
