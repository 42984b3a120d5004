//! stress-ng, with its checks of results switched on.

use std::time::Duration;

use crate::cases::Format;
use crate::suite::{Program, Suite};

/// Stressor, operations, further options.
type Stressor = (&'static str, u32, &'static str);

const QUICK: &[Stressor] = &[
    ("bad-altstack", 10, ""),
    ("fork", 20, ""),
    ("futex", 200, ""),
    ("mmap", 4, "--mmap-bytes 1M"),
    ("mprotect", 200, ""),
    ("pthread", 40, "--pthread-max 8"),
    ("sigsegv", 200, ""),
    ("vm", 200, "--vm-bytes 1M"),
];

const REST: &[Stressor] = &[
    ("alarm", 40, ""),
    ("atomic", 4, ""),
    ("brk", 500, ""),
    ("chmod", 10, ""),
    ("clock", 20, ""),
    ("close", 100, ""),
    ("context", 10, ""),
    ("cpu", 20, "--cpu-method fft"),
    ("dentry", 128, "--dentries 64"),
    ("dup", 8, ""),
    ("enosys", 8, ""),
    ("epoll", 100, ""),
    ("eventfd", 500, ""),
    ("exit-group", 4, ""),
    ("fallocate", 6, "--fallocate-bytes 2M"),
    ("fault", 40, ""),
    ("fcntl", 50, ""),
    ("fifo", 400, ""),
    ("fp-error", 500, ""),
    ("get", 10, ""),
    ("getrandom", 100, ""),
    ("hdd", 100, "--hdd-bytes 2M"),
    ("icache", 2, ""),
    ("itimer", 100, "--itimer-freq 500"),
    ("kcmp", 50, ""),
    ("kill", 200, ""),
    ("longjmp", 100, ""),
    ("malloc", 500, "--malloc-max 256"),
    ("matrix", 50, "--matrix-size 32"),
    ("membarrier", 20, ""),
    ("memcpy", 4, ""),
    ("mincore", 50, ""),
    ("mq", 500, ""),
    ("mremap", 4, "--mremap-bytes 1M"),
    ("msg", 500, ""),
    ("msync", 50, "--msync-bytes 1M"),
    ("mutex", 20000, ""),
    ("pidfd", 20, ""),
    ("pipe", 1000, ""),
    ("poll", 100, ""),
    ("ptrace", 100, ""),
    ("qsort", 4, "--qsort-size 2048"),
    ("remap", 2, ""),
    ("rename", 200, ""),
    ("seal", 50, ""),
    ("sendfile", 20, ""),
    ("shm", 4, "--shm-bytes 1M --shm-objs 2"),
    ("sigabrt", 10, ""),
    ("sigfpe", 200, ""),
    ("signest", 200, ""),
    ("sigpending", 200, ""),
    ("sigq", 300, ""),
    ("sigsuspend", 200, ""),
    ("sigtrap", 200, ""),
    ("sock", 2, ""),
    ("splice", 200, ""),
    ("switch", 1000, ""),
    ("timer", 200, "--timer-freq 500"),
    ("timerfd", 200, "--timerfd-freq 500"),
    ("tlb-shootdown", 2, ""),
    ("udp", 500, ""),
    ("usersyscall", 200, ""),
    ("vecmath", 20, ""),
    ("vfork", 20, ""),
    ("vm-rw", 10, "--vm-rw-bytes 1M"),
    ("vm-segv", 6, ""),
    ("zombie", 20, "--zombie-max 16"),
];

pub fn suite() -> Suite {
    let quick = QUICK.iter().map(|stressor| program(stressor, true));
    let rest = REST.iter().map(|stressor| program(stressor, false));
    Suite {
        name: "stress",
        title: "stress-ng",
        floor: 70,
        quick_floor: QUICK.len(),
        least_percent: 0,
        programs: quick.chain(rest).collect(),
    }
}

fn program(&(name, operations, options): &Stressor, quick: bool) -> Program {
    // One for each vCPU. But a second chmod waits in vain for a file if the first has finished.
    let instances = if name == "chmod" { 1 } else { 2 };
    // With no time limit of its own, a stressor that is stuck fails.
    let command = format!(
        "stress-ng --verify --metrics-brief --{name} {instances} --{name}-ops {operations} {options}"
    );
    Program {
        limit: Duration::from_secs(60),
        quick,
        ..Program::new(name, command, Format::Stressor(name))
    }
}
