//! The GDT, TSS and IDT of one vCPU. They leave a program no way to CPL0 but SYSCALL and exceptions.

use vmpl_abi::proxy::block;
use x86_64::instructions::tables::load_tss;
use x86_64::structures::gdt::Descriptor;
use x86_64::structures::idt::EntryOptions;
use x86_64::structures::tss::TaskStateSegment;
use x86_64::{PrivilegeLevel, VirtAddr};

use super::entry;
use crate::descriptors::{Gdt, Idt, TSS, USER_CS, USER_SS};
use crate::exception::{BREAKPOINT, DEBUG, HV, OVERFLOW};

const TRAP_STACK_SIZE: u64 = 512;

pub struct Tables {
    pub gdt: Gdt,
    idt: Idt,
    tss: TaskStateSegment,
}

/// #HV and #DB can arrive on the program's stack just after SYSCALL, or at the first instruction of
/// another handler, so each has a stack of its own.
fn configure(vector: u8, gate: &mut EntryOptions) {
    let stack = match vector {
        HV => 0,
        DEBUG => 1,
        _ => 2,
    };
    // SAFETY: the TSS has that stack, and a handler that is entered again on it ends the guest.
    unsafe { gate.set_stack_index(stack) };
    if matches!(vector, BREAKPOINT | OVERFLOW) {
        gate.set_privilege_level(PrivilegeLevel::Ring3);
    }
}

impl Tables {
    /// # Safety
    ///
    /// `self` must never move, and `block` must be this vCPU's.
    pub unsafe fn load(&mut self, block: u64) {
        let top =
            |n: usize| VirtAddr::new(block + block::TRAP_STACKS.end - n as u64 * TRAP_STACK_SIZE);
        // This has no I/O bitmap, so port I/O is a #GP.
        self.tss = TaskStateSegment::new();
        self.tss.interrupt_stack_table = core::array::from_fn(top);

        self.gdt = Gdt::KERNEL;
        self.gdt.set(USER_SS, Descriptor::user_data_segment());
        self.gdt.set(USER_CS, Descriptor::user_code_segment());
        // SAFETY: the tables never move, and `entry` has a handler for each vector.
        unsafe {
            self.gdt
                .set(TSS, Descriptor::tss_segment_unchecked(&raw const self.tss));
            self.idt = Idt::new(entry::handler, configure);
            self.gdt.load();
            // After reset there is an LDT at address 0, where a program could put a call gate.
            core::arch::asm!("lldt {:x}", in(reg) 0);
            load_tss(TSS);
            self.idt.load();
        }
    }
}
