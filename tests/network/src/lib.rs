//! Two network namespaces, a client's and a worker's, that reach only each other.
//!
//! Each has a TUN device, and threads of this process carry the IP packets between them. So both ends have Linux's
//! own TCP, and a delay needs no netem. Only descriptors hold the namespaces: nothing outlives this process and the
//! commands that it has started in them. A user other than root needs user namespaces and access to `/dev/net/tun`.

mod interface;
mod line;
mod namespace;
mod recording;

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

pub use line::{Line, Traffic};
pub use namespace::Namespace;
pub use recording::{Recording, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Worker,
}

impl Side {
    /// From a range that is kept for documentation.
    pub const fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(198, 51, 100, 1 + self as u8)
    }
}

pub struct Network {
    pub client: Namespace,
    pub worker: Namespace,
    pub line: Line,
}

impl Network {
    /// `round_trip` is added to the time that the two ends take.
    pub fn new(round_trip: Duration) -> io::Result<Self> {
        let (client, clients_device) = Namespace::new(Side::Client, Side::Worker)?;
        let (worker, workers_device) = Namespace::new(Side::Worker, Side::Client)?;
        let line = Line::new([clients_device, workers_device])?;
        line.set_round_trip(round_trip);
        Ok(Self {
            client,
            worker,
            line,
        })
    }
}
