//! Foretells what `[net]` says to a use of a socket, and which entry would allow it. Nothing is enforced here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{IpAddr, SocketAddr};

use vmpl_policy::{Endpoint, Host, Net, Protocol, real_address};
use vmpl_wire::learned::{Entry, Key, Widened};

use super::dns;
use crate::uses::{Peer, Use};

const PORT_RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";

/// Whether `net` lets a program look `name` up.
pub(super) fn resolves(net: &Net, name: &str, servers: &[IpAddr]) -> bool {
    let reaches = |&it| net.reaches(Protocol::Udp, SocketAddr::new(it, dns::PORT), |_, _| false);
    let names = net.names();
    names.contains(name) || names.is_empty() && servers.iter().any(reaches)
}

/// What has happened in the run that a verdict or a remedy depends on.
#[derive(Default)]
pub struct History {
    /// The listed names that have led to each address.
    names: BTreeMap<IpAddr, BTreeSet<String>>,
    /// Read when first needed.
    servers: std::cell::OnceCell<Vec<IpAddr>>,
    /// Linux has picked a port for the program, and will pick another next time.
    pub has_picked_port: bool,
}

impl History {
    pub fn note(&mut self, name: String, address: IpAddr) {
        self.names.entry(address).or_default().insert(name);
    }

    fn servers(&self) -> &[IpAddr] {
        self.servers.get_or_init(|| dns::Settings::read().servers)
    }

    /// `None` if `net` allows it, or if it is no use of TCP or UDP.
    pub fn lacks(&self, net: &Net, used: &Use) -> Option<Entry> {
        let all_udp = || Entry::exact(Key::Connect, "udp");
        match *used {
            // Nothing listens there, and no policy can name it.
            Use::Connect(Peer { port: 0, .. }) => None,
            Use::Connect(peer) => self.peer(net, Protocol::Tcp, peer),
            Use::Bind(port) => self.bound(net, Protocol::Tcp, port),
            Use::Udp(_) | Use::UdpBind(_) if !net.allows_udp() => Some(all_udp()),
            Use::Udp(Peer { port: 0, .. }) => None,
            Use::Udp(peer) => self.peer(net, Protocol::Udp, peer),
            Use::UdpBind(port) => self.bound(net, Protocol::Udp, port),
            Use::Name(ref name) if !resolves(net, name, self.servers()) => {
                Some(Entry::exact(Key::Connect, format!("tcp:{name}:PORT")))
            }
            _ => None,
        }
    }

    fn bound(&self, net: &Net, protocol: Protocol, port: u16) -> Option<Entry> {
        (!net.binds(protocol, port)).then(|| self.entry(Key::Listen, protocol, Host::Any, port))
    }

    fn peer(&self, net: &Net, protocol: Protocol, peer: Peer) -> Option<Entry> {
        let address = real_address(peer.address?);
        let names = self.names.get(&address);
        let is_query = || {
            (protocol, peer.port) == (Protocol::Udp, dns::PORT)
                && !net.names().is_empty()
                && self.servers().contains(&address)
        };
        let leads_to = |name: &str, _| names.is_some_and(|it| it.contains(name));
        if net.reaches(protocol, SocketAddr::new(address, peer.port), leads_to) || is_query() {
            return None;
        }
        // Whoever names hosts does not want a port opened on all of them.
        let host = match names.and_then(BTreeSet::first) {
            _ if !net.has_hosts() => Host::Any,
            Some(name) => Host::Name(name.clone()),
            None => Host::Network(address.into()),
        };
        Some(self.entry(Key::Connect, protocol, host, peer.port))
    }

    fn entry(&self, key: Key, protocol: Protocol, host: Host, port: u16) -> Entry {
        let picked = self.has_picked_port.then(picked_ports).flatten();
        let picked = picked.filter(|&(first, last)| (first..=last).contains(&port));
        let (first, last) = picked.unwrap_or((port, port));
        let text = Endpoint {
            protocol,
            host,
            ports: first..=last,
        }
        .to_string();
        Entry {
            widened: picked.map(|_| Widened::NameVaries),
            ..Entry::exact(key, text)
        }
    }
}

pub fn picked_ports() -> Option<(u16, u16)> {
    let text = fs::read_to_string(PORT_RANGE).ok()?;
    let mut ports = text.split_whitespace().map(|port| port.parse().ok());
    ports.next()?.zip(ports.next()?)
}
