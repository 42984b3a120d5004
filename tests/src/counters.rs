//! What the emulator itself counted: a measure that does not depend on the stack.

use std::fs;
use std::path::Path;

use serde::Deserialize;

use crate::wait_until;

/// One sample of `--counters`. Arrays are indexed by VMPL.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub struct Counters {
    pub entries: [u64; 4],
    pub rmp_faults: [u64; 4],
    /// SYSCALL instructions run at CPL3.
    pub syscalls: [u64; 4],
    pub granted_pages: [u64; 4],
    pub granted_peak: [u64; 4],
    pub exits: [u64; 4],
    /// Entries that the level's timer ended.
    pub slices: [u64; 4],
    /// Expiries of that timer.
    pub ticks: [u64; 4],
    pub rmpadjust: u64,
}

impl Counters {
    /// How often `vmpl` has left for a reason of its own, and not because its time slice was over.
    pub fn round_trips(&self, vmpl: usize) -> u64 {
        self.entries[vmpl] - self.slices[vmpl]
    }

    /// Reads a file that `--counters` wrote.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        let text = fs::read_to_string(path).unwrap_or_else(|e| panic!("{}: {e}", path.display()));
        serde_json::from_str(&text).unwrap_or_else(|e| panic!("{}: {e}\n{text}", path.display()))
    }
}

/// Waits until a file that the emulator keeps rewriting describes a moment after this call.
#[track_caller]
pub(crate) fn wait_for_fresh(path: &Path) {
    let stamp = || fs::metadata(path).and_then(|file| file.modified()).ok();
    // The first new version may hold numbers that were taken before the call.
    for _ in 0..2 {
        let before = stamp();
        wait_until(&format!("the emulator rewrites {}", path.display()), || {
            stamp() != before
        });
    }
}
