//! The entries of four-level page tables, for the monitor and for the image builder.

use vmpl_snp::Gpa;

/// The position of the C-bit on every processor that has SNP. The boot checks it against CPUID.
pub const C_BIT: u32 = 51;

bitflags::bitflags! {
    /// The bits of an entry, apart from its address.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u64 {
        const PRESENT = 1 << 0;
        const WRITABLE = 1 << 1;
        const ACCESSED = 1 << 5;
        const DIRTY = 1 << 6;
        const HUGE = 1 << 7;
        const PRIVATE = 1 << C_BIT;
        const NO_EXECUTE = 1 << 63;
    }
}

impl Flags {
    pub const TEXT: Self = Self::PRESENT.union(Self::ACCESSED).union(Self::PRIVATE);
    pub const READ_ONLY: Self = Self::TEXT.union(Self::NO_EXECUTE);
    pub const DATA: Self = Self::READ_ONLY.union(Self::WRITABLE).union(Self::DIRTY);
    pub const SHARED: Self = Self::DATA.difference(Self::PRIVATE);
    pub const TABLE: Self = Self::TEXT.union(Self::WRITABLE);

    pub const fn entry(self, target: Gpa) -> u64 {
        self.bits() | target.0
    }
}

pub const fn cr3(root: Gpa) -> u64 {
    Flags::PRIVATE.entry(root)
}
