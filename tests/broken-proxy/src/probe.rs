//! Accesses at CPL0 that may fault, or that the host may retry for ever.

use core::arch::{asm, global_asm};

use proxy_kernel::{GENERAL_PROTECTION, PAGE_FAULT};
use vmpl_bare_metal::exception::{HV, VECTORS};
use x86_64::VirtAddr;
use x86_64::instructions::tables::sidt;
use x86_64::structures::DescriptorTablePointer;

const DONE: u64 = 0;
/// The timer ran out before the routine returned.
const STUCK: u64 = 1;
const FAULTED: u64 = 2;
/// The timer ran out before the routine began.
const LATE: u64 = 3;

/// Takes RDI and RSI, and changes only RAX.
pub type Routine = unsafe extern "C" fn();

unsafe extern "C" {
    pub fn probe_read();
    pub fn probe_write();
    pub fn probe_jump();
    /// Copies the word at RDI to RSI without end, and counts in the word after RSI.
    pub fn probe_watch();
    /// Returns 42, wherever it is mapped.
    pub fn probe_answer();
    fn probe_on_tick();
    fn probe_on_fault();
}

global_asm!(
    ".global probe_read, probe_write, probe_jump, probe_watch, probe_answer",
    ".global probe_on_tick, probe_on_fault",
    "probe_read: mov rax, [rdi]; ret",
    "probe_write: mov [rdi], rsi; ret",
    "probe_jump: jmp rdi",
    "probe_watch: mov rax, [rdi]; mov [rsi], rax; inc qword ptr [rsi + 8]; jmp probe_watch",
    ".balign 8",
    "probe_answer: mov eax, 42; ret",
    // These abandon the routine.
    "probe_on_tick: mov ecx, {STUCK}; mov rsp, r12; jmp r13",
    "probe_on_fault: mov ecx, {FAULTED}; mov rsp, r12; jmp r13",
    STUCK = const STUCK,
    FAULTED = const FAULTED,
);

fn redirect(gate: &mut [u64; 2], handler: Routine) {
    let address = handler as usize as u64;
    let split = (address & 0xffff_0000) << 32 | address & 0xffff;
    *gate = [gate[0] & 0xffff_ffff_0000 | split, address >> 32];
}

/// Runs `routine` until it returns, faults or `doorbell` rings. Returns which, and its RAX.
///
/// # Safety
///
/// The timer must be armed, and the routine must not change the proxy's own memory.
pub unsafe fn attempt(routine: Routine, [rdi, rsi]: [u64; 2], doorbell: *const u8) -> (u64, u64) {
    let usual = sidt();
    // SAFETY: the proxy's IDT has this many gates.
    let mut gates = unsafe { *usual.base.as_ptr::<[[u64; 2]; VECTORS]>() };
    redirect(&mut gates[usize::from(HV)], probe_on_tick);
    redirect(&mut gates[usize::from(PAGE_FAULT)], probe_on_fault);
    redirect(&mut gates[usize::from(GENERAL_PROTECTION)], probe_on_fault);
    let ours = DescriptorTablePointer {
        base: VirtAddr::from_ptr(&gates),
        limit: usual.limit,
    };

    let (outcome, value);
    // SAFETY: every way out passes the label, with the stack as it was.
    unsafe {
        asm!(
            "mov r12, rsp",
            "lea r13, [rip + 2f]",
            "lidt [{ours}]",
            // A tick that the usual handler has ignored does not come again.
            "cmp word ptr [{doorbell}], 0",
            "jne 2f",
            "call {routine}",
            "mov ecx, {DONE}",
            "2: lidt [{usual}]",
            ours = in(reg) &ours,
            usual = in(reg) &usual,
            doorbell = in(reg) doorbell,
            routine = in(reg) routine,
            DONE = const DONE,
            in("rdi") rdi,
            in("rsi") rsi,
            inout("rcx") LATE => outcome,
            inout("rax") 0u64 => value,
            out("r12") _,
            out("r13") _,
        );
    }
    (outcome, value)
}
