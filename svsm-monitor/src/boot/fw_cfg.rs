//! Reads files from QEMU's fw_cfg device, by DMA through the bounce buffer.

use vmpl_snp::ghcb::Width;
use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{Platform, Reason, Region, Stop, layout};

const DMA_HIGH_PORT: u16 = 0x514;
const DMA_LOW_PORT: u16 = 0x518;
const DIRECTORY_KEY: u16 = 0x19;
const MAX_FILES: u32 = 1024;

const DESCRIPTOR: Gpa = layout::BOUNCE.start();
const BUFFER: GpaRange = GpaRange::between(Gpa(DESCRIPTOR.0 + PAGE_SIZE), layout::BOUNCE.end());

/// Padded with NULs.
pub type Name = [u8; 56];

pub const fn name(text: &str) -> Name {
    let mut name = [0; 56];
    name.split_at_mut(text.len())
        .0
        .copy_from_slice(text.as_bytes());
    name
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct File {
    size: U32,
    key: U16,
    reserved: U16,
    name: Name,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Descriptor {
    control: U32,
    len: U32,
    address: U64,
}

impl File {
    pub fn find(platform: &impl Platform, name: &Name) -> Result<Option<Self>, Stop> {
        let mut directory = Reader::open(platform, DIRECTORY_KEY)?;
        let count = directory.read::<U32>()?.get();
        if count > MAX_FILES {
            return Err(Reason::FwCfg.with(count.into()));
        }
        for _ in 0..count {
            let file: Self = directory.read()?;
            if file.name == *name {
                return Ok(Some(file));
            }
        }
        Ok(None)
    }

    pub fn size(&self) -> u64 {
        self.size.get().into()
    }

    /// The device has one position, so this ends any earlier reader.
    fn open<'a, P: Platform>(&self, platform: &'a P) -> Result<Reader<'a, P>, Stop> {
        Reader::open(platform, self.key.get())
    }

    /// Copies the file into private memory. `inspect` sees the very bytes that are stored.
    pub fn load(
        &self,
        platform: &impl Platform,
        to: &Region,
        mut inspect: impl FnMut(&[u8]),
    ) -> Result<(), Stop> {
        let mut reader = self.open(platform)?;
        let mut piece = [0; PAGE_SIZE as usize];
        for offset in (0..self.size()).step_by(BUFFER.len() as usize) {
            let len = BUFFER.len().min(self.size() - offset);
            reader.fill_buffer(len)?;
            for start in (0..len).step_by(piece.len()) {
                let piece = &mut piece[..PAGE_SIZE.min(len - start) as usize];
                platform.read_shared(BUFFER.start() + start, piece);
                inspect(piece);
                platform.write_bytes(&to.at(offset + start), piece);
            }
        }
        Ok(())
    }
}

struct Reader<'a, P> {
    platform: &'a P,
}

impl<'a, P: Platform> Reader<'a, P> {
    fn open(platform: &'a P, key: u16) -> Result<Self, Stop> {
        const SELECT: u32 = 1 << 3;
        let mut reader = Self { platform };
        reader.transfer(u32::from(key) << 16 | SELECT, 0)?;
        Ok(reader)
    }

    fn read<T: FromBytes + IntoBytes>(&mut self) -> Result<T, Stop> {
        let mut value = T::new_zeroed();
        self.fill_buffer(size_of::<T>() as u64)?;
        self.platform
            .read_shared(BUFFER.start(), value.as_mut_bytes());
        Ok(value)
    }

    fn fill_buffer(&mut self, len: u64) -> Result<(), Stop> {
        const READ: u32 = 1 << 1;
        self.transfer(READ, len as u32)
    }

    fn transfer(&mut self, control: u32, len: u32) -> Result<(), Stop> {
        let descriptor = Descriptor {
            control: control.into(),
            len: len.into(),
            address: BUFFER.start().0.into(),
        };
        self.platform
            .write_shared(DESCRIPTOR, descriptor.as_bytes());
        self.platform.write_port(DMA_HIGH_PORT, Width::Dword, 0)?;
        self.platform.write_port(
            DMA_LOW_PORT,
            Width::Dword,
            (DESCRIPTOR.0 as u32).swap_bytes(),
        )?;

        // The device finishes before the port write returns, and clears the word if all went well.
        let mut status = U32::new_zeroed();
        self.platform.read_shared(DESCRIPTOR, status.as_mut_bytes());
        match status.get() {
            0 => Ok(()),
            status => Err(Reason::FwCfg.with(status.into())),
        }
    }
}
