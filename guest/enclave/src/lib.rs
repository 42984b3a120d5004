//! What Linux sees of an enclave: one process, whose threads are its carriers and its server.
//!
//! It stands in for the program: it takes the program's signals, stops when that stops, and ends as
//! that ends. The enclave trusts none of it.

mod carriers;
mod door;
mod launch;
mod local;
mod poller;
mod relay;
mod signals;

pub use carriers::Conclusion;
pub use door::Door;
pub use launch::{describe_process, exceptions_among, private_exceptions};
pub use local::{Entrances, carry};
pub use relay::relay;
pub use signals::{Signals, suspend};
