//! The headers of an ELF file, checked against its size.
//!
//! The `elf` crate parses them, but we do the reading: its own readers allocate what the file asks for.

use std::ffi::CStr;
use std::ops::Range;

use elf::abi;
use elf::dynamic::DynamicTable;
use elf::endian::LittleEndian;
use elf::file::{Class, FileHeader, parse_ident};
use elf::section::{SectionHeader, SectionHeaderTable};
use elf::segment::SegmentTable;

use crate::input::{Input, read};
use crate::pages::{MAX_FILE_SIZE, Pages};

const FILE_HEADER_SIZE: u64 = 64;
const SEGMENT_HEADER_SIZE: u64 = 56;
const SECTION_HEADER_SIZE: u64 = 64;
const MAX_SEGMENTS: u64 = 128;
const MAX_SECTIONS: u64 = 1024;
/// Of the section names, and of the dynamic entries.
const MAX_TABLE_SIZE: u64 = 64 << 10;

/// Bytes of the file that are loaded. Neither their offsets nor their addresses overflow.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub address: u64,
    pub offset: u64,
    pub size: u64,
}

impl Extent {
    /// Cut off where the file ends.
    fn new(address: u64, offset: u64, size: u64, file_size: u64) -> Option<Self> {
        let size = size.min(file_size.checked_sub(offset)?);
        (size > 0 && address < 1 << 63).then_some(Self {
            address,
            offset,
            size,
        })
    }

    pub fn bytes(self) -> Range<u64> {
        self.offset..self.offset + self.size
    }

    pub fn addresses(self) -> Range<u64> {
        self.address..self.address + self.size
    }

    /// The part that is loaded at `addresses`.
    pub fn part(self, addresses: &Range<u64>) -> Option<Self> {
        let address = addresses.start.max(self.address);
        let end = addresses.end.min(self.addresses().end);
        (address < end).then(|| Self {
            address,
            offset: self.offset + (address - self.address),
            size: end - address,
        })
    }
}

pub(crate) struct Segment {
    pub extent: Extent,
    pub executable: bool,
    pub writable: bool,
}

pub(crate) struct Section {
    pub extent: Extent,
    pub executable: bool,
    name: usize,
}

pub(crate) struct Image {
    size: u64,
    pub entry: u64,
    pub segments: Vec<Segment>,
    dynamic: Vec<u8>,
    pub eh_frame_hdr: Option<Extent>,
    /// Those that are loaded. A program runs without section headers, so there may be none.
    pub sections: Vec<Section>,
    names: Vec<u8>,
}

impl Image {
    pub fn read(file: &(impl Input + ?Sized), size: u64) -> Option<Self> {
        let bytes = read(file, 0..FILE_HEADER_SIZE, FILE_HEADER_SIZE)?;
        let (ident, tail) = bytes.split_at(abi::EI_NIDENT);
        let header = FileHeader::parse_tail(parse_ident::<LittleEndian>(ident).ok()?, tail).ok()?;
        if header.class != Class::ELF64 || header.e_machine != abi::EM_X86_64 {
            return None;
        }
        let mut image = Self {
            size: size.min(MAX_FILE_SIZE),
            entry: header.e_entry,
            segments: Vec::new(),
            dynamic: Vec::new(),
            eh_frame_hdr: None,
            sections: Vec::new(),
            names: Vec::new(),
        };
        let (offset, count) = (header.e_phoff, header.e_phnum);
        let table = read_table(file, offset, count, SEGMENT_HEADER_SIZE, MAX_SEGMENTS)?;
        let mut dynamic = None;
        for segment in SegmentTable::new(LittleEndian, Class::ELF64, &table) {
            let extent = Extent::new(
                segment.p_vaddr,
                segment.p_offset,
                segment.p_filesz,
                image.size,
            );
            match segment.p_type {
                abi::PT_LOAD => image.segments.extend(extent.map(|extent| Segment {
                    extent,
                    executable: segment.p_flags & abi::PF_X != 0,
                    writable: segment.p_flags & abi::PF_W != 0,
                })),
                abi::PT_DYNAMIC => dynamic = extent,
                abi::PT_GNU_EH_FRAME => image.eh_frame_hdr = extent,
                _ => {}
            }
        }
        let dynamic = dynamic.and_then(|table| read(file, table.bytes(), MAX_TABLE_SIZE));
        image.dynamic = dynamic.unwrap_or_default();
        image.read_sections(file, &header);
        (!image.segments.is_empty()).then_some(image)
    }

    fn read_sections(
        &mut self,
        file: &(impl Input + ?Sized),
        header: &FileHeader<LittleEndian>,
    ) -> Option<()> {
        let (offset, count) = (header.e_shoff, header.e_shnum);
        let table = read_table(file, offset, count, SECTION_HEADER_SIZE, MAX_SECTIONS)?;
        let table = SectionHeaderTable::new(LittleEndian, Class::ELF64, &table);
        let extent = |s: &SectionHeader| Extent::new(s.sh_addr, s.sh_offset, s.sh_size, self.size);
        let has = |s: &SectionHeader, flag: u32| s.sh_flags & u64::from(flag) != 0;
        let names = extent(&table.get(header.e_shstrndx.into()).ok()?)?;
        self.names = read(file, names.bytes(), MAX_TABLE_SIZE)?;
        let loaded = table
            .iter()
            .filter(|s| has(s, abi::SHF_ALLOC) && s.sh_type != abi::SHT_NOBITS);
        let sections = loaded.filter_map(|s| {
            Some(Section {
                extent: extent(&s)?,
                executable: has(&s, abi::SHF_EXECINSTR),
                name: s.sh_name as usize,
            })
        });
        self.sections = sections.collect();
        Some(())
    }

    pub fn section(&self, name: &CStr) -> Option<Extent> {
        let name = name.to_bytes_with_nul();
        let named = |section: &&Section| {
            let rest = self.names.get(section.name..);
            rest.is_some_and(|rest| rest.starts_with(name))
        };
        Some(self.sections.iter().find(named)?.extent)
    }

    /// From `address` to the end of its segment.
    pub fn loaded_from(&self, address: u64) -> Option<Extent> {
        let mut extents = self.segments.iter().map(|segment| segment.extent);
        let extent = extents.find(|extent| extent.addresses().contains(&address))?;
        extent.part(&(address..u64::MAX))
    }

    pub fn code_segments(&self) -> impl Iterator<Item = Extent> {
        let executable = self.segments.iter().filter(|segment| segment.executable);
        executable.map(|segment| segment.extent)
    }

    pub fn code_pages(&self) -> Pages {
        let mut pages = Pages::none(self.size);
        self.code_segments()
            .for_each(|segment| pages.insert(segment.bytes()));
        pages
    }

    /// Of the last entry with this tag, as for the loader.
    pub fn dynamic_value(&self, tag: i64) -> Option<u64> {
        let table = DynamicTable::new(LittleEndian, Class::ELF64, &self.dynamic);
        let entries = table.iter().take_while(|entry| entry.d_tag != abi::DT_NULL);
        Some(entries.filter(|entry| entry.d_tag == tag).last()?.d_val())
    }

    pub fn has_text_relocations(&self) -> bool {
        let flags = self.dynamic_value(abi::DT_FLAGS).unwrap_or(0);
        flags.cast_signed() & abi::DF_TEXTREL != 0 || self.dynamic_value(abi::DT_TEXTREL).is_some()
    }
}

fn read_table(
    file: &(impl Input + ?Sized),
    offset: u64,
    count: u16,
    entry_size: u64,
    max_count: u64,
) -> Option<Vec<u8>> {
    let count = Some(u64::from(count)).filter(|&count| count <= max_count)?;
    let size = count * entry_size;
    read(file, offset..offset.checked_add(size)?, size)
}
