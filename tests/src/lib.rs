//! The harness for tests that boot the guest.
//!
//! A test is a `fn(&Test)` that panics to fail, and so does every helper here. Tests run
//! side by side, and most take a shared guest, which boots when the first of them needs it.

pub mod audit;
pub mod census;
mod cores;
mod counters;
mod extent;
mod guest;
mod machine;
pub mod process;
mod runner;
mod test;
pub mod wire;
mod worker;

pub use counters::Counters;
pub use extent::{amount, is_long, slowdown, variants};
pub use guest::{Guest, Job};
pub use libtest_mimic::Trial;
pub use process::Output;
pub use runner::{main, main_with, trial};
pub use test::{Link, Test, wait_until};
pub use worker::Worker;

/// Lists test functions as trials named `module::function`. Those after `; long:` are further
/// variants of what the others test, and only the long run has them.
#[macro_export]
macro_rules! trials {
    ($($test:ident),* $(,)?) => {{
        let module = module_path!().split_once("::").map_or("", |(_crate, rest)| rest);
        vec![$($crate::trial(format!("{module}::{}", stringify!($test)), $test)),*]
    }};
    ($($test:ident),*; long: $($variant:ident),* $(,)?) => {
        $crate::amount($crate::trials![$($test),*], $crate::trials![$($test,)* $($variant),*])
    };
}

/// The option with which `unshare` makes a mount namespace, for root or for another user.
pub fn private_mounts() -> &'static str {
    match rustix::process::geteuid().is_root() {
        true => "-m",
        false => "-rm",
    }
}

/// What `vmpl` says as a program starts.
pub const EMULATED: &str =
    "vmpl: this SEV-SNP machine is emulated, and gives no confidentiality from its host\n";

/// Among a guest's options, asks for [`Guest::trace`].
pub const TRACED: &str = "--machine=trace";

/// The section of a policy that turns every fast path on.
pub const FAST_PATHS: &str = "[speed]\nhotcalls = true\nmemory_pool = '2MiB'\n";
/// For a count of round trips that does not depend on whether a vCPU is spare.
pub const NO_HOTCALLS: &str = "[speed]\nhotcalls = false\n";

/// A guest gets the toolchains on its caller's `PATH`, and no test may depend on those.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
