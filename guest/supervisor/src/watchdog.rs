//! Holds the time limit when the supervisor cannot: the program can make it stop, or make its
//! writes block, and run on in other tasks.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use vmpl_device::Sandbox;

use super::sys;

/// The supervisor's own chance to end the sandbox.
const GRACE: Duration = Duration::from_secs(2);

pub struct Backstop {
    _cancel_on_drop: Sender<()>,
}

impl Backstop {
    /// The process may not fork afterwards, since it has a second thread.
    pub fn arm(sandbox: &Arc<Sandbox>, deadline: Instant) -> io::Result<Self> {
        let left = deadline.saturating_duration_since(Instant::now());
        sys::continue_after(left)?;
        let (cancel, cancelled) = mpsc::channel();
        let sandbox: Weak<Sandbox> = Arc::downgrade(sandbox);
        thread::Builder::new().spawn(move || {
            if cancelled.recv_timeout(left.saturating_add(GRACE)) == Err(RecvTimeoutError::Timeout)
                && let Some(sandbox) = sandbox.upgrade()
                && sandbox.end().is_err()
            {
                // The sandbox goes with us.
                std::process::abort();
            }
        })?;
        Ok(Self {
            _cancel_on_drop: cancel,
        })
    }
}
