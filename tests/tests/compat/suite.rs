//! What there is to run.

use std::time::Duration;

use crate::cases::Format;

pub struct Suite {
    /// Begins the names of its programs' trials.
    pub name: &'static str,
    /// Its row in the table.
    pub title: &'static str,
    /// Fewer passes than this unconfined mean that the suite is broken, and proves nothing.
    pub floor: usize,
    /// The same for the quick slice.
    pub quick_floor: usize,
    /// The share of those that must pass confined, whatever differences are expected.
    pub least_percent: usize,
    pub programs: Vec<Program>,
}

pub struct Program {
    pub name: String,
    /// For the shell, but one simple command, since `vmpl run --` goes before it.
    pub command: String,
    pub format: Format,
    /// Several times what it should take.
    pub limit: Duration,
    /// Written to the working directory first.
    pub files: Vec<(&'static str, &'static str)>,
    /// A script that runs first, unconfined on both sides.
    pub prepare: String,
    /// It needs calls that the built-in policy denies, and so gets all that the guards permit.
    pub all_calls: bool,
    /// It runs as `nobody` on both sides, not as root.
    pub as_nobody: bool,
    /// It is confined a second time, with the code protection that a user gets by default or, in an
    /// enclave, in the private `/tmp`.
    pub also_by_default: bool,
    /// It is in the slice that `cargo xtask test` runs.
    pub quick: bool,
}

impl Program {
    pub fn new(name: impl Into<String>, command: impl Into<String>, format: Format) -> Self {
        Self {
            name: name.into(),
            command: command.into(),
            format,
            limit: Duration::from_secs(400),
            files: Vec::new(),
            prepare: String::new(),
            all_calls: false,
            as_nobody: false,
            also_by_default: false,
            quick: false,
        }
    }
}
