//! The GDT, TSS and IDT of one vCPU.

use vmpl_abi::proxy::block;
use vmpl_snp::doorbell::HV_VECTOR;
use x86_64::VirtAddr;
use x86_64::instructions::tables::{lgdt, lidt, load_tss};
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::gdt::{Descriptor, DescriptorFlags, SegmentSelector};
use x86_64::structures::tss::TaskStateSegment;

use crate::entry;

// Linux's own selectors, which programs can see. There is none for 32-bit code.
pub const KERNEL_CS: u16 = 0x10;
const KERNEL_SS: u16 = 0x18;
pub const USER_SS: u16 = 0x2b;
pub const USER_CS: u16 = 0x33;
const TSS: u16 = 0x40;
const CPU_NUMBER: u16 = 0x7b;

const BREAKPOINT: u8 = 3;
const OVERFLOW: u8 = 4;
const TRAP_STACK_SIZE: u64 = 512;

#[repr(C)]
pub struct Tables {
    gdt: [u64; 16],
    /// Ends with the exceptions, so that `int 0x80` and its like are a #GP.
    idt: [[u64; 2]; entry::VECTORS as usize],
    tss: TaskStateSegment,
}

fn index(selector: u16) -> usize {
    usize::from(selector >> 3)
}

/// #HV and #DB can arrive on the program's stack just after SYSCALL, or at the first instruction of
/// another handler, so each has a stack of its own.
fn gate(vector: u8) -> [u64; 2] {
    const PRESENT_INTERRUPT_GATE: u64 = 0x8e;
    let stack: u64 = match vector {
        HV_VECTOR => 1,
        proxy_kernel::DEBUG => 2,
        _ => 3,
    };
    let privilege = if matches!(vector, BREAKPOINT | OVERFLOW) {
        3
    } else {
        0
    };
    let kind = PRESENT_INTERRUPT_GATE | privilege << 5;

    let handler = entry::handler(vector);
    let split_handler = (handler & 0xffff_0000) << 32 | handler & 0xffff;
    [
        split_handler | kind << 40 | stack << 32 | u64::from(KERNEL_CS) << 16,
        handler >> 32,
    ]
}

fn pointer<T>(table: &T) -> DescriptorTablePointer {
    DescriptorTablePointer {
        limit: size_of::<T>() as u16 - 1,
        base: VirtAddr::from_ptr(table),
    }
}

impl Tables {
    /// # Safety
    ///
    /// `self` must be zeroed and never move, and `block` must be this vCPU's.
    pub unsafe fn load(&mut self, block: u64) {
        let top =
            |n: usize| VirtAddr::new(block + block::TRAP_STACKS.end - n as u64 * TRAP_STACK_SIZE);
        // This has no I/O bitmap, so port I/O is a #GP.
        self.tss = TaskStateSegment::new();
        self.tss.interrupt_stack_table = core::array::from_fn(top);

        self.gdt[index(KERNEL_CS)] = DescriptorFlags::KERNEL_CODE64.bits();
        self.gdt[index(KERNEL_SS)] = DescriptorFlags::KERNEL_DATA.bits();
        self.gdt[index(USER_SS)] = DescriptorFlags::USER_DATA.bits();
        self.gdt[index(USER_CS)] = DescriptorFlags::USER_CODE64.bits();
        // SAFETY: the TSS never moves.
        let tss = unsafe { Descriptor::tss_segment_unchecked(&raw const self.tss) };
        if let Descriptor::SystemSegment(low, high) = tss {
            self.gdt[index(TSS)..][..2].copy_from_slice(&[low, high]);
        }
        for (vector, entry) in (0..).zip(&mut self.idt) {
            *entry = gate(vector);
        }

        // SAFETY: the tables are complete, never move, and describe the CS and SS now loaded.
        unsafe {
            lgdt(&pointer(&self.gdt));
            // After reset there is an LDT at address 0, where a program could put a call gate.
            core::arch::asm!("lldt {:x}", in(reg) 0);
            load_tss(SegmentSelector(TSS));
            lidt(&pointer(&self.idt));
        }
    }

    pub fn set_cpu_descriptor(&mut self, descriptor: u64) {
        self.gdt[index(CPU_NUMBER)] = descriptor;
    }
}
