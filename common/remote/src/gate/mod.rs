//! A worker's gate: it admits the listed keys, and keeps them in a queue until an enclave is free.
//!
//! ```text
//! both:    the preamble
//! gate:    a public key, which is fresh for this connection
//! client:  the handshake, with its own key and `Purpose::Queue`
//! gate:    the answer; then a `Notice` every second, until the one that gives the turn
//! both:    the preamble again, for the enclave of this job
//! ```
//!
//! The gate is Linux's, so the client trusts it for nothing. The fresh key is for the operator's sake: with it, no
//! recorded handshake takes a place. What follows is for the enclave kernel, so neither side reads ahead.

mod client;
mod keeper;
mod queue;

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vmpl_channel::{PREFIX, frame_len};

pub use client::{GateError, wait_for_turn};
pub use keeper::{Gate, Missed, TURN_LIMIT, Turn};

/// With the visitors that are yet to be admitted, it fits the connections that a host's published port carries.
pub const MAX_QUEUE: u32 = 128;
/// How often a client that waits hears from the gate.
const NOTICE_INTERVAL: Duration = Duration::from_secs(1);
/// More than any frame of the gate has.
const MAX_BODY: usize = 256;

/// What a worker has, by its own word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub cpus: u32,
    /// In bytes.
    pub memory: u64,
}

/// The order of these variants and fields is part of the protocol.
#[derive(Debug, Serialize, Deserialize)]
enum Notice {
    /// With none ahead, the enclave is starting.
    Waiting {
        ahead: u32,
    },
    Turn(Machine),
}

fn receive_body(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut prefix = [0; PREFIX];
    stream.read_exact(&mut prefix)?;
    if frame_len(prefix) > MAX_BODY {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; frame_len(prefix)];
    stream.read_exact(&mut body).map(|()| body)
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    // Linux never cuts so few bytes short.
    const { assert!(N <= 256) };
    let (mut bytes, flags) = ([0; N], rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags))?;
    Ok(bytes)
}
