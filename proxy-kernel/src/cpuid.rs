//! CPUID, answered from what the module has learnt. A loader asks it dozens of times at each start.

use vmpl_abi::cpuid::{CPUID_LENGTH, CpuidPage};
use vmpl_abi::run::Regs;
use vmpl_bare_metal::exception::{EXIT_CPUID, Exception, VC};

use crate::{RESUME, SINGLE_STEP};

/// Completes the instruction that caused `exception`, if it is a CPUID that `page` knows all about.
pub fn complete(page: &CpuidPage, exception: Exception, regs: &mut Regs) -> bool {
    let is_cpuid = (exception.vector, exception.error_code) == (VC, EXIT_CPUID);
    let mut sites = page.sites.iter().take(page.site_count as usize);
    // A single step ends in a debug exception, which is the module's to raise.
    if !is_cpuid || regs.rflags & SINGLE_STEP != 0 || !sites.any(|&site| site == regs.rip) {
        return false;
    }
    let gprs = &mut regs.gprs;
    let (leaf, subleaf) = (gprs.rax as u32, gprs.rcx as u32);
    let mut answers = page.answers.iter().take(page.answer_count as usize);
    let Some(it) = answers.find(|it| (it.leaf, it.subleaf) == (leaf, subleaf & it.subleaf_mask))
    else {
        return false;
    };
    [gprs.rax, gprs.rbx, gprs.rcx, gprs.rdx] = [it.eax, it.ebx, it.ecx, it.edx].map(u64::from);
    regs.rip += CPUID_LENGTH;
    regs.rflags &= !RESUME;
    true
}
