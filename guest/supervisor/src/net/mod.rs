//! The part of `[net]` that Landlock cannot judge: addresses, names and UDP's ports.
//!
//! The module judges addresses. A name stands for those that the [`resolver`] has found for it.

mod dns;
pub mod resolver;
pub mod verdicts;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use vmpl_abi::rules::{
    PEER_TCP, PEER_UDP, PEER_UDP_BIND, PeerRule, RESTRICT_IMAGE_PEERS, RESTRICT_PEERS,
};
use vmpl_device::Sandbox;
use vmpl_policy::{Endpoint, Host, Net, Policy, Protocol};

const ALL_PORTS: RangeInclusive<u16> = 0..=u16::MAX;

/// A `[net]` that the module enforces: the image's, or the sandbox's own.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    net: &'a Net,
    /// Its `RESTRICT_*` bit.
    bit: u32,
}

/// The image's policy is always enforced.
pub fn layers(policy: &Policy, is_enforced: bool) -> Vec<Layer<'_>> {
    let own = (Some(policy).filter(|_| is_enforced), RESTRICT_PEERS);
    let both = [(policy.image(), RESTRICT_IMAGE_PEERS), own].into_iter();
    let layers = both.filter_map(|(policy, bit)| {
        Some(Layer {
            net: policy?.net.as_ref()?,
            bit,
        })
    });
    layers.filter(|it| it.net.judges_peers()).collect()
}

impl Layer<'_> {
    /// Gives the module all but what the names stand for.
    pub fn enforce(self, sandbox: &Sandbox) -> io::Result<()> {
        sandbox.device.restrict(sandbox.ticket, self.bit)?;
        let add = |kind, ports: &RangeInclusive<u16>, network| {
            add_rule(sandbox, self.bit, kind, network, ports)
        };
        let everywhere = |kind, ports| {
            add(kind, ports, (Ipv4Addr::UNSPECIFIED.into(), 0))?;
            add(kind, ports, (Ipv6Addr::UNSPECIFIED.into(), 0))
        };
        for entry in &self.net.connect.listed {
            match &entry.host {
                Host::Any => everywhere(kind_of(entry), &entry.ports)?,
                Host::Network(it) => {
                    add(kind_of(entry), &entry.ports, (it.addr(), it.prefix_len()))?
                }
                Host::Name(_) => {}
            }
        }
        let mut bound = Vec::from_iter(self.net.listen.ports(Protocol::Udp));
        if self.net.connect.any {
            everywhere(PEER_TCP, &ALL_PORTS)?;
        }
        if self.net.allows_all_udp() {
            everywhere(PEER_UDP, &ALL_PORTS)?;
            bound.push(ALL_PORTS);
        }
        let nowhere = (Ipv6Addr::UNSPECIFIED.into(), 0);
        bound
            .iter()
            .try_for_each(|ports| add(PEER_UDP_BIND, ports, nowhere))
    }

    /// Lets the entries for `name` apply to `address`.
    fn admit(self, sandbox: &Sandbox, name: &str, address: IpAddr) -> io::Result<()> {
        let entries = self.net.connect.listed.iter();
        let mut entries =
            entries.filter(|it| matches!(&it.host, Host::Name(listed) if listed == name));
        entries
            .try_for_each(|it| add_rule(sandbox, self.bit, kind_of(it), host(address), &it.ports))
    }
}

fn kind_of(entry: &Endpoint) -> u8 {
    match entry.protocol {
        Protocol::Tcp => PEER_TCP,
        Protocol::Udp => PEER_UDP,
    }
}

/// An address and the length of its prefix.
type Network = (IpAddr, u8);

fn host(address: IpAddr) -> Network {
    (address, if address.is_ipv4() { 32 } else { 128 })
}

fn add_rule(
    sandbox: &Sandbox,
    layer: u32,
    kind: u8,
    (address, prefix): Network,
    ports: &RangeInclusive<u16>,
) -> io::Result<()> {
    let (address, prefix) = match address {
        IpAddr::V4(address) => (address.to_ipv6_mapped(), prefix + 96),
        IpAddr::V6(address) => (address, prefix),
    };
    sandbox.device.add_peer_rule(PeerRule {
        ticket: sandbox.ticket,
        address: address.octets(),
        first_port: *ports.start(),
        last_port: *ports.end(),
        prefix,
        kind,
        layer: layer as u16,
    })
}
