//! The instructions that SNP adds, and the GHCB MSR.

use core::arch::asm;

use x86_64::registers::model_specific::Msr;

use crate::{PageSize, Rights, RmpError, Vmpl};

const GHCB_MSR: u32 = 0xc001_0130;

/// Validates or rescinds the page mapped at `page`. VMPL0 only.
///
/// # Safety
///
/// Nothing may rely on the page's contents: after either change they are the host's choice.
pub unsafe fn pvalidate(page: *const u8, size: PageSize, valid: bool) -> Result<(), RmpError> {
    let code: u64;
    let unchanged: u8;
    // SAFETY: it affects only that page, for which the caller answers.
    unsafe {
        asm!(
            "pvalidate",
            "setc {unchanged}",
            unchanged = lateout(reg_byte) unchanged,
            inout("rax") page as u64 => code,
            in("ecx") size as u32,
            in("edx") u32::from(valid),
            options(nostack),
        );
    }
    match (code as u32, unchanged) {
        (0, 0) => Ok(()),
        (0, _) => Err(RmpError::UNCHANGED),
        (code, _) => Err(RmpError(code)),
    }
}

/// Replaces the rights of a less privileged level on the validated page mapped at `page`. At VMPL0
/// every call also rewrites whether the page is a VMSA. TLBs keep the old rights until flushed.
///
/// # Safety
///
/// Whatever `target` may then do to the page must not break the caller.
pub unsafe fn rmpadjust(
    page: *const u8,
    size: PageSize,
    target: Vmpl,
    rights: Rights,
    vmsa: bool,
) -> Result<(), RmpError> {
    let attributes = target as u64 | u64::from(rights.bits()) << 8 | u64::from(vmsa) << 16;
    let code: u64;
    // SAFETY: it affects only that page, for which the caller answers.
    unsafe {
        asm!(
            "rmpadjust",
            inout("rax") page as u64 => code,
            in("rcx") size as u64,
            in("rdx") attributes,
            options(nostack),
        );
    }
    match code as u32 {
        0 => Ok(()),
        code => Err(RmpError(code)),
    }
}

/// Starts to drop all of this guest's translations, global ones too, on every processor.
pub fn invlpgb_all() {
    const MATCH_ASID: u64 = 1 << 2;
    const INCLUDE_GLOBAL: u64 = 1 << 3;
    // SAFETY: dropping translations is always harmless. In a guest, the processor puts the guest's
    // own ASID in place of the one in EDX.
    unsafe {
        asm!(
            "invlpgb",
            in("rax") MATCH_ASID | INCLUDE_GLOBAL,
            in("ecx") 0,
            in("edx") 0,
            options(nostack, preserves_flags),
        );
    }
}

/// Waits until every processor has finished this one's earlier INVLPGBs.
pub fn tlbsync() {
    // SAFETY: it only waits.
    unsafe { asm!("tlbsync", options(nostack, preserves_flags)) }
}

/// Exits to the host, which acts on the GHCB MSR.
pub fn vmgexit() {
    // SAFETY: hardware restores every register, and the host can write only shared memory.
    unsafe { asm!("rep vmmcall", options(nostack, preserves_flags)) }
}

pub fn read_ghcb_msr() -> u64 {
    // SAFETY: reading this MSR has no effect.
    unsafe { Msr::new(GHCB_MSR).read() }
}

pub fn write_ghcb_msr(value: u64) {
    // SAFETY: this MSR only carries a message to the host.
    unsafe { Msr::new(GHCB_MSR).write(value) }
}
