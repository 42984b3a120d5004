//! What the frames carry. The order of these fields and variants is part of the protocol.

use alloc::string::String;
use alloc::vec::Vec;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Broken;

pub const MAX_SECRET: usize = 1 << 20;
/// A request starts with its length, in little-endian order.
pub const REQUEST_HEADER: usize = 4;

/// The payload of the handshake's first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Provision,
    Sealed,
    /// To a worker's Linux, which keeps the queue.
    Queue,
    /// To a worker's kernel.
    Job,
}

/// The payload of its second.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The names of the secrets, in the order in which they are to come.
    Provision {
        secrets: Vec<String>,
    },
    /// The caller's turn has come. Sizes are in bytes, and the time is in nanoseconds.
    Sealed {
        request: u32,
        reply: u32,
        time: u64,
    },
    Refused(Refusal),
    /// To the queue, or to run a job.
    Admitted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    NotOwner,
    /// It has been provisioned, or wants no secrets.
    HasSecrets,
    AwaitsSecrets,
    NotSealed,
    Busy,
    /// A worker does not list the key.
    NotListed,
}

/// The kernel's answer to the secrets. After any but the first, it waits for them again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Receipt {
    Accepted,
    /// This secret does not open its encrypted directory.
    WrongKey(String),
    /// This one is for an encrypted directory, and has under 16 bytes.
    ShortKey(String),
    Refused(Refusal),
}

impl Receipt {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(plain: &[u8]) -> Result<Self, Broken> {
        decode(plain)
    }
}

/// Reads the owner's first frame, which has a length of 32 bits for each of `count` secrets.
pub fn secret_lengths(plain: &[u8], count: usize) -> Result<Vec<usize>, Broken> {
    let (words, rest) = plain.as_chunks();
    let lengths = Vec::from_iter(words.iter().map(|&it| u32::from_le_bytes(it) as usize));
    let fits = lengths.iter().all(|&it| it <= MAX_SECRET);
    let is_sound = rest.is_empty() && lengths.len() == count && fits;
    is_sound.then_some(lengths).ok_or(Broken)
}

/// Starts a reply. In the area that follows, stdout lies at the start, and stderr at the end, in reverse order.
/// So each can grow without moving the other.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct ReplyHeader {
    /// An [`ending`].
    pub ending: u32,
    pub status: u32,
    /// Their lengths.
    pub stdout: u32,
    pub stderr: u32,
}

/// How a clone's run has ended.
pub mod ending {
    pub const OVER_TIME: u32 = 0;
    /// The status is its code.
    pub const EXITED: u32 = 1;
    /// The status is the signal.
    pub const SIGNALED: u32 = 2;
    pub const REPLY_TOO_LARGE: u32 = 3;
    pub const OUT_OF_MEMORY: u32 = 4;
    pub const KILLED_BY_POLICY: u32 = 5;
    pub const REQUEST_TOO_LARGE: u32 = 6;
    pub const FAILED: u32 = 7;
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("it is plain data")
}

pub(crate) fn decode<T: DeserializeOwned>(plain: &[u8]) -> Result<T, Broken> {
    match postcard::take_from_bytes(plain) {
        Ok((message, [])) => Ok(message),
        _ => Err(Broken),
    }
}
