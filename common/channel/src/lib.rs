//! How an owner or a caller talks to an attested enclave, past Linux and the network. `docs/channel.md` has the
//! protocol.
//!
//! The kernel's side is [`Keys`], and the other side is [`visitor`]. Neither does any I/O, or has a source of
//! random bytes of its own.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod keys;
mod messages;
mod noise;
pub mod tunnel;
pub mod visitor;

pub use keys::{Greeting, Keys};
pub use messages::*;
pub use noise::{MAX_FRAME, MAX_PLAIN, PREFIX, Session, frame_len, has_small_order, public_key};

/// The peer has not sent what the protocol asks for, or somebody has changed it. The visit is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a message is not authentic, or is malformed")]
pub struct Broken;
