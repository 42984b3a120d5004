//! Where things are at launch. The monitor and the image builder both follow this map.

use vmpl_abi::monitor::MAX_VCPUS;
use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE};

/// The monitor's memory starts here, and grows past [`PROXY`] with the size of the machine.
pub const BASE: Gpa = Gpa(8 << 20);

/// A [`crate::launch::Parameters`].
pub const PARAMETERS: Gpa = page(0);
/// The host fills it, and it is not measured.
pub const MEMORY_MAP: Gpa = page(1);
pub const SECRETS: Gpa = page(2);
pub const CPUID: Gpa = page(3);
/// For a host that takes the first VMSA from guest RAM.
pub const VMSA: Gpa = page(4);
/// The root comes first.
pub const PAGE_TABLES: GpaRange = pages(5, 10);
/// The boot vCPU's. The pages on both sides are unmapped.
pub const STACK: GpaRange = pages(0x0b, 0x1f);
/// Shared with the host, for what it sends during the boot, and then for guest requests.
pub const BOUNCE: GpaRange = pages(0x20, 0x40);
/// Shared with the host, one page for each slot.
pub const GHCBS: GpaRange = pages(0x40, 0x40 + MAX_VCPUS as u64);
/// The monitor's ELF segments.
pub const PROGRAM: GpaRange = pages(0x80, 0x100);
/// The proxy's text and read-only data, then the ACPI tables, the policy and any enclave kernel.
pub const PROXY: Gpa = PROGRAM.end();

/// Linux's copy of the ACPI tables, for which they are linked. The RSDP comes first.
pub const LINUX_ACPI: GpaRange = GpaRange::between(Gpa(BASE.0 - 2 * PAGE_SIZE), BASE);
/// It has a page to itself, in which it grows by an entry for each vCPU.
pub const LINUX_MADT: Gpa = Gpa(LINUX_ACPI.end().0 - PAGE_SIZE);
/// PCI configuration space.
pub const ECAM: GpaRange = GpaRange::between(Gpa(0xb000_0000), Gpa(0xc000_0000));
/// The first of the ACPI power management ports.
pub const PM_PORTS: u16 = 0x600;

/// RAM must end below this. Private memory is mapped at its own address.
pub const RAM_LIMIT: Gpa = Gpa(512 << 30);
/// The virtual address at which all memory is mapped again, as shared.
pub const SHARED_MAP: u64 = RAM_LIMIT.0;
/// The virtual address of the other vCPUs' stacks.
pub const STACKS_MAP: u64 = 2 * RAM_LIMIT.0;

const _: () = assert!(GHCBS.end().0 <= PROGRAM.start().0);

const fn page(n: u64) -> Gpa {
    Gpa(BASE.0 + n * PAGE_SIZE)
}

const fn pages(first: u64, end: u64) -> GpaRange {
    GpaRange::between(page(first), page(end))
}
