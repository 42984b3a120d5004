//! The entry point, and exceptions. The monitor takes no interrupts and recovers from no fault.

use core::arch::global_asm;

use spin::Once;
use svsm_monitor::Reason;
use vmpl_bare_metal::descriptors::{Gdt, Idt};
use vmpl_bare_metal::exception::{HV, VECTORS, WITH_ERROR_CODE, is_replaced_page};
use x86_64::VirtAddr;

const STUB_SIZE: usize = 16;

static GDT: Gdt = Gdt::KERNEL;
static IDT: Once<Idt> = Once::new();

global_asm!(
    ".global start",
    "start:",
    "call {main}",

    ".balign {stub_size}",
    ".global exception_stubs",
    "exception_stubs:",
    ".set vector, 0",
    ".rept {vectors}",
    ".balign {stub_size}",
    ".if vector == {hv}",
    // The host may inject this at any time, and we have no doorbell for it to ring.
    "iretq",
    ".else",
    "movl $vector, %edi",
    "jmp 2f",
    ".endif",
    ".set vector, vector + 1",
    ".endr",
    "2:",
    "movq (%rsp), %rsi",
    "movq 8(%rsp), %rdx",
    "movq %cr2, %rcx",
    "andq $-16, %rsp",
    "call {exception}",
    main = sym crate::main,
    exception = sym exception,
    stub_size = const STUB_SIZE,
    vectors = const VECTORS,
    hv = const HV,
    options(att_syntax),
);

unsafe extern "C" {
    safe static exception_stubs: [[u8; STUB_SIZE]; VECTORS];
}

/// `top` and `below` are the last two words that the processor pushed.
extern "C" fn exception(vector: u8, top: u64, below: u64, cr2: u64) -> ! {
    let has_code = WITH_ERROR_CODE >> vector & 1 != 0;
    let (code, rip) = if has_code { (top, below) } else { (0, top) };
    let reason = if is_replaced_page(vector, code) {
        Reason::PageSwapped
    } else {
        Reason::Exception
    };
    let text = reason.text();
    crate::stop(
        reason,
        format_args!("{text} (vector {vector}, code {code:#x}, rip {rip:#x}, cr2 {cr2:#x})"),
    )
}

pub fn load_tables() {
    let stub = |vector| VirtAddr::from_ptr(&exception_stubs[usize::from(vector)]);
    // SAFETY: each stub either ends the guest or returns with no change, and both tables are statics.
    unsafe {
        GDT.load();
        IDT.call_once(|| Idt::new(stub, |_, _| ())).load();
    }
}
