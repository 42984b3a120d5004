//! The kernel that runs confined programs at VMPL2 and VMPL3.
//!
//! It protects Linux from the program: no syscall reaches Linux that the compiled policy has not allowed.
//! It judges registers alone and never reads the program's memory, so another thread cannot change a call
//! after its verdict. If it is taken over, the syscall policy of every sandbox on its level is void. The
//! RMP still keeps it from the memory of Linux, the monitor and the other level.
//!
//! This library decides what becomes of each syscall and exception. `src/image` is the CPU that it
//! decides for.

#![no_std]
#![forbid(unsafe_code)]

mod call;
mod cpuid;
mod events;
pub mod pool;

use syscalls::x86_64::Sysno;
use vmpl_abi::cpuid::CpuidPage;
use vmpl_abi::device::{ACTION_ALLOW, ACTION_DENY, ACTION_KILL, ACTION_LOG, ACTION_PROBE, Event};
use vmpl_abi::run::{
    EXIT_EXCEPTION, EXIT_KILL, EXIT_SYSCALL, EXIT_YIELD, Exit, MODE_TRACE, Regs, Setting,
};
pub use vmpl_bare_metal::exception::{DEBUG, Exception, GENERAL_PROTECTION, PAGE_FAULT, Stop};
use vmpl_filter::{Action, Filter, Verdict};
use zerocopy::FromZeros;

pub use call::Call;
use events::Batch;

const FAULT_ON_FETCH: u64 = 1 << 4;
const DR6_SINGLE_STEP: u64 = 1 << 14;
// In RFLAGS.
const SINGLE_STEP: u64 = 1 << 8;
const RESUME: u64 = 1 << 16;

/// Linux answers a jump to one of these addresses with a syscall, which must be judged like any other.
const VSYSCALLS: [(u64, Sysno); 3] = [
    (0xffff_ffff_ff60_0000, Sysno::gettimeofday),
    (0xffff_ffff_ff60_0400, Sysno::time),
    (0xffff_ffff_ff60_0800, Sysno::getcpu),
];

const REFUSED: Exception = Exception {
    vector: GENERAL_PROTECTION,
    error_code: 0,
    address: 0,
};

fn vsyscall(exception: Exception) -> Option<u32> {
    let fetch = exception.vector == PAGE_FAULT && exception.error_code & FAULT_ON_FETCH != 0;
    let found = VSYSCALLS
        .iter()
        .find(|&&(address, _)| fetch && address == exception.address);
    found.map(|&(_, call)| call as u32)
}

/// A task's time in the level, from one entry to the next exit, and the events that it caused.
pub struct Slice<'a> {
    filter: Option<Filter<'a>>,
    setting: &'a Setting,
    cpuid: Option<&'a CpuidPage>,
    batch: Batch,
}

impl<'a> Slice<'a> {
    /// Under bytes that are no compiled policy, the first syscall kills.
    pub fn new(filter: &'a [u8], setting: &'a Setting) -> Self {
        Self {
            filter: Filter::parse(filter).ok(),
            setting,
            cpuid: None,
            batch: Batch::new(setting.mode),
        }
    }

    pub fn with_cpuid(self, cpuid: Option<&'a CpuidPage>) -> Self {
        Self { cpuid, ..self }
    }

    pub fn events(&self) -> &[Event] {
        self.batch.events()
    }

    /// Runs the task with `resume` until it needs Linux. It does not for a syscall that is denied,
    /// or for which `serve` has a result.
    pub fn run(
        &mut self,
        regs: &mut Regs,
        mut resume: impl FnMut(&mut Regs) -> Stop,
        mut serve: impl FnMut(&Call) -> Option<u64>,
    ) -> Exit {
        while !self.batch.is_due() {
            let exit = match resume(regs) {
                Stop::Syscall => self.syscall(regs, &mut serve),
                Stop::Exception(exception) => self.exception(exception, regs),
                Stop::Tick => break,
            };
            if let Some(exit) = exit {
                return exit;
            }
        }
        self.exit(EXIT_YIELD)
    }

    /// Judges a syscall that the task made earlier and a tracer has changed since.
    pub fn judge_again(&mut self, regs: &mut Regs) -> Exit {
        let exit = self.syscall(regs, |_| None);
        exit.unwrap_or_else(|| self.exit(EXIT_YIELD))
    }

    fn syscall(
        &mut self,
        regs: &mut Regs,
        serve: impl FnOnce(&Call) -> Option<u64>,
    ) -> Option<Exit> {
        let call = Call::of(&regs.gprs);
        let served = match self.judge(&call, regs.rip) {
            Action::Allow if regs.rflags & SINGLE_STEP == 0 => serve(&call),
            // The supervisor may want to see a logged call before it runs.
            Action::Allow | Action::Log => None,
            Action::Deny(errno) => Some(u64::from(errno).wrapping_neg()),
            Action::Kill => return Some(self.exit(EXIT_KILL)),
        };
        let Some(result) = served else {
            return Some(self.exit(EXIT_SYSCALL));
        };
        regs.gprs.rax = result;
        None
    }

    fn exception(&mut self, mut exception: Exception, regs: &mut Regs) -> Option<Exit> {
        if exception.vector == DEBUG && self.take_probe(&mut exception.address, regs) {
            return None;
        }
        if self
            .cpuid
            .is_some_and(|page| cpuid::complete(page, exception, regs))
        {
            return None;
        }
        if let Some(number) = vsyscall(exception) {
            let args = Call::of(&regs.gprs).args;
            match self.judge(&Call { number, args }, regs.rip) {
                Action::Allow | Action::Log => {}
                // Returning an errno would mean popping the program's stack, which we never touch.
                Action::Deny(_) => exception = REFUSED,
                Action::Kill => return Some(self.exit(EXIT_KILL)),
            }
        }
        Some(Exit {
            vector: exception.vector.into(),
            error_code: exception.error_code,
            address: exception.address,
            ..self.exit(EXIT_EXCEPTION)
        })
    }

    /// Records a probe's hit and hides it in `dr6`. Returns whether that was all that happened.
    fn take_probe(&mut self, dr6: &mut u64, regs: &mut Regs) -> bool {
        let (mut hit, mut tracers_causes) = (None, DR6_SINGLE_STEP);
        for (slot, probe) in self.setting.probes.into_iter().enumerate() {
            let bit = 1 << slot;
            if probe != 0 {
                let reached = *dr6 & bit != 0 && self.setting.breakpoints[slot] == regs.rip;
                hit = hit.or(reached.then_some(probe - 1));
                *dr6 &= !bit;
            } else if self.setting.dr7 >> (2 * slot) & 3 != 0 {
                tracers_causes |= bit;
            }
        }
        let Some(probe) = hit else {
            return false;
        };
        let gprs = &regs.gprs;
        let function = Call {
            number: probe.into(),
            args: [gprs.rdi, gprs.rsi, gprs.rdx, gprs.rcx, gprs.r8, gprs.r9],
        };
        self.batch.add(event(ACTION_PROBE, &function, regs.rip));
        regs.rflags |= RESUME;
        *dr6 & tracers_causes == 0
    }

    fn judge(&mut self, call: &Call, ip: u64) -> Action {
        let verdict = self.filter.map_or(Verdict::MALFORMED, |filter| {
            filter.judge(call.number.into(), &call.args)
        });
        let (action, errno) = match verdict.action {
            Action::Allow if self.setting.mode & MODE_TRACE == 0 => return Action::Allow,
            Action::Allow => (ACTION_ALLOW, 0),
            Action::Log => (ACTION_LOG, 0),
            Action::Deny(errno) => (ACTION_DENY, errno),
            Action::Kill => (ACTION_KILL, 0),
        };
        self.batch.add(Event {
            rule: verdict.rule,
            errno,
            ..event(action, call, ip)
        });
        verdict.action
    }

    fn exit(&self, reason: u32) -> Exit {
        Exit {
            reason,
            event_count: self.events().len() as u32,
            ..Exit::new_zeroed()
        }
    }
}

/// The module knows the thread, and fills that in.
fn event(action: u16, call: &Call, ip: u64) -> Event {
    Event {
        action,
        number: call.number,
        args: call.args,
        ip,
        count: 1,
        ..Event::new_zeroed()
    }
}
