//! `vmpl doctor` in a guest: says what works here, and what to do about the rest.
//!
//! A check is a function that returns a `Finding`, listed in [`guest`] or [`hardware`].

mod experiments;
mod guest;
mod hardware;
mod self_test;

use vmpl_command::doctor::{Args, Report};

pub use experiments::Experiment;

pub fn main(args: &Args) -> u8 {
    let mut report = Report::new(args.json);
    guest::examine(&mut report);
    hardware::examine(&mut report, args.digest);
    report.finish()
}
