//! The smallest program that is of use: a page that stands for code, and zeroed data.

use zerocopy::{Immutable, IntoBytes};

pub const CODE: u64 = 0x40_0000;
pub const ENTRY: u64 = CODE + 0x200;
pub const DATA: u64 = 0x60_0000;
pub const DATA_SIZE: u64 = 256 << 10;
/// Where the file has room for the name of an interpreter.
pub const SPARE: u64 = 0x300;

pub const LOAD: u32 = 1;
pub const INTERPRETER: u32 = 3;

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub identity: [u8; 16],
    pub kind: u16,
    pub machine: u16,
    pub version: u32,
    pub entry: u64,
    pub table_offset: u64,
    pub sections: [u8; 14],
    pub entry_size: u16,
    pub count: u16,
    pub section_sizes: [u8; 6],
}

#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Segment {
    pub kind: u32,
    pub flags: u32,
    pub offset: u64,
    pub address: u64,
    pub physical: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub alignment: u64,
}

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Program {
    pub header: Header,
    pub code: Segment,
    pub data: Segment,
    /// Of no kind, until a test gives it one.
    pub spare: Segment,
}

impl Default for Program {
    fn default() -> Self {
        let load = |flags, address, file_size, memory_size| Segment {
            kind: LOAD,
            flags,
            address,
            file_size,
            memory_size,
            ..Segment::default()
        };
        Self {
            header: Header {
                identity: *b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
                kind: 2,
                machine: 62,
                version: 1,
                entry: ENTRY,
                table_offset: size_of::<Header>() as u64,
                sections: [0; 14],
                entry_size: size_of::<Segment>() as u16,
                count: 3,
                section_sizes: [0; 6],
            },
            code: load(5, CODE, 0x400, 0x400),
            data: load(6, DATA, 0, DATA_SIZE),
            spare: Segment::default(),
        }
    }
}

impl Program {
    pub fn file(&self) -> Vec<u8> {
        let mut file = self.as_bytes().to_vec();
        file.resize(0x400, 0);
        file
    }

    /// The file, with `name` as all the text that names its interpreter.
    pub fn with_interpreter(mut self, name: &[u8]) -> Vec<u8> {
        self.spare = Segment {
            kind: INTERPRETER,
            offset: SPARE,
            file_size: name.len() as u64,
            ..Segment::default()
        };
        let mut file = self.file();
        file[SPARE as usize..][..name.len()].copy_from_slice(name);
        file
    }
}
