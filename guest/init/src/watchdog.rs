//! Finds out whether a file server has stalled.
//!
//! A task that waits for one takes no signal, not even SIGKILL. To the host, that looks like a
//! command which ignores the signal.

use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, anyhow};
use vmpl_wire::ANSWER_LIMIT;

/// Asks the server of each share once. A server takes one request at a time, so to go on asking
/// would take a later large `fsync` for a stall.
pub fn check(shares: &[PathBuf]) -> Result<()> {
    for share in shares {
        let (answer, answered) = mpsc::channel();
        let path = share.clone();
        // Linux caches no answer to this call. An error is an answer too.
        thread::spawn(move || answer.send(rustix::fs::statfs(path).is_ok()));
        answered.recv_timeout(ANSWER_LIMIT).map_err(|_| {
            anyhow!(
                "the file server of {} has stopped answering",
                share.display()
            )
        })?;
    }
    Ok(())
}
