//! Guests that stay: a [`daemon`] owns each machine, and every run is a [`client`] of it.
//!
//! A client serves its run as it would a guest of its own, with the caller's streams, files and signals.
//! The daemon only joins its socket to a channel. The two find each other in the [`registry`].

mod client;
mod daemon;
mod listing;
mod losses;
mod protocol;
mod registry;
mod resident;
mod switchboard;

pub use client::{run, stop};
pub use daemon::start;
pub use listing::list;
pub use registry::Name;
pub(crate) use registry::places;
