//! Loads a bzImage for its 64-bit entry point, as Linux's x86 boot protocol describes.

use arrayvec::ArrayVec;
use sha2::{Digest, Sha384};
use vmpl_abi::boot::{RECORD_MASKS, RECORD_POLICY};
use vmpl_snp::vmsa::{Segment, Vmsa};
use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE, PageSize, Vmpl};
use x86_64::structures::gdt::DescriptorFlags;
use zerocopy::{Immutable, IntoBytes};

use super::fw_cfg::{self, File};
use super::machine::MemoryMap;
use super::setup_data::SetupData;
use super::{acpi, chipset};
use crate::calls::CORE_VERSION;
use crate::launch::{
    Fingerprint, INITRD_FILE, KERNEL_FILE, LINUX_FEATURES, Parameters, SetupHeader,
};
use crate::memory::{Arena, Owner};
use crate::paging::{self, Flags};
use crate::ram::Ram;
use crate::vcpu::LinuxVcpu;
use crate::{Monitor, Platform, Reason, Region, Stop, layout};

const ENTRY_OFFSET: u64 = 0x200;
const SETUP_CC_BLOB: u32 = 7;

// Offsets in `boot_params`.
const ACPI_RSDP: u64 = 0x70;
const E820_COUNT: u64 = 0x1e8;
const E820_TABLE: u64 = 0x2d0;

type Page = [u8; PAGE_SIZE as usize];

/// Where the boot may put things. Several fields of the protocol have only 32 bits.
pub fn loadable(parameters: &Parameters) -> GpaRange {
    let last = parameters.setup_header.initrd_addr_max.get();
    GpaRange::between(Gpa(0), Gpa(u64::from(last) + 1))
}

/// Returns the boot vCPU, and its VMSA. That is filled in, and is still an ordinary page.
pub fn load(
    arena: &mut Arena<impl Platform>,
    monitor: &Monitor,
    parameters: &Parameters,
    map: &MemoryMap,
    reserved: GpaRange,
) -> Result<(LinuxVcpu, Region<'static>), Stop> {
    let (platform, ram) = (arena.platform, &monitor.ram);
    let apic_ids = monitor.slots.iter().map(|slot| slot.apic_id);
    let rsdp = acpi::install(platform, ram, parameters, apic_ids)?;
    let calling_area = arena.for_linux(ram, PAGE_SIZE)?.start();
    let secrets = store(arena, ram, &linux_secrets(platform, reserved, calling_area))?;
    let cpuid = store(arena, ram, &platform.read::<Page>(layout::CPUID))?;
    let blob = store(arena, ram, &SnpBlob::new(secrets, cpuid))?;
    let mut setup_data = SetupData::default();
    if parameters.policy_size != 0 {
        setup_data.add_copy(arena, ram, RECORD_POLICY, parameters.policy())?;
    }
    setup_data.add(arena, ram, RECORD_MASKS, monitor.levels.masks.as_bytes())?;
    setup_data.add(arena, ram, SETUP_CC_BLOB, (blob.0 as u32).as_bytes())?;
    let command_line = store(arena, ram, &parameters.command_line)?;
    let gdt = store(arena, ram, &GDT)?;
    let root = identity_map(arena, ram)?;
    let boot_params = arena.for_linux(ram, PAGE_SIZE)?;
    arena.avoid_large_boundary()?;
    let vmsa_page = arena.for_linux(ram, PAGE_SIZE)?;
    let firmware = GpaRange::between(reserved.end(), arena.next());

    let kernel = load_kernel(arena, ram, parameters)?;
    let initrd = arena.for_linux(ram, parameters.initrd.size)?;
    if parameters.initrd.size != 0 {
        let reasons = (Reason::InitrdMissing, Reason::InitrdMismatch);
        load_file(platform, INITRD_FILE, &parameters.initrd, &initrd, reasons)?;
    }

    let mut header = parameters.setup_header;
    // Linux ignores the initrd of a loader that does not name itself.
    header.type_of_loader = 0xff;
    header.ramdisk_image.set(initrd.start().0 as u32);
    header.ramdisk_size.set(parameters.initrd.size as u32);
    header.cmd_line_ptr.set(command_line.0 as u32);
    header.setup_data.set(setup_data.first.0);
    platform.write(&boot_params.at(SetupHeader::OFFSET as u64), &header);
    platform.write(&boot_params.at(ACPI_RSDP), &rsdp);
    let e820 = e820(map, reserved, firmware);
    platform.write(&boot_params.at(E820_COUNT), &(e820.len() as u8));
    platform.write_bytes(&boot_params.at(E820_TABLE), e820.as_bytes());

    let entry = kernel.0 + ENTRY_OFFSET;
    let mut vmsa = Vmsa::long_mode(Vmpl::One, LINUX_FEATURES, paging::cr3(root), entry);
    vmsa.gdtr = Segment::table(gdt.0, size_of_val(&GDT) as u32);
    vmsa.rsi = boot_params.start().0;
    platform.write(&vmsa_page, &vmsa);

    for (page, owner) in [(secrets, Owner::Secrets), (vmsa_page.start(), Owner::Vmsa)] {
        let claim = ram.pages.claim(page, PageSize::Small, Owner::is_linux);
        claim.expect("the page was just given to Linux").set(owner);
    }
    let vmsa = vmsa_page.start();
    Ok((LinuxVcpu { vmsa, calling_area }, vmsa_page))
}

fn store<T: IntoBytes + Immutable>(
    arena: &mut Arena<impl Platform>,
    ram: &Ram,
    value: &T,
) -> Result<Gpa, Stop> {
    let region = arena.for_linux(ram, size_of::<T>() as u64)?;
    arena.platform.write(&region, value);
    Ok(region.start())
}

/// Returns the address of the kernel proper, which has room to unpack itself there.
fn load_kernel(
    arena: &mut Arena<impl Platform>,
    ram: &Ram,
    parameters: &Parameters,
) -> Result<Gpa, Stop> {
    let header = &parameters.setup_header;
    let lowest = (arena.next().0 + header.setup_size()).max(header.pref_address.get());
    let kernel = Gpa(lowest.next_multiple_of(header.kernel_alignment.get().into()));
    let file = Gpa(kernel.0 - header.setup_size());
    let file = GpaRange::between(file, file + parameters.kernel.size);
    let end = file.end().max(kernel + header.init_size.get().into());
    let room = arena.take(end.0 - arena.next().0)?;

    ram.accept(arena.platform, file)?;
    let reasons = (Reason::KernelMissing, Reason::KernelMismatch);
    load_file(
        arena.platform,
        KERNEL_FILE,
        &parameters.kernel,
        &room.at(file.start().0 - room.start().0),
        reasons,
    )?;
    Ok(kernel)
}

fn load_file(
    platform: &impl Platform,
    name: &str,
    expected: &Fingerprint,
    to: &Region,
    (missing, mismatch): (Reason, Reason),
) -> Result<(), Stop> {
    let file = File::find(platform, &fw_cfg::name(name))?.ok_or(missing.with(0))?;
    let mismatch = mismatch.with(file.size());
    if file.size() != expected.size {
        return Err(mismatch);
    }
    let mut hash = Sha384::new();
    file.load(platform, to, |piece| hash.update(piece))?;
    (hash.finalize() == expected.sha384)
        .then_some(())
        .ok_or(mismatch)
}

/// Code at selector 0x10, and data at 0x18.
const GDT: [u64; 4] = [
    0,
    0,
    DescriptorFlags::KERNEL_CODE64.bits(),
    DescriptorFlags::KERNEL_DATA.bits(),
];

/// Maps the first 4 GiB as private memory, and returns the root.
fn identity_map(arena: &mut Arena<impl Platform>, ram: &Ram) -> Result<Gpa, Stop> {
    let entries = [0, 1, 2, 3].map(|gib| (Flags::TABLE | Flags::HUGE).entry(Gpa(gib << 30)));
    let table = store(arena, ram, &entries)?;
    store(arena, ram, &Flags::TABLE.entry(table))
}

/// The secrets page without VMPL0's key, and with the fields that announce an SVSM.
fn linux_secrets(platform: &impl Platform, reserved: GpaRange, calling_area: Gpa) -> Page {
    const VMPCK0: usize = 0x20;
    const SVSM_FIELDS: usize = 0x140;

    let mut page: Page = platform.read(layout::SECRETS);
    page[VMPCK0..][..32].fill(0);
    let version_and_level = u64::from(CORE_VERSION) | (Vmpl::One as u64) << 32;
    let fields = [
        reserved.start().0,
        reserved.len(),
        calling_area.0,
        version_and_level,
    ];
    page[SVSM_FIELDS..][..size_of_val(&fields)].copy_from_slice(fields.as_bytes());
    page
}

/// Linux's `cc_blob_sev_info`. Each 32-bit length is followed by 32 reserved bits.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct SnpBlob {
    magic: [u8; 4],
    version: u32,
    secrets: Gpa,
    secrets_len: u64,
    cpuid: Gpa,
    cpuid_len: u64,
}

impl SnpBlob {
    fn new(secrets: Gpa, cpuid: Gpa) -> Self {
        Self {
            magic: *b"AMDE",
            version: 1,
            secrets,
            secrets_len: PAGE_SIZE,
            cpuid,
            cpuid_len: PAGE_SIZE,
        }
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
struct E820Entry {
    start: Gpa,
    len: u64,
    kind: u32,
}

/// The ranges of RAM, the two that are split, and the four that are not RAM.
const E820_CAPACITY: usize = MemoryMap::CAPACITY + 2 + 4;

fn e820(
    map: &MemoryMap,
    reserved: GpaRange,
    firmware: GpaRange,
) -> ArrayVec<E820Entry, E820_CAPACITY> {
    const RAM: u32 = 1;
    const RESERVED: u32 = 2;
    // Linux maps a reserved range as shared, and this kind as private.
    const ACPI_NVS: u32 = 4;

    let usable = [
        GpaRange::between(Gpa(0), chipset::LEGACY_AREA.start()),
        GpaRange::between(chipset::LEGACY_AREA.end(), layout::LINUX_ACPI.start()),
        GpaRange::between(firmware.end(), layout::RAM_LIMIT),
    ];
    (map.ranges().iter())
        .flat_map(|range| usable.map(|part| (part.intersection(*range), RAM)))
        .chain([
            (reserved, RESERVED),
            (firmware, ACPI_NVS),
            (layout::LINUX_ACPI, ACPI_NVS),
            (layout::ECAM, RESERVED),
        ])
        .filter(|(range, _)| !range.is_empty())
        .map(|(range, kind)| E820Entry {
            start: range.start(),
            len: range.len(),
            kind,
        })
        .collect()
}
