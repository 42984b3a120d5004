//! The connection between a worker and the machine that serves its job. `docs/channel.md` has the protocol.
//!
//! Neither side trusts the other, nor the network between them.

#![forbid(unsafe_code)]

mod connection;
pub mod gate;
mod serving;

pub use connection::{Connection, Failure, PATIENCE, keep_alive};
pub use serving::{SILENCE_LIMIT, Serving};
