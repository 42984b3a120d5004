//! The ways into and out of the program.
//!
//! [`enter`] looks like a function that returns when the program makes a syscall or takes an
//! exception. Handlers find their vCPU's block by rounding RSP down, so GS stays the program's.

use core::arch::{asm, global_asm};
use core::mem::offset_of;

use vmpl_abi::proxy::{BLOCK_SIZE, Boot, Fatal, block};
use vmpl_abi::run::{Gprs, Regs};
use x86_64::VirtAddr;
use x86_64::registers::control::Cr2;
use x86_64::registers::model_specific::{KernelGsBase, LStar, SFMask, Star};
use x86_64::registers::rflags::RFlags;
use x86_64::structures::gdt::Descriptor;

use super::die;
use super::tables::Tables;
use crate::descriptors::{CPU_NUMBER, KERNEL_CS, USER_CS, USER_SS};
use crate::exception::{
    DEBUG, Exception, HV, PAGE_FAULT, Stop, VECTORS, WITH_ERROR_CODE, is_replaced_page,
};

/// In [`Frame::vector`]: no exception, but a syscall.
const SYSCALL: u64 = 256;
/// DR6 when it reports nothing.
const DR6_CLEAR: u64 = 0xffff_0ff0;
const HANDLER_SIZE: u64 = 16;

/// The program's registers, in the order in which they are popped.
#[repr(C)]
struct Frame {
    gprs: Gprs,
    vector: u64,
    error_code: u64,
    rip: u64,
    cs: u64,
    rflags: u64,
    rsp: u64,
    ss: u64,
}

/// The start of a vCPU's block.
#[repr(C)]
struct State {
    boot: Boot,
    /// RSP inside [`enter`].
    kernel_rsp: u64,
    /// The address of `frame.vector`, for the SYSCALL handler, which has no stack to find it from.
    gprs_end: u64,
    frame: Frame,
    tables: Tables,
}

const _: () = assert!(block::STATE.start == 0 && size_of::<State>() as u64 <= block::STATE.end);

unsafe extern "C" {
    /// Runs the program from `state.frame`, and leaves it there again. If the doorbell has rung,
    /// this returns at once with the vector of #HV.
    ///
    /// # Safety
    ///
    /// `state` must be this vCPU's [`State`], with its tables loaded and the SYSCALL MSRs set. The frame must
    /// have user selectors.
    #[link_name = "enter_program"]
    fn enter(state: *mut u8);
    fn on_syscall();
    fn exception_handlers();
}

/// One vCPU's way into user mode.
pub struct UserMode(*mut State);

impl UserMode {
    /// # Safety
    ///
    /// `block` must be this vCPU's. Call it once.
    pub(super) unsafe fn new(block: *mut u8) -> Self {
        let state = block.cast::<State>();
        // SAFETY: the block starts with a zeroed `State`. SYSRET, which takes the first base, is
        // never used.
        unsafe {
            (*state).tables.load(block as u64);
            Star::write_raw(0, KERNEL_CS.0);
        }
        LStar::write(VirtAddr::from_ptr(on_syscall as *const ()));
        SFMask::write(RFlags::all());
        KernelGsBase::write(VirtAddr::from_ptr(block));
        Self(state)
    }

    /// # Safety
    ///
    /// `descriptor` must be for a data segment, since a program could call through a gate.
    pub unsafe fn set_cpu_descriptor(&mut self, descriptor: u64) {
        // SAFETY: the state is this vCPU's, and the processor reads the entry only for the program.
        unsafe {
            (*self.0)
                .tables
                .gdt
                .set(CPU_NUMBER, Descriptor::UserSegment(descriptor))
        };
    }

    /// Runs the program, in the address space that is loaded, until it stops. Of `regs` it takes and
    /// returns the general registers, RIP, RFLAGS and RSP.
    ///
    /// # Safety
    ///
    /// The page tables must give user mode none of the kernel's memory, and IOPL in `regs` must be 0.
    pub unsafe fn run(&mut self, regs: &mut Regs) -> Stop {
        // SAFETY: `new` has set the vCPU up. Only `enter` touches the frame besides us, and no
        // reference to it lives across the call. A RIP that is not canonical ends the guest.
        let frame = unsafe {
            let frame = &mut (*self.0).frame;
            (frame.gprs, frame.rip, frame.rflags, frame.rsp) =
                (regs.gprs, regs.rip, regs.rflags, regs.rsp);
            (frame.cs, frame.ss) = (USER_CS.0.into(), USER_SS.0.into());
            enter(self.0.cast());
            &(*self.0).frame
        };
        if frame.cs & 3 != 3 {
            die(Fatal::NestedDoorbell);
        }
        (regs.gprs, regs.rip, regs.rflags, regs.rsp) =
            (frame.gprs, frame.rip, frame.rflags, frame.rsp);

        if frame.vector == SYSCALL {
            return Stop::Syscall;
        }
        let (vector, error_code) = (frame.vector as u8, frame.error_code);
        let address = match vector {
            HV => return Stop::Tick,
            _ if is_replaced_page(vector, error_code) => die(Fatal::UnvalidatedPage),
            PAGE_FAULT => Cr2::read_raw(),
            DEBUG => take_dr6(),
            _ => 0,
        };
        Stop::Exception(Exception {
            vector,
            error_code,
            address,
        })
    }
}

fn take_dr6() -> u64 {
    let status;
    // SAFETY: DR6 only reports.
    unsafe { asm!("mov {}, dr6", "mov dr6, {}", out(reg) status, in(reg) DR6_CLEAR) };
    status
}

pub(super) fn handler(vector: u8) -> VirtAddr {
    VirtAddr::from_ptr(exception_handlers as *const ()) + u64::from(vector) * HANDLER_SIZE
}

extern "C" fn on_own_exception(vector: u8, error_code: u64) -> ! {
    die(match vector {
        HV => Fatal::NestedDoorbell,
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
    HV = const HV,
    DEBUG = const DEBUG,
    DR6_CLEAR = const DR6_CLEAR,
    BLOCK_SIZE = const BLOCK_SIZE,
    DOORBELL = const block::DOORBELL.start,
    KERNEL_RSP = const offset_of!(State, kernel_rsp),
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
