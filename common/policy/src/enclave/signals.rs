//! The signals that an operator may send to a bundle.

use crate::error::{advise, quote};
use crate::value::{Result, Value};

/// From signal 1 on.
#[rustfmt::skip]
const NAMES: [&str; 31] = [
    "SIGHUP", "SIGINT", "SIGQUIT", "SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL",
    "SIGUSR1", "SIGSEGV", "SIGUSR2", "SIGPIPE", "SIGALRM", "SIGTERM", "SIGSTKFLT", "SIGCHLD",
    "SIGCONT", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGURG", "SIGXCPU", "SIGXFSZ",
    "SIGVTALRM", "SIGPROF", "SIGWINCH", "SIGIO", "SIGPWR", "SIGSYS",
];

/// Of those in `set`, where bit `n - 1` stands for signal `n`.
pub fn signal_names(set: u64) -> Vec<String> {
    let name = |bit: usize| {
        let name = NAMES.get(bit).map(|&it| it.to_owned());
        name.unwrap_or_else(|| (bit + 1).to_string())
    };
    (0..64)
        .filter(|bit| set >> bit & 1 == 1)
        .map(name)
        .collect()
}

pub(super) fn read(list: Value) -> Result<u64> {
    const WANTED: &str = "a list of signals, like [\"SIGTERM\"]";
    let mut set = 0;
    for item in list.list(WANTED)? {
        let name = item.string().ok_or_else(|| item.expected(WANTED))?;
        let Some(bit) = NAMES.iter().position(|it| it.eq_ignore_ascii_case(name)) else {
            let advice = advise(name, NAMES.into_iter(), "expected one like \"SIGTERM\"");
            return Err(item.mistake(format!("unknown signal {}; {advice}", quote(name))));
        };
        if let name @ ("SIGKILL" | "SIGSTOP") = NAMES[bit] {
            return Err(item.mistake(format!(
                "{name} never reaches a program, and the operator can always stop an enclave; \
                 leave it out"
            )));
        }
        set |= 1 << bit;
    }
    Ok(set)
}
