//! The processor's exceptions, with the two that SNP adds.

use x86_64::structures::idt::ExceptionVector as Vector;

/// There is no gate beyond the exceptions, so `int 0x80` and its like are a #GP.
pub const VECTORS: usize = 32;

pub const DIVIDE: u8 = Vector::Division as u8;
pub const DEBUG: u8 = Vector::Debug as u8;
pub const BREAKPOINT: u8 = Vector::Breakpoint as u8;
pub const OVERFLOW: u8 = Vector::Overflow as u8;
pub const INVALID_OPCODE: u8 = Vector::InvalidOpcode as u8;
pub const SEGMENT_NOT_PRESENT: u8 = Vector::SegmentNotPresent as u8;
pub const STACK_SEGMENT: u8 = Vector::Stack as u8;
pub const GENERAL_PROTECTION: u8 = Vector::GeneralProtection as u8;
pub const PAGE_FAULT: u8 = Vector::Page as u8;
pub const X87: u8 = Vector::X87FloatingPoint as u8;
pub const ALIGNMENT: u8 = Vector::AlignmentCheck as u8;
pub const SIMD: u8 = Vector::SimdFloatingPoint as u8;
/// #HV, the only one that the host can inject under restricted injection. It ignores RFLAGS.IF.
pub const HV: u8 = Vector::HypervisorInjection as u8;
/// #VC: an instruction needs the host, or a page is not validated.
pub const VC: u8 = Vector::VmmCommunication as u8;
/// The error code of the #VC that CPUID raises.
pub const EXIT_CPUID: u64 = 0x72;

/// A bit for each of #DF, #TS, #NP, #SS, #GP, #PF, #AC, #CP, #VC and #SX.
pub const WITH_ERROR_CODE: u32 = 1 << 8 | 0x1f << 10 | 1 << 17 | 1 << 21 | 3 << 29;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    pub vector: u8,
    pub error_code: u64,
    /// CR2 or DR6.
    pub address: u64,
}

/// Why a program is no longer running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Syscall,
    Exception(Exception),
    /// The doorbell has rung, as it does for the timer.
    Tick,
}

/// Whether an exception says that the host has put another page behind an address.
///
/// We touch only pages that have been validated. To validate this one would let the host swap the
/// two at will, so the guest must end.
pub fn is_replaced_page(vector: u8, error_code: u64) -> bool {
    const PAGE_NOT_VALIDATED: u64 = 0x404;
    (vector, error_code) == (VC, PAGE_NOT_VALIDATED)
}
