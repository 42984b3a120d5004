//! How `libvmpl.so` gets a sandbox.
//!
//! It starts the supervisor with a pidfd of its own process as standard input, sends [`Supervise`],
//! and reads one [`Answer`] from the standard output.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use vmpl_abi::device::Ticket;
use vmpl_confine::Restrictions;

/// The paths are as the program gave them.
#[derive(Serialize, Deserialize)]
pub struct Supervise {
    pub policy: Option<OsString>,
    pub log: Option<OsString>,
    pub report: Option<OsString>,
}

impl crate::Request for Supervise {
    const SUBCOMMAND: &str = "supervise";
}

/// Tells the library's process that its time is up. It is ignored unless there is a handler, so it
/// harms no process that has not entered, or that has become another program.
pub const TIME_IS_UP: i32 = libc::SIGURG;

/// The error is an errno, and the supervisor has said why on stderr.
pub type Answer = Result<Handover, i32>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Handover {
    #[serde(with = "TicketFields")]
    pub ticket: Ticket,
    pub execute_only: bool,
    /// The policy neither denies nor records `close`.
    pub may_close: bool,
    /// Under a time limit, the process that will send [`TIME_IS_UP`].
    pub timekeeper: Option<i32>,
    pub restrictions: Restrictions,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Ticket")]
struct TicketFields {
    sandbox: u64,
    secret: u64,
}
