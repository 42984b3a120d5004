//! The lines of `--trace` and `--probe`.

use std::fmt::Display;
use std::io::{self, Write};

use vmpl_abi::device::Event;
use vmpl_files::blocking::Blocking;
use vmpl_files::destinations::Sink;
use vmpl_policy::{Errno, Escaped};
use vmpl_wire::plan::Probe;

use super::decode::{Decoded, Value, commas};
use super::incident::{Outcome, Verdict};
use super::task::Task;
use super::text::show_path;

#[rustfmt::skip]
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

pub struct Trace {
    /// `None` for stderr.
    file: Option<Sink>,
    pending: Vec<u8>,
}

impl Trace {
    pub fn new(file: Option<Sink>) -> Self {
        let pending = Vec::new();
        Self { file, pending }
    }

    pub fn line(&mut self, tid: u32, text: impl Display) {
        self.pending.extend(format!("[{tid}] {text}\n").bytes());
    }

    /// Nobody may be reading stderr, and that is no failure.
    pub fn flush(&mut self) -> io::Result<()> {
        let text = std::mem::take(&mut self.pending);
        let Some(file) = &mut self.file else {
            // Nobody may be reading, and that is no failure.
            let _ = Blocking(io::stderr()).write_all(&text);
            return Ok(());
        };
        file.write_all(&text)
    }
}

/// Splits what a call returned into its value or its errno.
pub fn result_of(register: u64) -> Result<u64, u16> {
    match register.wrapping_neg() {
        errno @ 1..4096 => Err(errno as u16),
        _ => Ok(register),
    }
}

/// Linux's own codes, for a call that a signal has cut short.
pub fn is_restart(errno: u16) -> bool {
    (512..=516).contains(&errno)
}

pub fn returned(task: &Task, call: &Decoded, result: Result<u64, u16>) -> String {
    let value = match (result, call.call.name()) {
        (_, "rt_sigreturn") => "?".to_owned(),
        (Err(errno), _) if is_restart(errno) => "? (interrupted by a signal)".to_owned(),
        (Err(errno), _) => format!("-1 {}", Errno(errno)),
        (Ok(address), "brk" | "mmap" | "mremap" | "shmat") => format!("{address:#x}"),
        (Ok(fd), "open" | "openat" | "openat2" | "creat") => {
            let path = fd.try_into().ok().and_then(|fd| task.descriptor(fd));
            let path = path.map(|path| format!("<{}>", show_path(&path)));
            format!("{fd}{}", path.unwrap_or_default())
        }
        (Ok(value), _) => value.cast_signed().to_string(),
    };
    format!("{call} = {value}")
}

/// A call that Linux never saw.
pub fn stopped(event: &Event, call: Option<&Decoded>, verdict: Verdict, reason: &str) -> String {
    let unknown = || {
        let args = event.args.map(|arg| format!("{arg:#x}"));
        format!("syscall_{:#x}({})", event.number, commas(&args))
    };
    let call = call.map_or_else(unknown, ToString::to_string);
    let again = match event.count {
        0 | 1 => String::new(),
        count => format!(", {count} times"),
    };
    match verdict.outcome {
        Outcome::Denied(errno) => format!("{call} = -1 {} (denied: {reason}){again}", Errno(errno)),
        _ => format!("{call} = ? (killed: {reason})"),
    }
}

pub fn signal(task: &Task, event: &Event) -> String {
    let [code, detail, handler, ..] = event.args;
    let (number, code) = (event.number.cast_signed(), (code as u32).cast_signed());
    let name = match SIGNALS.get((event.number as usize).wrapping_sub(1)) {
        Some(name) => format!("SIG{name}"),
        None => format!("signal {number}"),
    };
    let (pid, at) = (detail as u32, place(task, event.ip));
    let cause = match (number, code) {
        (_, libc::SI_USER | libc::SI_QUEUE | libc::SI_TKILL) => format!(" from {pid}"),
        (libc::SIGCHLD, libc::CLD_EXITED..=libc::CLD_CONTINUED) => format!(" from {pid}"),
        (libc::SIGSEGV | libc::SIGBUS, 1..libc::SI_KERNEL) => format!(" for {detail:#x} at {at}"),
        (libc::SIGSEGV | libc::SIGBUS | libc::SIGILL | libc::SIGFPE | libc::SIGTRAP, 1..) => {
            format!(" at {at}")
        }
        _ => String::new(),
    };
    let action = match handler as usize {
        libc::SIG_DFL => "default action".to_owned(),
        libc::SIG_IGN => "ignored".to_owned(),
        _ => format!("handler {}", place(task, handler)),
    };
    format!("--- {name}{cause} (code {code}, {action})")
}

pub fn fault(task: &Task, event: &Event) -> String {
    let name = match event.number {
        0 => "divide error".to_owned(),
        1 => "debug trap".to_owned(),
        3 => "breakpoint".to_owned(),
        6 => "invalid opcode".to_owned(),
        12 => "stack fault".to_owned(),
        13 => "general protection fault".to_owned(),
        16 | 19 => "floating-point error".to_owned(),
        17 => "alignment check".to_owned(),
        vector => format!("exception {vector}"),
    };
    let (at, code) = (place(task, event.ip), event.args[0]);
    format!("--- {name} at {at} (error code {code:#x})")
}

/// `strings` has the text that each register points to.
pub fn hit(probe: &Probe, event: &Event, strings: &[Option<Value>; 6]) -> String {
    let args = event.args.iter().zip(strings).map(|it| match it {
        (register, Some(text)) => format!("{register:#x} {text}"),
        (register, None) => format!("{register:#x}"),
    });
    let args = commas(&Vec::from_iter(args));
    format!("probe {}({args})", Escaped(&probe.to_string()))
}

/// In the form that `--probe` takes.
fn place(task: &Task, address: u64) -> String {
    match task.mapped_at(address) {
        Some((file, offset)) => format!("{}:{offset:#x}", show_path(&file)),
        None => format!("{address:#x}"),
    }
}
