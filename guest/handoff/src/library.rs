//! How `libvmpl.so` gets a sandbox.
//!
//! It starts `vmpl supervise [--policy FILE] [--log FILE] [--report FILE]` with a pidfd of its own
//! process as standard input, and reads one [`Answer`] from the standard output.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use vmpl_abi::device::Ticket;

use crate::Restrictions;

pub const SUBCOMMAND: &str = "supervise";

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

/// The size comes first, since the supervisor keeps its standard output open.
pub fn send(mut to: impl Write, answer: &Answer) -> io::Result<()> {
    let bytes = postcard::to_stdvec(answer).map_err(io::Error::other)?;
    to.write_all(&bytes.len().to_ne_bytes())?;
    to.write_all(&bytes)?;
    to.flush()
}

pub fn receive(mut from: impl Read) -> io::Result<Answer> {
    let mut size = [0; size_of::<usize>()];
    from.read_exact(&mut size)?;
    let mut bytes = Vec::new();
    from.take(u64::from_ne_bytes(size))
        .read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
