//! What a client and a daemon say to each other. Each connection starts with one byte from the client.

use std::io;
use std::os::unix::net::UnixStream;

use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, geteuid};
use serde::{Deserialize, Serialize};
use vmpl_wire::Message;

use crate::boot::Setting;

/// Raise it with any change to the messages here. Those of the wire count too.
pub const VERSION: u32 = 100 * vmpl_wire::VERSION + 1;

/// The answer is an [`Admission`], and from then on the run's init speaks.
pub const RUN: u8 = b'r';
/// The answer is [`News`].
pub const ASK: u8 = b'a';
/// There is no answer. It must never change, so that any release can stop any other's guest.
pub const STOP: u8 = b's';
/// The cause that a daemon then leaves, if nothing went wrong. Nor must this change.
pub const STOPPED: &str = "it was stopped";

#[derive(Serialize, Deserialize)]
pub enum Admission {
    /// With the number of [`News::losses`] so far.
    Granted(Box<Setting>, u64),
    Refused(String),
}

#[derive(Serialize, Deserialize)]
pub struct News {
    /// It grows whenever a file server loses a write.
    pub losses: u64,
    pub last_loss: String,
    /// What the network has refused since anybody last asked.
    pub advice: Vec<String>,
}

impl Message for Admission {
    const MAX_SIZE: usize = 16 << 20;
}

impl Message for News {
    const MAX_SIZE: usize = 1 << 20;
}

/// Fails unless the other end is the same user's, even for root.
pub fn peer(socket: &UnixStream) -> io::Result<Pid> {
    let peer = socket_peercred(socket)?;
    match peer.uid == geteuid() {
        true => Ok(peer.pid),
        false => Err(io::Error::other("its socket is another user's")),
    }
}
