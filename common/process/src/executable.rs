//! What Linux reads of a file to start it: the `#!` line, or the program headers.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use elf::abi::{EI_NIDENT, ELFMAGIC, EM_X86_64, PT_INTERP};
use elf::endian::{AnyEndian, LittleEndian};
use elf::file::{Class, FileHeader};
use elf::parse::ParseAt;
use elf::segment::{ProgramHeader, SegmentTable};

/// Linux follows at most five interpreters, and the last may name a loader.
pub const MAX_CHAIN: usize = 7;
/// How much of a script's first line Linux reads.
const HEAD_SIZE: usize = 256;
/// Linux refuses more program headers than fit in this.
const MAX_TABLE_SIZE: usize = 64 << 10;

/// A script or an ELF file.
pub struct Executable {
    file: File,
    head: Vec<u8>,
}

impl Executable {
    pub fn new(file: File) -> Option<Self> {
        let mut head = vec![0; HEAD_SIZE];
        let size = file.read_at(&mut head, 0).ok()?;
        head.truncate(size);
        (head.starts_with(b"#!") || head.starts_with(&ELFMAGIC)).then_some(Self { file, head })
    }

    pub fn open(path: &Path) -> Option<Self> {
        Self::new(File::open(path).ok()?)
    }

    pub fn is_script(&self) -> bool {
        self.head.starts_with(b"#!")
    }

    /// The command in `#!/usr/bin/env COMMAND`.
    pub fn command_for_env(&self) -> Option<OsString> {
        (self.is_script() && self.interpreter()?.ends_with("env")).then_some(())?;
        let line = self.head[2..].split(|&byte| byte == b'\n').next()?;
        let words = line.split(|byte| b" \t".contains(byte));
        let mut words = words.filter(|word| !word.is_empty()).skip(1);
        let command = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))?;
        Some(OsStr::from_bytes(command).into())
    }

    /// What an ELF file is for, unless that is 64-bit x86.
    pub fn foreign_processor(&self) -> Option<&'static str> {
        let (ident, tail) = self.head.split_at_checked(EI_NIDENT)?;
        let header =
            FileHeader::<AnyEndian>::parse_tail(elf::file::parse_ident(ident).ok()?, tail).ok()?;
        match (header.e_machine, header.class) {
            (EM_X86_64, Class::ELF64) => None,
            (EM_X86_64, Class::ELF32) => Some("the x32 ABI"),
            (other, _) => elf::to_str::e_machine_to_human_str(other).or(Some("another processor")),
        }
    }

    /// What the `#!` line names, or the ELF loader.
    pub fn interpreter(&self) -> Option<PathBuf> {
        let until = |text: &[u8], ends: &[u8]| {
            let name = text.split(|byte| ends.contains(byte)).next()?;
            (!name.is_empty()).then(|| OsStr::from_bytes(name).into())
        };
        if let Some(line) = self.head.strip_prefix(b"#!") {
            let start = line.iter().position(|byte| !b" \t".contains(byte))?;
            return until(&line[start..], b" \t\n\0");
        }
        let segments = self.segments()?;
        let segment = segments.iter().find(|it| it.p_type == PT_INTERP)?;
        let mut name = vec![0; segment.p_filesz.min(libc::PATH_MAX as u64) as usize];
        self.file.read_exact_at(&mut name, segment.p_offset).ok()?;
        until(&name, b"\0")
    }

    /// Like Linux, it reads no section header: a program could spoil those to hide its segments.
    pub fn segments(&self) -> Option<Vec<ProgramHeader>> {
        self.head.starts_with(&ELFMAGIC).then_some(())?;
        let ident = (LittleEndian, Class::ELF64, 0, 0);
        let header = FileHeader::parse_tail(ident, self.head.get(EI_NIDENT..)?).ok()?;
        let size = usize::from(header.e_phnum) * ProgramHeader::size_for(Class::ELF64);
        let mut table = vec![0; Some(size).filter(|&size| size <= MAX_TABLE_SIZE)?];
        self.file.read_exact_at(&mut table, header.e_phoff).ok()?;
        let table = SegmentTable::new(LittleEndian, Class::ELF64, &table);
        Some(table.iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn interpreter(text: &[u8]) -> Option<PathBuf> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(text).unwrap();
        Executable::new(file)?.interpreter()
    }

    #[test]
    fn the_interpreter_is_the_first_word_of_the_first_line() {
        for named in ["#!/bin/sh", "#! \t/bin/sh -e\n", "#!/bin/sh\n/bin/ls"] {
            assert_eq!(interpreter(named.as_bytes()), Some("/bin/sh".into()));
        }
        for unnamed in ["", "#!", "#! \n/bin/sh", "/bin/sh", "\x7fELF"] {
            assert_eq!(interpreter(unnamed.as_bytes()), None, "{unnamed:?}");
        }
    }
}
