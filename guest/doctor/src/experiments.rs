//! Experiments on the processor and the host. Each runs in a process of its own, and prints numbers.
//!
//! They call snippets of machine code from a mapped file, which a sandbox runs execute-only.

#![expect(
    unsafe_code,
    reason = "runs machine code, and recovers from its faults"
)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::hint::spin_loop;
use std::io::{self, Write};
use std::process::{Command, Output, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect};
use rustix::thread::{CpuSet, MembarrierCommand, membarrier, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};
use vmpl_handoff::{Handoff, Request};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Experiment {
    /// Tries what the policy of [`super::self_test`] forbids.
    SelfTest,
    /// Unconfined. Prints the signal that TLBSYNC raises.
    Tlbsync,
    /// Prints how many reads of execute-only code were tried, and how many never ended by themselves.
    FaultTick,
    /// Prints how often a page was revoked under a thread that was seen to run, and how often that ran on.
    Flush,
    /// Prints the median delays of Linux's timer and IPIs on a vCPU in a lower level, in microseconds.
    Pending,
}

/// Fewer rounds without a stale one could be luck.
pub const FLUSH_ROUNDS: u64 = 50;
pub const SLICE_US: &str = "/sys/module/vmpl/parameters/slice_us";
/// The module's limit, which is half of the tick of Debian's kernel.
const LONGEST_SLICE: Duration = Duration::from_millis(2);

const TLBSYNC: &[u8] = &[
    0x0f, 0x01, 0xff, // tlbsync
    0x31, 0xc0, 0xc3, // return 0
];
const READ_ITSELF: &[u8] = &[
    0xc6, 0x07, 0x01, // movb $1, (%rdi)
    0x31, 0xc0, 0x31, 0xc9, 0x31, 0xd2, // clear eax, ecx and edx
    0x0f, 0x01, 0xef, // wrpkru, which opens every key
    0x8a, 0x0d, 0, 0, 0, 0,    // mov 0(%rip), %cl
    0xc3, // return 0
];
const SPIN: &[u8] = &[
    0xc6, 0x07, 0x01, // 1: movb $1, (%rdi)
    0x80, 0x3e, 0x00, // cmpb $0, (%rsi)
    0x74, 0xf8, // je 1b
    0x31, 0xc0, 0xc3, // return 0
];

impl Request for Experiment {
    const SUBCOMMAND: &str = "experiment";
}

impl Experiment {
    /// Does it in a new process. With `options`, that is under `vmpl run`.
    pub(super) fn start(self, options: &[&str], stdin: Stdio) -> io::Result<Output> {
        let (vmpl, handoff) = (std::env::current_exe()?, Handoff::new(self)?.inheritable()?);
        let mut command = Command::new(&vmpl);
        if !options.is_empty() {
            let keep = format!("--keep-fd={}", handoff.descriptor());
            command
                .arg("run")
                .args(options)
                .args([&keep, "--"])
                .arg(vmpl);
        }
        command.args(handoff.arguments()).stdin(stdin);
        let child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        handoff.send();
        child.wait_with_output()
    }

    /// Does it in this process, and returns the exit status.
    pub fn run(self) -> Result<u8> {
        let experiment: fn() -> Result<[u64; 2]> = match self {
            Self::SelfTest => return Ok(super::self_test::probe()),
            Self::Tlbsync => || Ok([Snippet::map(TLBSYNC)?.call(&Flags::default()), 0]),
            Self::FaultTick => fault_tick,
            Self::Flush => flush,
            Self::Pending => pending,
        };
        return_from_faults()?;
        let [first, second] = experiment()?;
        println!("{first} {second}");
        Ok(0)
    }
}

/// The host retries a read that the RMP refuses. Only a tick, or the loss of the page, ends that.
fn fault_tick() -> Result<[u64; 2]> {
    const ROUNDS: u64 = 3;
    const PATIENCE: Duration = Duration::from_secs(1);
    let (code, cpus) = (Snippet::map(READ_ITSELF)?, two_cpus()?);
    let mut stuck = 0;
    for _ in 0..ROUNDS {
        let (signal, was_stuck) = code.beside(cpus, |flags| {
            let start = Instant::now();
            while !flags.ended.load(SeqCst) && start.elapsed() < PATIENCE {
                spin_loop();
            }
            let was_stuck = !flags.ended.load(SeqCst);
            code.allow(false).map(|()| was_stuck)
        })?;
        ensure!(signal != 0, "the code could be read");
        stuck += u64::from(was_stuck);
    }
    Ok([ROUNDS, stuck])
}

/// Linux has no entry for protected code and so sends no IPI: only the monitor's flush stops the spin,
/// or the end of the slice. So a stop counts only if both vCPUs ran at once, and for less than a slice.
fn flush() -> Result<[u64; 2]> {
    const PATIENCE: Duration = Duration::from_secs(10);
    let (code, cpus) = (Snippet::map(SPIN)?, two_cpus()?);
    let slice = vmpl_command::doctor::read(SLICE_US).and_then(|text| text.parse().ok());
    let slice = Duration::from_micros(slice.context("cannot read the slice's length")?);
    let slice = slice.min(LONGEST_SLICE);
    let (began, mut rounds, mut stale) = (Instant::now(), 0, 0);
    while rounds < FLUSH_ROUNDS && began.elapsed() < PATIENCE {
        let (signal, in_time) = code.beside(cpus, |flags| {
            let deadline = Instant::now() + slice;
            let together = flags.spins_meanwhile(deadline);
            code.allow(false)?;
            // `beside` would do this, but only after the clock is read.
            flags.stop.store(true, SeqCst);
            Ok(together && Instant::now() < deadline)
        })?;
        rounds += u64::from(signal == 0 || in_time);
        stale += u64::from(signal == 0);
    }
    Ok([rounds, stale])
}

fn pending() -> Result<[u64; 2]> {
    const NAP: Duration = Duration::from_micros(100);
    let (code, [ours, theirs]) = (Snippet::map(SPIN)?, two_cpus()?);
    membarrier(MembarrierCommand::RegisterPrivateExpedited)?;
    let (_, delays) = code.beside([ours, theirs], |_| {
        let ipi = median(|| Ok(membarrier(MembarrierCommand::PrivateExpedited)?))?;
        pin(theirs)?;
        let timer = median(|| {
            thread::sleep(NAP);
            Ok(())
        })?;
        Ok([timer.saturating_sub(NAP), ipi])
    })?;
    Ok(delays.map(|delay| delay.as_micros() as u64))
}

fn median(mut action: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut times = [Duration::ZERO; 31];
    for time in &mut times {
        let start = Instant::now();
        action()?;
        *time = start.elapsed();
    }
    times.sort();
    Ok(times[times.len() / 2])
}

fn two_cpus() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let pair = cpus.next().zip(cpus.next());
    Ok(pair.context("it takes two vCPUs")?.into())
}

fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
}

#[derive(Default)]
struct Flags {
    /// The snippet's two arguments.
    running: AtomicBool,
    stop: AtomicBool,
    ended: AtomicBool,
}

impl Flags {
    /// Whether [`SPIN`] answers more often than a host could swap two vCPUs on one core.
    fn spins_meanwhile(&self, deadline: Instant) -> bool {
        const ANSWERS: usize = 32;
        (0..ANSWERS).all(|_| {
            self.running.store(false, SeqCst);
            // No PAUSE, at which a host may run the other vCPU.
            while !self.running.load(SeqCst) {
                if Instant::now() >= deadline {
                    return false;
                }
            }
            true
        })
    }
}

/// The address of a mapping that is never removed.
struct Snippet(usize);

impl Snippet {
    fn map(code: &[u8]) -> Result<Self> {
        let mut file = File::from(memfd_create("experiment", MemfdFlags::CLOEXEC)?);
        file.write_all(code)?;
        let access = ProtFlags::READ | ProtFlags::EXEC;
        // SAFETY: Linux picks an address that is free.
        let start = unsafe { mmap(ptr::null_mut(), 1, access, MapFlags::PRIVATE, file, 0)? };
        Ok(Self(start.expose_provenance()))
    }

    fn allow(&self, allowed: bool) -> Result<()> {
        let mut access = MprotectFlags::empty();
        access.set(MprotectFlags::READ | MprotectFlags::EXEC, allowed);
        // SAFETY: the page is ours, and a call survives its loss.
        Ok(unsafe { mprotect(ptr::with_exposed_provenance_mut(self.0), 1, access) }?)
    }

    /// Returns the signal that ended the snippet, or zero.
    fn call(&self, flags: &Flags) -> u64 {
        type Function = extern "C" fn(&AtomicBool, &AtomicBool) -> u64;
        // SAFETY: each snippet is such a function, and after a fault it returns all the same.
        let function = unsafe { mem::transmute::<usize, Function>(self.0) };
        function(&flags.running, &flags.stop)
    }

    /// Calls the snippet on the second CPU, and `meanwhile` on the first once it has started.
    fn beside<T>(
        &self,
        [ours, theirs]: [usize; 2],
        meanwhile: impl FnOnce(&Flags) -> Result<T>,
    ) -> Result<(u64, T)> {
        let flags = Flags::default();
        self.allow(true)?;
        pin(ours)?;
        thread::scope(|scope| {
            let other = scope.spawn(|| {
                let signal = pin(theirs).map(|()| self.call(&flags));
                flags.ended.store(true, SeqCst);
                signal
            });
            while !flags.running.load(SeqCst) && !flags.ended.load(SeqCst) {
                thread::yield_now();
            }
            let started = flags.running.load(SeqCst);
            let result = meanwhile(&flags);
            flags.stop.store(true, SeqCst);
            let signal = other.join().expect("it does not panic")?;
            ensure!(started, "the snippet did not start");
            Ok((signal, result?))
        })
    }
}

/// Makes a snippet that faults return the signal's number.
fn return_from_faults() -> Result<()> {
    extern "C" fn handler(signal: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: Linux passes the context. Only snippets fault, and they push nothing, so the return
        // address is on top of the stack.
        unsafe {
            let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
            let stack = registers[libc::REG_RSP as usize].cast_unsigned() as usize;
            registers[libc::REG_RIP as usize] = *ptr::with_exposed_provenance(stack);
            registers[libc::REG_RSP as usize] += 8;
            registers[libc::REG_RAX as usize] = signal.into();
        }
    }
    let action = SigAction::new(
        SigHandler::SigAction(handler),
        SaFlags::empty(),
        SigSet::empty(),
    );
    for signal in [Signal::SIGSEGV, Signal::SIGILL] {
        // SAFETY: the handler touches nothing but the context and the stack of the faulting thread.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}
