//! How much a run tests, and how long it waits.
//!
//! Every feature has a test in the usual run. The long run adds further variants of them: more
//! ways in, more programs, odd machines, more rounds.

use std::env;
use std::time::Duration;

/// Whether this is `cargo xtask test-long`.
pub fn is_long() -> bool {
    env::var_os("VMPL_TEST_LONG").is_some()
}

/// `usual`, or in the long run `long`.
pub fn amount<T>(usual: T, long: T) -> T {
    if is_long() { long } else { usual }
}

/// The first `usual` of `all`, or in the long run all of them.
pub fn variants<I: IntoIterator>(usual: usize, all: I) -> impl Iterator<Item = I::Item> {
    all.into_iter().take(amount(usual, usize::MAX))
}

/// How many times slower than the stock kernel the guest's is expected to be.
pub fn slowdown() -> u32 {
    env::var("VMPL_TEST_SLOWDOWN").map_or(1, |text| text.parse().expect("a number"))
}

/// A time limit that was chosen for the stock kernel.
pub(crate) fn stretched(limit: Duration) -> Duration {
    limit * slowdown()
}
