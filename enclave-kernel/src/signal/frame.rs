//! The frame in which a handler runs. It is laid out as Linux's, since runtimes read and change it.

use core::mem::offset_of;

use linux_raw_sys::general::*;
use vmpl_abi::run::Gprs;
use vmpl_bare_metal::exception::{Exception, GENERAL_PROTECTION};

use super::{Action, DEFAULT, Info, Signal};
use crate::machine::SOFTWARE;
use crate::prelude::*;
use crate::xsave_size;

/// Leaf functions use this much below the stack pointer.
const RED_ZONE: u64 = 128;
/// CS, and SS in the top quarter.
const SELECTORS: u64 = 0x33 | 0x2b << 48;
/// The frame has XSAVE state and SS.
const CONTEXT_FLAGS: u64 = 7;
const STRICT_SS: u64 = 4;
/// Before and after the XSAVE state.
const MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
/// The trap, direction and resume flags.
const CLEARED_FLAGS: u64 = 1 << 8 | 1 << 10 | 1 << 16;
const AUTODISARM: u64 = 1 << 31;
const MIN_STACK: u64 = 2048;

/// A `stack_t`. One of no size is disabled.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AltStack {
    base: u64,
    flags: u64,
    size: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Context {
    flags: u64,
    link: u64,
    stack: AltStack,
    gprs: [u64; 15],
    rsp: u64,
    rip: u64,
    rflags: u64,
    selectors: u64,
    error_code: u64,
    vector: u64,
    old_mask: u64,
    fault_address: u64,
    vectors: Address,
    reserved: [u64; 8],
    mask: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct SignalFrame {
    return_address: u64,
    context: Context,
    info: Info,
}

/// In the order of a `sigcontext`.
fn in_order(it: &mut Gprs) -> [&mut u64; 15] {
    let Gprs {
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        rdi,
        rsi,
        rbp,
        rbx,
        rdx,
        rax,
        rcx,
    } = it;
    [
        r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx,
    ]
}

impl AltStack {
    fn holds(&self, rsp: u64) -> bool {
        rsp > self.base && rsp - self.base <= self.size
    }

    /// As the program is shown it.
    fn seen_from(self, rsp: u64) -> Self {
        let state = match self.size {
            0 => SS_DISABLE,
            _ if self.holds(rsp) && self.flags & AUTODISARM == 0 => SS_ONSTACK,
            _ => 0,
        };
        Self {
            flags: self.flags | u64::from(state),
            ..self
        }
    }

    fn is_in_use(self, rsp: u64) -> bool {
        self.seen_from(rsp).flags & u64::from(SS_ONSTACK) != 0
    }
}

impl Task<'_> {
    pub fn sys_sigaltstack(&self, new: Address, old: Address) -> Result {
        let before = self
            .thread
            .alt_stack
            .get()
            .seen_from(self.thread.regs.borrow().rsp);
        self.get_optional(new)?
            .map_or(Ok(()), |it| self.set_alt_stack(it))?;
        self.put_optional(old, &before)
    }

    fn set_alt_stack(&self, new: AltStack) -> Result {
        require(
            !self
                .thread
                .alt_stack
                .get()
                .is_in_use(self.thread.regs.borrow().rsp),
            EPERM,
        )?;
        let stack = match (new.flags & !AUTODISARM) as u32 {
            SS_DISABLE => AltStack::default(),
            0 | SS_ONSTACK => require(new.size >= MIN_STACK, ENOMEM).map(|()| AltStack {
                flags: new.flags & AUTODISARM,
                ..new
            })?,
            _ => return Err(EINVAL),
        };
        self.thread.alt_stack.set(stack);
        Ok(())
    }

    pub fn run_handler(&self, info: &Info, action: Action) {
        self.update_rseq();
        let (signal, mask) = (
            info.signal(),
            self.thread
                .saved_mask
                .take()
                .unwrap_or(self.thread.blocked.get()),
        );
        if self.push_frame(info, &action, mask).is_err() {
            if signal.number() == SIGSEGV {
                self.process.actions.borrow_mut().of(signal).handler = DEFAULT;
            }
            return self.fail_frame();
        }
        if action.has(SA_RESETHAND) {
            self.process.actions.borrow_mut().of(signal).handler = DEFAULT;
        }
        self.set_mask(
            self.thread.blocked.get()
                | action.mask
                | if action.has(SA_NODEFER) {
                    0
                } else {
                    signal.bit()
                },
        );
    }

    fn fail_frame(&self) {
        self.force_signal(Info::new(Signal::of(SIGSEGV), SI_KERNEL.cast_signed()));
    }

    fn push_frame(&self, info: &Info, action: &Action, mask: u64) -> Result {
        let (mut regs, stack) = (*self.thread.regs.borrow(), self.thread.alt_stack.get());
        let switches = action.has(SA_ONSTACK) && stack.size > 0 && !stack.is_in_use(regs.rsp);
        let top = if switches {
            stack.base.wrapping_add(stack.size)
        } else {
            regs.rsp.wrapping_sub(RED_ZONE)
        };

        let features = self.kernel.machine.xsave_features();
        let mut image = self.with_extended(|it| it.vectors(features));
        let size = image.len() as u32;
        let description = [
            MAGIC[0],
            size + 4,
            features as u32,
            0,
            size,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
        ];
        image[SOFTWARE].copy_from_slice(description.as_bytes());
        image.extend(MAGIC[1].as_bytes());
        let vectors = Address(top.wrapping_sub(image.len() as u64) & !63);
        // Aligned as after a call.
        let start = (vectors.0.wrapping_sub(size_of::<SignalFrame>() as u64) & !15).wrapping_sub(8);
        require(
            !(switches || stack.is_in_use(regs.rsp)) || stack.holds(start),
            EFAULT,
        )?;

        let fault = self.thread.last_fault.get();
        let context = Context {
            flags: CONTEXT_FLAGS,
            stack: AltStack {
                flags: stack.seen_from(0).flags,
                ..stack
            },
            gprs: in_order(&mut regs.gprs).map(|it| *it),
            rsp: regs.rsp,
            rip: regs.rip,
            rflags: regs.rflags,
            selectors: SELECTORS,
            error_code: fault.map_or(0, |it| it.error_code),
            vector: fault.map_or(0, |it| it.vector.into()),
            fault_address: fault.map_or(0, |it| it.address),
            old_mask: mask,
            vectors,
            mask,
            ..Context::new_zeroed()
        };
        self.put(vectors, &image[..])?;
        self.put(
            Address(start),
            &SignalFrame {
                return_address: action.restorer,
                context,
                info: *info,
            },
        )?;

        if stack.flags & AUTODISARM != 0 {
            self.thread.alt_stack.take();
        }
        self.with_extended(|it| it.reset_vectors());
        let gprs = &mut regs.gprs;
        (gprs.rdi, gprs.rax) = (info.signal().number().into(), 0);
        (gprs.rsi, gprs.rdx) = (
            start + offset_of!(SignalFrame, info) as u64,
            start + offset_of!(SignalFrame, context) as u64,
        );
        (regs.rip, regs.rsp, regs.rflags) = (action.handler, start, regs.rflags & !CLEARED_FLAGS);
        self.thread.regs.replace(regs);
        Ok(())
    }

    /// Returns what RAX was.
    pub fn sys_rt_sigreturn(&self) -> Result<u64> {
        self.pop_frame().inspect_err(|_| self.fail_frame())
    }

    /// The frame may hold anything. The image checks RIP and RFLAGS before each entry.
    fn pop_frame(&self) -> Result<u64> {
        let mut regs = *self.thread.regs.borrow();
        let context: Context = self.get(Address(regs.rsp))?;
        in_order(&mut regs.gprs)
            .into_iter()
            .zip(context.gprs)
            .for_each(|(register, value)| *register = value);
        (regs.rip, regs.rsp, regs.rflags) = (context.rip, context.rsp, context.rflags);
        self.thread.regs.replace(regs);
        self.set_mask(context.mask);
        let features = self.kernel.machine.xsave_features();
        match context.vectors.non_null() {
            Some(at) => {
                let is_whole = self.get::<u32>(at + SOFTWARE.start as u64)? == MAGIC[0];
                let image = self.get_bytes(
                    at,
                    if is_whole {
                        xsave_size(features)
                    } else {
                        SOFTWARE.end
                    },
                )?;
                self.with_extended(|it| it.set_vectors(&image, features))?;
            }
            None => self.with_extended(|it| it.reset_vectors()),
        }
        // Linux ignores a failure too.
        let _ = self.set_alt_stack(context.stack);
        // A program only ever runs with the usual two. It gets the fault that any other would cause.
        let selector = |shift: u32, of: u64| of >> shift & 0xfffc;
        if let Some(shift) = [0, 48]
            .into_iter()
            .take(if context.flags & STRICT_SS == 0 { 1 } else { 2 })
            .find(|&it| selector(it, context.selectors) != selector(it, SELECTORS))
        {
            self.take_exception(Exception {
                vector: GENERAL_PROTECTION,
                error_code: selector(shift, context.selectors),
                address: 0,
            });
        }
        Ok(regs.gprs.rax)
    }
}
