//! The GDT and the IDT.
//!
//! The selectors are Linux's own, since programs can see them. There is none for 32-bit code, in which
//! a program could make syscalls that no policy has a name for.

use x86_64::VirtAddr;
use x86_64::instructions::tables::{lgdt, lidt};
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::gdt::{Descriptor, DescriptorFlags, SegmentSelector};
use x86_64::structures::idt::{Entry, EntryOptions, HandlerFunc};

use crate::exception::VECTORS;

/// A VMSA starts with these two loaded.
pub const KERNEL_CS: SegmentSelector = SegmentSelector(0x10);
pub const KERNEL_SS: SegmentSelector = SegmentSelector(0x18);
pub const USER_SS: SegmentSelector = SegmentSelector(0x2b);
pub const USER_CS: SegmentSelector = SegmentSelector(0x33);
pub const TSS: SegmentSelector = SegmentSelector(0x40);
/// The vDSO reads the CPU's number from this one's limit.
pub const CPU_NUMBER: SegmentSelector = SegmentSelector(0x7b);

/// The `x86_64` crate's own can neither leave gaps nor change an entry.
pub struct Gdt([u64; 16]);

impl Gdt {
    /// Has only the kernel's segments.
    pub const KERNEL: Self = {
        let mut gdt = Self([0; 16]);
        gdt.set(
            KERNEL_CS,
            Descriptor::UserSegment(DescriptorFlags::KERNEL_CODE64.bits()),
        );
        gdt.set(
            KERNEL_SS,
            Descriptor::UserSegment(DescriptorFlags::KERNEL_DATA.bits()),
        );
        gdt
    };

    pub const fn set(&mut self, selector: SegmentSelector, descriptor: Descriptor) {
        let index = (selector.0 >> 3) as usize;
        match descriptor {
            Descriptor::UserSegment(bits) => self.0[index] = bits,
            Descriptor::SystemSegment(low, high) => {
                (self.0[index], self.0[index + 1]) = (low, high)
            }
        }
    }

    /// # Safety
    ///
    /// `self` must neither move nor end, and must have the kernel's segments.
    pub unsafe fn load(&self) {
        // SAFETY: the caller's promise. Those segments are the ones in use.
        unsafe { lgdt(&pointer(&self.0)) }
    }
}

pub struct Idt([Entry<HandlerFunc>; VECTORS]);

impl Idt {
    /// `configure` may give a gate a stack of its own, or open it to user mode.
    ///
    /// # Safety
    ///
    /// `handler` must give, for each vector, code that is fit to take that exception.
    pub unsafe fn new(
        handler: impl Fn(u8) -> VirtAddr,
        configure: impl Fn(u8, &mut EntryOptions),
    ) -> Self {
        let mut gates = [Entry::missing(); VECTORS];
        for (vector, gate) in (0..).zip(&mut gates) {
            // SAFETY: the caller's promise.
            configure(vector, unsafe { gate.set_handler_addr(handler(vector)) });
        }
        Self(gates)
    }

    /// # Safety
    ///
    /// `self` must neither move nor end. Its GDT, and the TSS of any stack that it names, must be loaded.
    pub unsafe fn load(&self) {
        // SAFETY: the caller's promise.
        unsafe { lidt(&pointer(&self.0)) }
    }
}

fn pointer<T>(table: &T) -> DescriptorTablePointer {
    DescriptorTablePointer {
        limit: size_of::<T>() as u16 - 1,
        base: VirtAddr::from_ptr(table),
    }
}
