//! The ways into and out of the program.
//!
//! [`enter`] looks like a function that returns when the program makes a syscall or takes an
//! exception. Handlers find their vCPU's block by rounding RSP down, so GS stays the program's.

use core::arch::global_asm;
use core::mem::offset_of;

use vmpl_abi::proxy::{BLOCK_SIZE, Boot, Fatal, block};
use vmpl_abi::run::Gprs;
use vmpl_snp::doorbell::HV_VECTOR;

use crate::host::die;
use crate::tables::Tables;

pub const VECTORS: u8 = 32;
/// In [`Frame::vector`]: no exception, but a syscall.
pub const SYSCALL: u64 = 256;
/// DR6 when it reports nothing.
pub const DR6_CLEAR: u64 = 0xffff_0ff0;

const HANDLER_SIZE: u64 = 16;
/// #DF, #TS, #NP, #SS, #GP, #PF, #AC, #CP, #VC and #SX.
const WITH_ERROR_CODE: u32 = 1 << 8 | 0x1f << 10 | 1 << 17 | 1 << 21 | 3 << 29;

/// The program's registers, in the order in which they are popped.
#[repr(C)]
pub struct Frame {
    pub gprs: Gprs,
    pub vector: u64,
    pub error_code: u64,
    pub rip: u64,
    pub cs: u64,
    pub rflags: u64,
    pub rsp: u64,
    pub ss: u64,
}

/// The start of a vCPU's block.
#[repr(C)]
pub struct State {
    boot: Boot,
    /// RSP inside [`enter`].
    proxy_rsp: u64,
    /// The address of `frame.vector`, for the SYSCALL handler, which has no stack to find it from.
    gprs_end: u64,
    pub frame: Frame,
    pub tables: Tables,
}

const _: () = assert!(block::STATE.start == 0 && size_of::<State>() as u64 <= block::STATE.end);

unsafe extern "C" {
    /// Runs the program from `state.frame`, and leaves it there again. If the doorbell has rung,
    /// this returns at once with the vector of #HV.
    ///
    /// # Safety
    ///
    /// `state` must be this vCPU's, with its tables loaded and the SYSCALL MSRs set. The frame must
    /// have user selectors and a canonical RIP.
    #[link_name = "enter_program"]
    pub fn enter(state: *mut State);
    fn on_syscall();
    fn exception_handlers();
}

pub fn syscall_handler() -> u64 {
    on_syscall as *const () as u64
}

pub fn handler(vector: u8) -> u64 {
    exception_handlers as *const () as u64 + u64::from(vector) * HANDLER_SIZE
}

/// Whether an exception says that the host has put another page behind an address.
pub fn is_replaced_page(vector: u8, error_code: u64) -> bool {
    const VMM_COMMUNICATION: u8 = 29;
    const PAGE_NOT_VALIDATED: u64 = 0x404;
    (vector, error_code) == (VMM_COMMUNICATION, PAGE_NOT_VALIDATED)
}

extern "C" fn on_own_exception(vector: u8, error_code: u64) -> ! {
    die(match vector {
        HV_VECTOR => Fatal::NestedDoorbell,
        _ if is_replaced_page(vector, error_code) => Fatal::UnvalidatedPage,
        _ => Fatal::Exception,
    })
}

global_asm!(
    include_str!("entry.s"),
    VECTORS = const VECTORS,
    HANDLER_SIZE = const HANDLER_SIZE,
    WITH_ERROR_CODE = const WITH_ERROR_CODE,
    SYSCALL = const SYSCALL,
    HV = const HV_VECTOR,
    DEBUG = const proxy_kernel::DEBUG,
    DR6_CLEAR = const DR6_CLEAR,
    BLOCK_SIZE = const BLOCK_SIZE,
    DOORBELL = const block::DOORBELL.start,
    PROXY_RSP = const offset_of!(State, proxy_rsp),
    GPRS_END = const offset_of!(State, gprs_end),
    FRAME = const offset_of!(State, frame),
    RAX = const offset_of!(State, frame.gprs.rax),
    VECTOR = const offset_of!(State, frame.vector),
    ERROR_CODE = const offset_of!(State, frame.error_code),
    RIP = const offset_of!(State, frame.rip),
    CS = const offset_of!(State, frame.cs),
    RFLAGS = const offset_of!(State, frame.rflags),
    RSP = const offset_of!(State, frame.rsp),
    on_own_exception = sym on_own_exception,
);
