//! The list of records that Linux takes with its boot parameters, and shows in sysfs.

use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE};
use zerocopy::{Immutable, IntoBytes};

use crate::memory::Arena;
use crate::ram::Ram;
use crate::{Platform, Region, Stop};

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    next: Gpa,
    kind: u32,
    len: u32,
}

const HEADER_SIZE: u64 = size_of::<Header>() as u64;

#[derive(Default)]
pub struct SetupData {
    /// Zero while the list is empty.
    pub first: Gpa,
}

impl SetupData {
    pub fn add(
        &mut self,
        arena: &mut Arena<impl Platform>,
        ram: &Ram,
        kind: u32,
        bytes: &[u8],
    ) -> Result<(), Stop> {
        let record = self.add_zeros(arena, ram, kind, bytes.len() as u64)?;
        arena.platform.write_bytes(&record.at(HEADER_SIZE), bytes);
        Ok(())
    }

    /// Adds a copy of a part of the image.
    pub fn add_copy(
        &mut self,
        arena: &mut Arena<impl Platform>,
        ram: &Ram,
        kind: u32,
        from: GpaRange,
    ) -> Result<(), Stop> {
        let record = self.add_zeros(arena, ram, kind, from.len())?;
        let mut piece = [0; PAGE_SIZE as usize];
        for offset in (0..from.len()).step_by(piece.len()) {
            let piece = &mut piece[..PAGE_SIZE.min(from.len() - offset) as usize];
            arena.platform.read_bytes(from.start() + offset, piece);
            arena
                .platform
                .write_bytes(&record.at(HEADER_SIZE + offset), piece);
        }
        Ok(())
    }

    /// Returns the new record.
    fn add_zeros(
        &mut self,
        arena: &mut Arena<impl Platform>,
        ram: &Ram,
        kind: u32,
        len: u64,
    ) -> Result<Region<'static>, Stop> {
        let header = Header {
            next: self.first,
            kind,
            len: len as u32,
        };
        let record = arena.for_linux(ram, HEADER_SIZE + len)?;
        arena.platform.write(&record, &header);
        self.first = record.start();
        Ok(record)
    }
}
