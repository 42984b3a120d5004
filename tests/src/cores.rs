//! Deals the host's cores out to the tests. More guests than cores would only spin on each other.

use std::sync::{Condvar, LazyLock, Mutex, PoisonError};

/// Each guest may take 2 GiB.
const MAX_GUESTS: usize = 4;

/// A guest seldom keeps both its vCPUs busy, so a test needs one core.
pub(crate) static COUNT: LazyLock<usize> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    cores.min(MAX_GUESTS)
});

static TAKEN: Mutex<usize> = Mutex::new(0);
static RETURNED: Condvar = Condvar::new();
/// Held while waiting, so that a test that wants every core is not overtaken for ever.
static QUEUE: Mutex<()> = Mutex::new(());

/// Some cores, until it is dropped.
pub(crate) struct Cores(usize);

impl Cores {
    pub fn take(count: usize) -> Self {
        let _first = QUEUE.lock().unwrap_or_else(PoisonError::into_inner);
        let taken = TAKEN.lock().expect("nothing panics under this lock");
        let taken = RETURNED.wait_while(taken, |taken| *taken + count > *COUNT);
        *taken.expect("nothing panics under this lock") += count;
        Self(count)
    }
}

impl Drop for Cores {
    fn drop(&mut self) {
        *TAKEN.lock().expect("nothing panics under this lock") -= self.0;
        RETURNED.notify_all();
    }
}
