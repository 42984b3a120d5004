//! Reads the headers of an ELF program, any byte of which may be hostile.

use core::ops::Range;

use crate::memory::{Rights, TOP};
use crate::prelude::*;

const MAGIC: &[u8] = b"\x7fELF\x02\x01";
const X86_64: u16 = 62;
const EXECUTABLE: u16 = 2;
const SHARED_OBJECT: u16 = 3;
const MAX_SEGMENTS: u16 = 1024;

const LOAD: u32 = 1;
const INTERPRETER: u32 = 3;
const GNU_STACK: u32 = 0x6474_e551;

#[derive(FromBytes)]
#[repr(C)]
pub struct Header {
    identity: [u8; 16],
    kind: u16,
    machine: u16,
    _version: u32,
    entry: u64,
    table_offset: u64,
    _sections: [u8; 14],
    entry_size: u16,
    count: u16,
    _section_sizes: [u8; 6],
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Segment {
    kind: u32,
    flags: u32,
    pub offset: u64,
    pub address: u64,
    _physical: u64,
    pub file_size: u64,
    pub memory_size: u64,
    alignment: u64,
}

/// Addresses are the file's own. Every segment lies within `span`, and that below [`TOP`].
pub struct Elf {
    /// Whether it can be loaded anywhere.
    pub is_movable: bool,
    pub entry: u64,
    pub segments: Vec<Segment>,
    /// Whole pages.
    pub span: Range<u64>,
    pub alignment: u64,
    /// Where the file has the interpreter's path.
    pub interpreter: Option<(u64, u64)>,
    /// Where the table of segments will be, and its length.
    pub table: (u64, u64),
    pub wants_executable_stack: bool,
}

impl Header {
    pub fn parse(start: &[u8]) -> Result<Self> {
        let (it, _) = Self::read_from_prefix(start).map_err(|_| ENOEXEC)?;
        let is_ours = it.identity.starts_with(MAGIC)
            && matches!(it.kind, EXECUTABLE | SHARED_OBJECT)
            && it.machine == X86_64
            && usize::from(it.entry_size) == size_of::<Segment>()
            && (1..=MAX_SEGMENTS).contains(&it.count);
        require(is_ours, ENOEXEC).map(|()| it)
    }

    /// The offset and the size of the table of segments.
    pub fn table(&self) -> (u64, u64) {
        (
            self.table_offset,
            u64::from(self.count) * u64::from(self.entry_size),
        )
    }
}

impl Segment {
    pub fn rights(&self) -> Rights {
        let bits = [(4, Rights::READ), (2, Rights::WRITE), (1, Rights::EXECUTE)];
        bits.into_iter()
            .filter(|it| self.flags & it.0 != 0)
            .map(|it| it.1)
            .collect()
    }

    fn is_sound(&self) -> bool {
        let ends_in_range = |start: u64, len| start.checked_add(len).is_some_and(|end| end <= TOP);
        self.file_size <= self.memory_size
            && ends_in_range(self.address, self.memory_size)
            && ends_in_range(self.offset, self.file_size)
            && (self.file_size == 0 || self.address % PAGE == self.offset % PAGE)
    }
}

impl Elf {
    pub fn parse(header: &Header, table: &[u8]) -> Result<Self> {
        require(table.len() as u64 == header.table().1, ENOEXEC)?;
        let all = || {
            table
                .chunks(size_of::<Segment>())
                .filter_map(|it| Segment::read_from_bytes(it).ok())
        };
        let segments = Vec::from_iter(all().filter(|it| it.kind == LOAD && it.memory_size > 0));
        require(segments.iter().all(Segment::is_sound), ENOEXEC)?;
        let start = segments
            .iter()
            .map(|it| it.address - it.address % PAGE)
            .min()
            .ok_or(ENOEXEC)?;
        let end = segments
            .iter()
            .map(|it| (it.address + it.memory_size).next_multiple_of(PAGE))
            .max()
            .ok_or(ENOEXEC)?;
        let alignments = segments
            .iter()
            .map(|it| it.alignment)
            .filter(|it| it.is_power_of_two() && *it <= 1 << 30);
        let holder = segments
            .iter()
            .find(|it| (it.offset..it.offset + it.file_size).contains(&header.table_offset));
        Ok(Self {
            is_movable: header.kind == SHARED_OBJECT,
            entry: header.entry,
            span: start..end,
            alignment: alignments.fold(PAGE, u64::max),
            interpreter: all()
                .find(|it| it.kind == INTERPRETER)
                .map(|it| (it.offset, it.file_size)),
            table: (
                holder.map_or(0, |it| it.address + (header.table_offset - it.offset)),
                header.count.into(),
            ),
            wants_executable_stack: all()
                .any(|it| it.kind == GNU_STACK && it.rights().contains(Rights::EXECUTE)),
            segments,
        })
    }
}
