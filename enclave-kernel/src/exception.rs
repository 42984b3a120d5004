//! What becomes of an exception in a program: a page, an answer to CPUID, or a signal.

use linux_raw_sys::general::*;
use vmpl_abi::run::Regs;
use vmpl_bare_metal::exception::{
    ALIGNMENT, BREAKPOINT, DEBUG, DIVIDE, EXIT_CPUID, Exception, INVALID_OPCODE, PAGE_FAULT,
    SEGMENT_NOT_PRESENT, SIMD, STACK_SEGMENT, VC, X87,
};

use crate::memory::{Fault, Rights, TOP};
use crate::prelude::*;
use crate::signal::{Info, Signal};
use crate::xsave_size;

const ON_PRESENT_PAGE: u64 = 1 << 0;
const ON_WRITE: u64 = 1 << 1;
const ON_FETCH: u64 = 1 << 4;
const EXIT_VMMCALL: u64 = 0x81;
const TRAP_FLAG: u64 = 1 << 8;

impl Task<'_> {
    pub fn take_exception(&self, mut exception: Exception) {
        let Regs { rip, rflags, .. } = *self.thread.regs.borrow();
        let (signal, code, address) = match exception.vector {
            PAGE_FAULT => {
                // As in Linux, it does not show what the kernel has mapped.
                if exception.address >= TOP {
                    exception.error_code |= ON_PRESENT_PAGE;
                }
                let access = match exception.error_code {
                    code if code & ON_FETCH != 0 => Rights::EXECUTE,
                    code if code & ON_WRITE != 0 => Rights::WRITE,
                    _ => Rights::READ,
                };
                match self.memory().fault(Address(exception.address), access) {
                    Ok(()) => return,
                    Err(Fault::Unmapped) => (SIGSEGV, SEGV_MAPERR, exception.address),
                    Err(Fault::Forbidden) => (SIGSEGV, SEGV_ACCERR, exception.address),
                    Err(Fault::NoPage) => (SIGBUS, BUS_ADRERR, exception.address),
                }
            }
            VC if exception.error_code == EXIT_CPUID && self.answer_cpuid().is_some() => return,
            VC if exception.error_code == EXIT_VMMCALL => (SIGILL, ILL_ILLOPN, rip),
            DIVIDE => (SIGFPE, FPE_INTDIV, rip),
            DEBUG if rflags & TRAP_FLAG == 0 => (SIGTRAP, TRAP_BRKPT, rip),
            DEBUG => (SIGTRAP, TRAP_TRACE, rip),
            BREAKPOINT => (SIGTRAP, SI_KERNEL, 0),
            INVALID_OPCODE => (SIGILL, ILL_ILLOPN, rip),
            X87 | SIMD => (SIGFPE, self.arithmetic_fault(exception.vector), rip),
            ALIGNMENT => (SIGBUS, BUS_ADRALN, 0),
            SEGMENT_NOT_PRESENT | STACK_SEGMENT => (SIGBUS, SI_KERNEL, 0),
            // With any other #VC, which would need the host to see registers.
            _ => (SIGSEGV, SI_KERNEL, 0),
        };
        self.thread.last_fault.set(Some(exception));
        if exception.vector != PAGE_FAULT {
            self.trace_fault(exception);
        }
        self.force_signal(Info::new(Signal::of(signal), code.cast_signed()).with_address(address));
    }

    fn arithmetic_fault(&self, vector: u8) -> u32 {
        let raised = self.with_extended(|state| {
            let word = |at: usize| u16::from_le_bytes([state.xsave[at], state.xsave[at + 1]]);
            match vector {
                X87 => word(2) & !word(0),
                _ => word(24) & !(word(24) >> 7),
            }
        });
        let codes = [
            (1, FPE_FLTINV),
            (4, FPE_FLTDIV),
            (8, FPE_FLTOVF),
            (0x12, FPE_FLTUND),
        ];
        codes
            .iter()
            .find(|it| raised & it.0 != 0)
            .map_or(FPE_FLTRES, |it| it.1)
    }

    /// `None` if the instruction is another.
    fn answer_cpuid(&self) -> Option<()> {
        let mut regs = self.thread.regs.borrow_mut();
        let byte = |at: u64| self.get::<u8>(Address(regs.rip) + at).ok();
        let is_prefix =
            |it| matches!(it, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf2 | 0xf3);
        let prefixes = (0..13)
            .take_while(|&at| byte(at).is_some_and(is_prefix))
            .count() as u64;
        (byte(prefixes)? == 0x0f && byte(prefixes + 1)? == 0xa2).then_some(())?;
        let answer = self
            .kernel
            .cpuid(regs.gprs.rax as u32, regs.gprs.rcx as u32);
        let gprs = &mut regs.gprs;
        [gprs.rax, gprs.rbx, gprs.rcx, gprs.rdx] = answer.map(u64::from);
        regs.rip += prefixes + 2;
        Some(())
    }
}

impl Kernel {
    /// The firmware's answer, with the bits that depend on how this kernel has set the processor up.
    pub(crate) fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        const OSXSAVE: u32 = 1 << 27;
        const KEYS_AND_SHADOW_STACKS: u32 = 1 << 3 | 1 << 4 | 1 << 7;
        let features = self.machine.xsave_features();
        let size = xsave_size(features) as u32;
        let [eax, ebx, ecx, edx] = self.machine.cpuid(leaf, subleaf);
        match (leaf, subleaf) {
            (1, _) => [eax, ebx, ecx | OSXSAVE, edx],
            (7, 0) => [eax, ebx, ecx & !KEYS_AND_SHADOW_STACKS, edx],
            (0xd, 0) => [features as u32, size, size, 0],
            (0xd, 1) => [eax, size, 0, 0],
            (0xd, 2..) if features.unbounded_shr(subleaf) & 1 == 0 => [0; 4],
            _ => [eax, ebx, ecx, edx],
        }
    }
}
