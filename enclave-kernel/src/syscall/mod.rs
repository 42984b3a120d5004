//! The life of one syscall: judged, tried until it no longer waits, and returned from.

mod table;

use linux_raw_sys::general::SA_RESTART;
use syscalls::x86_64::Sysno;

use crate::prelude::*;
use crate::sched::{State, WAIT_ALWAYS};
use crate::time::Sleeper;

/// The length of the SYSCALL instruction.
const INSTRUCTION: u64 = 2;

/// The thread that the kernel is acting for.
pub struct Task<'a> {
    pub kernel: &'a Kernel,
    pub thread: &'a Rc<Thread>,
    pub process: &'a Rc<Process>,
}

impl<'a> Task<'a> {
    pub fn new(kernel: &'a Kernel, thread: &'a Rc<Thread>) -> Self {
        Self {
            kernel,
            thread,
            process: &thread.process,
        }
    }

    /// Like Linux, it ignores the upper half of RAX.
    pub fn call_registers(&self) -> (u32, [u64; 6]) {
        let gprs = &self.thread.regs.borrow().gprs;
        (
            gprs.rax as u32,
            [gprs.rdi, gprs.rsi, gprs.rdx, gprs.r10, gprs.r8, gprs.r9],
        )
    }

    pub fn enter_call(&self) {
        let (number, args) = self.call_registers();
        match self.judge(number, &args) {
            Ok(()) => self.run_call(),
            Err(errno) => self.thread.regs.borrow_mut().gprs.rax = encode(Err(errno)),
        }
    }

    /// Makes one attempt at the call that is in the thread's registers.
    pub fn run_call(&self) {
        let (number, args) = self.call_registers();
        let result = Sysno::new(number as usize).and_then(|call| self.dispatch(call, args));
        match result.unwrap_or_else(|| Err(self.unimplemented(number))) {
            _ if self.thread.state.get() == State::Dead => {}
            Err(wait @ (WAIT | WAIT_ONCE | WAIT_ALWAYS)) => self.suspend_call(number, args, wait),
            result => {
                self.thread
                    .saved_mask
                    .take()
                    .inspect(|&mask| self.set_mask(mask));
                self.end_call(number, args, encode(result));
            }
        }
    }

    fn unimplemented(&self, number: u32) -> Errno {
        self.report_unimplemented(number);
        ENOSYS
    }

    fn end_call(&self, number: u32, args: [u64; 6], result: u64) {
        drop(self.thread.call.take());
        self.thread.regs.borrow_mut().gprs.rax = result;
        self.trace_return(number, args, result);
    }

    /// Puts the thread to sleep, unless a signal's handler is to run first.
    fn suspend_call(&self, number: u32, args: [u64; 6], wait: Errno) {
        let Some((info, action)) = self.next_handled_signal() else {
            if self.thread.state.get() != State::Dead {
                let mut call = self.thread.call.borrow_mut();
                call.wait = Some(wait);
                call.alarm = call.deadline.map(|it| {
                    self.kernel
                        .alarms
                        .set(it, Sleeper::Thread(Rc::downgrade(self.thread)))
                });
                self.thread.state.set(State::Waiting);
            }
            return;
        };
        let done = self.thread.call.borrow().done;
        if done > 0 {
            self.end_call(number, args, done as u64);
        } else if wait == WAIT_ALWAYS || wait == WAIT && action.has(SA_RESTART) {
            self.end_call(number, args, encode(Err(WAIT)));
            let mut regs = self.thread.regs.borrow_mut();
            (regs.gprs.rax, regs.rip) = (number.into(), regs.rip.wrapping_sub(INSTRUCTION));
        } else {
            self.end_call(number, args, encode(Err(EINTR)));
        }
        self.run_handler(&info, action);
    }
}

fn encode(result: Result<u64>) -> u64 {
    result.unwrap_or_else(|errno| u64::from(errno.0).wrapping_neg())
}
