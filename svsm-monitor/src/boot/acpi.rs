//! Gives Linux the ACPI tables of the measured image, and adds the vCPUs to them.
//!
//! The host's own tables are never read. Linux would run their code, which can reach all its memory.

use vmpl_snp::{Gpa, PAGE_SIZE};
use zerocopy::{Immutable, IntoBytes};

use crate::launch::Parameters;
use crate::ram::Ram;
use crate::{Platform, Region, Stop, layout};

// Offsets in the header of a table.
const LENGTH: u64 = 4;
const CHECKSUM: u64 = 9;

/// The MADT's Processor Local x2APIC structure, which takes any APIC ID.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Processor {
    kind: u8,
    len: u8,
    reserved: u16,
    apic_id: u32,
    flags: u32,
    uid: u32,
}

impl Processor {
    fn new(apic_id: u32, uid: u32) -> Self {
        const LOCAL_X2APIC: u8 = 9;
        const ENABLED: u32 = 1;
        Self {
            kind: LOCAL_X2APIC,
            len: size_of::<Self>() as u8,
            reserved: 0,
            apic_id,
            flags: ENABLED,
            uid,
        }
    }
}

/// Returns the address of the RSDP.
pub fn install(
    platform: &impl Platform,
    ram: &Ram,
    parameters: &Parameters,
    apic_ids: impl Iterator<Item = u32>,
) -> Result<Gpa, Stop> {
    ram.accept(platform, layout::LINUX_ACPI)?;
    let tables = Region::LINUX_ACPI;
    for (from, to) in parameters.acpi().pages().zip(tables.pages()) {
        platform.write(&to, &platform.read::<[u8; PAGE_SIZE as usize]>(from));
    }

    let madt = layout::LINUX_MADT;
    let to = tables.at(madt.0 - tables.start().0);
    let mut len: u32 = platform.read(madt + LENGTH);
    for (uid, apic_id) in (0..).zip(apic_ids) {
        platform.write(&to.at(len.into()), &Processor::new(apic_id, uid));
        len += size_of::<Processor>() as u32;
    }
    platform.write(&to.at(LENGTH), &len);
    let bytes = (0..len.into()).map(|n| platform.read::<u8>(madt + n));
    let checksum = bytes.fold(platform.read::<u8>(madt + CHECKSUM), u8::wrapping_sub);
    platform.write(&to.at(CHECKSUM), &checksum);
    Ok(layout::LINUX_ACPI.start())
}
