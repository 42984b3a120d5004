//! Serves an enclave from a spare vCPU while it moves a bundle's files in bulk.
//!
//! The kernel then needs no switch, and checks or encrypts one part while Linux moves the next.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::thread;
use std::time::{Duration, Instant};

use vmpl_outside::ring;
use vmpl_shared::Bytes;

/// It starts after so many bytes, and stops once none has moved for so long.
pub const AFTER: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_millis(5);
/// Between two looks. It leaves the vCPU to Linux's own part of the I/O.
const PAUSE: Duration = Duration::from_micros(200);

/// `serve` obeys what has come through `requests`, and returns how many bytes have moved in all.
pub fn poll(requests: &Bytes, mut serve: impl FnMut() -> u64) {
    ring::set_polled(requests, true);
    let mut progress = (serve(), Instant::now());
    while progress.1.elapsed() < PATIENCE {
        match serve() {
            moved if moved > progress.0 => progress = (moved, Instant::now()),
            _ => thread::sleep(PAUSE),
        }
    }
    // What the kernel has sent while it still relied on us is served now.
    ring::set_polled(requests, false);
    fence(SeqCst);
    serve();
}
