//! Reads the ELF files of the monitor and of the kernels of the lower levels.

use elf::abi::{EM_X86_64, ET_EXEC, PF_R, PF_W, PF_X, PT_LOAD};
use elf::{ElfBytes, endian::LittleEndian, file::Class};
use svsm_monitor::layout;
use vmpl_abi::proxy::{IMAGE_BASE, IMAGE_LIMIT};
use vmpl_snp::PAGE_SIZE;

#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    #[error("is not a valid ELF file: {0}")]
    Format(#[from] elf::ParseError),
    #[error("is not an x86-64 executable with fixed addresses")]
    Kind,
    #[error("must have exactly these segments: {}", describe(.0))]
    Segments(&'static [Access]),
    #[error("has a segment at {found:#x} that must be at {expected:#x}")]
    Address { found: u64, expected: u64 },
    #[error("does not fit in {0} bytes")]
    Size(u64),
    #[error("has its entry point at {0:#x}, where it must not be")]
    Entry(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Access {
    Text = PF_R | PF_X,
    ReadOnly = PF_R,
    Data = PF_R | PF_W,
}

fn describe(segments: &[Access]) -> String {
    let name = |access: &Access| match access {
        Access::Text => "R-X",
        Access::ReadOnly => "R--",
        Access::Data => "RW-",
    };
    segments.iter().map(name).collect::<Vec<_>>().join(", ")
}

pub struct Segment {
    pub address: u64,
    pub access: Access,
    /// Padded with zeros to whole pages.
    pub bytes: Vec<u8>,
}

impl Segment {
    pub fn pages(&self) -> u64 {
        self.bytes.len() as u64 / PAGE_SIZE
    }
}

pub struct Program {
    pub entry: u64,
    /// Each starts at the page boundary after the one before.
    pub segments: Vec<Segment>,
}

impl Program {
    pub fn monitor(file: &[u8]) -> Result<Self, ProgramError> {
        let (base, limit) = (layout::PROGRAM.start().0, layout::PROGRAM.len());
        let program = Self::parse(
            file,
            base,
            limit,
            &[Access::Text, Access::ReadOnly, Access::Data],
        )?;
        if !(base..program.segments[1].address).contains(&program.entry) {
            return Err(ProgramError::Entry(program.entry));
        }
        Ok(program)
    }

    /// The proxy or the enclave kernel. The monitor gives them all that they write.
    pub fn kernel(file: &[u8]) -> Result<Self, ProgramError> {
        let program = Self::parse(
            file,
            IMAGE_BASE,
            IMAGE_LIMIT,
            &[Access::Text, Access::ReadOnly],
        )?;
        if program.entry != IMAGE_BASE {
            return Err(ProgramError::Entry(program.entry));
        }
        Ok(program)
    }

    fn parse(
        file: &[u8],
        base: u64,
        limit: u64,
        expected: &'static [Access],
    ) -> Result<Self, ProgramError> {
        let elf = ElfBytes::<LittleEndian>::minimal_parse(file)?;
        if (elf.ehdr.class, elf.ehdr.e_type, elf.ehdr.e_machine)
            != (Class::ELF64, ET_EXEC, EM_X86_64)
        {
            return Err(ProgramError::Kind);
        }
        let loads: Vec<_> = (elf.segments().into_iter().flatten())
            .filter(|header| header.p_type == PT_LOAD && header.p_memsz != 0)
            .collect();
        if !loads
            .iter()
            .map(|header| header.p_flags)
            .eq(expected.iter().map(|&access| access as u32))
        {
            return Err(ProgramError::Segments(expected));
        }

        let mut used = 0;
        let mut segments = Vec::new();
        for (header, &access) in loads.iter().zip(expected) {
            let address = base + used;
            if header.p_vaddr != address {
                return Err(ProgramError::Address {
                    found: header.p_vaddr,
                    expected: address,
                });
            }
            let size = header.p_memsz.max(header.p_filesz);
            if size > limit - used {
                return Err(ProgramError::Size(limit));
            }
            let mut bytes = elf.segment_data(header)?.to_vec();
            bytes.resize(size.next_multiple_of(PAGE_SIZE) as usize, 0);
            used += bytes.len() as u64;
            segments.push(Segment {
                address,
                access,
                bytes,
            });
        }
        Ok(Self {
            entry: elf.ehdr.e_entry,
            segments,
        })
    }
}
