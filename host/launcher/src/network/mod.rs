//! The guest's way out to the network.
//!
//! QEMU's user-mode network makes the guest's connections from the host, so it reaches what only
//! the host should. The guest's card is therefore plugged into this process, which passes on only
//! the frames that the rules allow. That holds against root in the guest, needs nothing of QEMU
//! but its stock back ends, and leaves the guest with no network if this process dies.

mod advice;
mod frame;
mod relay;
pub mod routes;
pub mod rules;

use std::ffi::OsString;
use std::os::fd::RawFd;

pub use self::advice::Advice;
pub use self::relay::Relay;
use self::rules::Opening;

/// The guest's card. [`arguments`] has what it is plugged into.
pub const DEVICE: &str = "virtio-net-pci,netdev=guest,romfile=";
/// How the line ends in which QEMU remarks that the card is not on the hub. That is the point.
pub const HUB_WARNING: &str = "warning: hub 0 with no nics";

#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[group(id = "network-options")]
pub struct Options {
    /// Let the guest connect out, but not to this host or to link-local addresses
    #[arg(long)]
    pub net: bool,

    /// Also open a port of this host's loopback, or a closed address; implies --net
    ///
    /// The guest finds this host's loopback at 10.0.2.2. An address alone opens all its ports.
    #[arg(long, value_name = "PORT|ADDRESS[:PORT]")]
    net_open: Vec<Opening>,
}

impl Options {
    pub fn is_on(&self) -> bool {
        self.net || !self.net_open.is_empty()
    }

    pub(crate) fn openings(&self) -> &[Opening] {
        &self.net_open
    }

    /// How many QEMU inherits for the network.
    pub fn sockets(&self) -> RawFd {
        if self.is_on() { 2 } else { 0 }
    }
}

/// Plugs the guest's card into the first socket, and the user-mode network into the second.
/// A guest with no network has no sockets.
pub fn arguments(mut sockets: impl Iterator<Item = RawFd>) -> Vec<OsString> {
    let (Some(guest), Some(outside)) = (sockets.next(), sockets.next()) else {
        return Vec::new();
    };
    let back_ends = [
        format!("socket,id=guest,fd={guest}"),
        format!("socket,id=allowed,fd={outside}"),
        "user,id=outside,ipv6=off".into(),
        // Only a hub can join two back ends.
        "hubport,id=hub-allowed,hubid=0,netdev=allowed".into(),
        "hubport,id=hub-outside,hubid=0,netdev=outside".into(),
    ];
    let pairs = back_ends.map(|back_end| ["-netdev".into(), back_end.into()]);
    pairs.concat()
}
