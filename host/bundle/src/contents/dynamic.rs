//! What an ELF file asks of the loader.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use elf::abi::{DT_NEEDED, DT_NULL, DT_RPATH, DT_RUNPATH, DT_STRTAB, PT_DYNAMIC, PT_LOAD};
use elf::dynamic::DynamicTable;
use elf::endian::LittleEndian;
use elf::file::Class;
use vmpl_process::executable::Executable;

/// Of the dynamic segment, and of each string.
const MAX_SIZE: usize = 16 << 10;

#[derive(Default)]
pub struct Dynamic {
    pub interpreter: Option<PathBuf>,
    pub needed: Vec<OsString>,
    pub rpath: Option<OsString>,
    pub runpath: Option<OsString>,
}

impl Dynamic {
    /// `None` unless it is an ELF file for x86-64. Like the loader, it reads no section header.
    pub fn read(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let executable = Executable::new(file.try_clone().ok()?)?;
        let segments = executable.segments()?;
        executable.foreign_processor().is_none().then_some(())?;
        let mut found = Self {
            interpreter: executable.interpreter(),
            ..Self::default()
        };
        let Some(segment) = segments.iter().find(|it| it.p_type == PT_DYNAMIC) else {
            return Some(found);
        };
        let read = |offset| {
            let mut bytes = vec![0; MAX_SIZE];
            let size = file.read_at(&mut bytes, offset).ok()?;
            bytes.truncate(size);
            Some(bytes)
        };
        let table = read(segment.p_offset)?;
        let table = DynamicTable::new(LittleEndian, Class::ELF64, &table);
        let entries = table.iter().map(|it| (it.d_tag, it.d_val()));
        let entries = Vec::from_iter(entries.take_while(|it| it.0 != DT_NULL));
        let string = |at: u64| {
            let address = entries.iter().find(|it| it.0 == DT_STRTAB)?.1;
            let mut loaded = segments.iter().filter(|it| it.p_type == PT_LOAD);
            let strings = loaded.find_map(|it| {
                let within = address.checked_sub(it.p_vaddr)?;
                (it.p_offset.checked_add(within)).filter(|_| within < it.p_filesz)
            })?;
            let bytes = read(strings.checked_add(at)?)?;
            Some(OsStr::from_bytes(bytes.split(|&it| it == 0).next()?).to_owned())
        };
        for &(tag, value) in &entries {
            match tag {
                DT_NEEDED => found.needed.push(string(value)?),
                DT_RPATH => found.rpath = Some(string(value)?),
                DT_RUNPATH => found.runpath = Some(string(value)?),
                _ => {}
            }
        }
        Some(found)
    }
}
