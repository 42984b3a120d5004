//! Builds page tables, during the boot.
//!
//! It only fills entries that are empty, so it cannot take memory from under the monitor. It follows
//! the entries that it finds, so no other level may yet have had a right on the tables.

use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE};

use super::{Arena, Region};
use crate::paging::Flags;
use crate::{Platform, Stop, layout};

const ENTRIES: usize = 512;

pub struct PageTables {
    root: Gpa,
}

impl PageTables {
    /// Those that the monitor runs on.
    pub const MONITOR: Self = Self {
        root: layout::PAGE_TABLES.start(),
    };

    pub fn new(arena: &mut Arena<impl Platform>) -> Result<Self, Stop> {
        let root = arena.private_page()?.start();
        Ok(Self { root })
    }

    pub fn root(&self) -> Gpa {
        self.root
    }

    /// Maps `range` at `address`.
    pub fn map(
        &self,
        arena: &mut Arena<impl Platform>,
        address: u64,
        range: GpaRange,
        flags: Flags,
    ) -> Result<(), Stop> {
        for (n, page) in (0..).zip(range.pages()) {
            let index = |shift: u32| ((address + n * PAGE_SIZE) >> shift) as usize % ENTRIES;
            let mut table = self.root;
            for shift in [39, 30, 21] {
                table = next_table(arena, table, index(shift))?;
            }
            fill(arena.platform, table, index(12), flags.entry(page));
        }
        Ok(())
    }

    /// The table in the root's slot `index`, or a new one.
    pub fn child(&self, arena: &mut Arena<impl Platform>, index: usize) -> Result<Gpa, Stop> {
        next_table(arena, self.root, index)
    }

    /// Maps all of private memory in the root's slot `index`, for CPL0 and as data.
    pub fn map_all(&self, arena: &mut Arena<impl Platform>, index: usize) -> Result<(), Stop> {
        let table = self.child(arena, index)?;
        for gib in 0..ENTRIES {
            fill(
                arena.platform,
                table,
                gib,
                (Flags::DATA | Flags::HUGE).entry(Gpa((gib as u64) << 30)),
            );
        }
        Ok(())
    }

    /// Puts a table of Linux's in the root's slot `index`. Nothing may be mapped afterwards.
    pub fn link(&self, platform: &impl Platform, index: usize, table: Gpa) {
        fill(
            platform,
            self.root,
            index,
            (Flags::TABLE | Flags::NO_EXECUTE).entry(table),
        );
    }
}

fn slot(table: Gpa, index: usize) -> Gpa {
    assert!(index < ENTRIES);
    table + 8 * index as u64
}

fn fill(platform: &impl Platform, table: Gpa, index: usize, entry: u64) {
    let slot = slot(table, index);
    assert!(platform.read::<u64>(slot) == 0);
    platform.write(&Region::new(GpaRange::between(slot, slot + 8)), &entry);
}

fn next_table(arena: &mut Arena<impl Platform>, table: Gpa, index: usize) -> Result<Gpa, Stop> {
    let entry: u64 = arena.platform.read(slot(table, index));
    if entry != 0 {
        assert!(entry & Flags::HUGE.bits() == 0);
        return Ok(Gpa(entry & !Flags::all().bits()));
    }
    let next = arena.private_page()?.start();
    fill(arena.platform, table, index, Flags::TABLE.entry(next));
    Ok(next)
}
