//! Decides where each address that a worker names leads: first by `[net]`, then by `--net` and `--net-open`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, PipeWriter, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;

use anyhow::Context;
use rustix::io::{Errno, Result};
use vmpl_outside::Protocol;
use vmpl_policy::{Net, Protocol as Listed, real_address};
use vmpl_process::message::say;
use vmpl_server::{Aim, Network, Route};
use vmpl_wire::ELSEWHERE;
use vmpl_wire::slirp::{GATEWAY, GUEST, RESOLVER};

use super::loopback::Source;
use crate::network::routes::Routes;
use crate::network::rules::{self, Closed, DNS, Opening, Service};
use crate::network::{Advice, Options};

pub struct Judge {
    inside: io::Result<Source>,
    has_complained: bool,
    /// With `--net`.
    way: Option<Way>,
    /// Each must allow.
    layers: Vec<Net>,
    names: BTreeMap<String, BTreeSet<IpAddr>>,
    /// Whether a layer lists any.
    has_names: bool,
}

/// The way out of the program's loopback.
pub struct Way {
    openings: Vec<Opening>,
    routes: Routes,
    resolver: Option<Ipv4Addr>,
    advice: Advice,
    adviser: PipeWriter,
}

pub fn no_loopback(error: &io::Error) -> String {
    format!(
        "the program has no loopback, since this machine gives us no network namespace: {error}"
    )
}

impl Judge {
    pub fn new(
        inside: io::Result<Source>,
        way: Option<Way>,
        layers: Vec<Net>,
        names: BTreeMap<String, BTreeSet<IpAddr>>,
    ) -> Self {
        Self {
            inside,
            has_complained: false,
            way,
            has_names: layers.iter().any(|it| !it.names().is_empty()),
            layers,
            names,
        }
    }

    pub fn resolves_only_listed(&self) -> bool {
        self.has_names
    }

    fn require(&self, allows: impl Fn(&Net) -> bool) -> Result<()> {
        let is_allowed = self.layers.iter().all(allows);
        is_allowed.then_some(()).ok_or(Errno::ACCESS)
    }
}

fn listed(protocol: Protocol) -> Listed {
    match protocol {
        Protocol::Tcp => Listed::Tcp,
        Protocol::Udp | Protocol::UdpLite => Listed::Udp,
    }
}

impl Network for Judge {
    fn socket(&mut self, is_v6: bool, protocol: Protocol) -> Result<Option<OwnedFd>> {
        self.require(|it| protocol != Protocol::UdpLite || it.allows_any_socket())?;
        let source = self.inside.as_ref().ok();
        source.map(|it| it.socket(is_v6, protocol)).transpose()
    }

    fn may_bind(&mut self, protocol: Protocol, address: SocketAddr) -> Result<()> {
        self.require(|it| it.binds(listed(protocol), address.port()))
    }

    fn route(&mut self, aim: Aim) -> Result<Route> {
        let (address, port) = (real_address(aim.to.ip()), aim.to.port());
        // A query could spell out data, whatever else the policy allows.
        if self.has_names && (address, port) == (RESOLVER.into(), DNS) {
            return Ok(Route::Closed);
        }
        let leads_to = |name: &str, to| self.names.get(name).is_some_and(|it| it.contains(&to));
        let serves = |net: &Net, port| net.listen.ports(Listed::Udp).any(|it| it.contains(&port));
        self.require(|it| {
            it.reaches(listed(aim.protocol), aim.to, leads_to)
                || aim.answers_from.is_some_and(|port| serves(it, port))
        })?;
        Ok(match (address, &mut self.way) {
            (IpAddr::V4(address), Some(way)) if !is_own(address) => {
                way.lead(SocketAddrV4::new(address, port), aim)
            }
            // Its namespace has no route to anything else.
            _ => Route::Inside,
        })
    }

    fn miss_loopback(&mut self) {
        if let (Err(error), false) = (&self.inside, self.has_complained) {
            say(no_loopback(error));
        }
        self.has_complained = true;
    }

    fn own_address(&self) -> Ipv4Addr {
        GUEST
    }
}

fn is_own(address: Ipv4Addr) -> bool {
    address.is_loopback() || [GUEST, ELSEWHERE].contains(&address)
}

impl Way {
    pub fn open(options: &Options, adviser: PipeWriter) -> anyhow::Result<Self> {
        let settings = std::fs::read("/etc/resolv.conf").unwrap_or_default();
        Ok(Self {
            openings: options.openings().into(),
            routes: Routes::open().context("cannot learn this host's addresses, for --net")?,
            resolver: first_resolver(&String::from_utf8_lossy(&settings)),
            advice: Advice::default(),
            adviser,
        })
    }

    fn lead(&mut self, to: SocketAddrV4, aim: Aim) -> Route {
        let service = match aim.protocol {
            Protocol::Tcp => Service::Tcp(to.port()),
            Protocol::Udp => Service::Udp(to.port()),
            Protocol::UdpLite => return Route::Closed,
        };
        let is_hosts = |address| self.routes.is_hosts(address);
        match translate(&self.openings, self.resolver, *to.ip(), service, is_hosts) {
            Ok(real) => Route::Outside(SocketAddrV4::new(real, to.port())),
            Err(closed) => {
                let line = closed.advice(*to.ip(), service).filter(|_| aim.sends);
                if let Some(line) = line.and_then(|it| self.advice.note(it)) {
                    // The pipe has room for all of them.
                    let _ = self.adviser.write_all(format!("{line}\n").as_bytes());
                }
                Route::Closed
            }
        }
    }
}

/// The address by which this machine knows what the program calls `address`.
fn translate(
    openings: &[Opening],
    resolver: Option<Ipv4Addr>,
    address: Ipv4Addr,
    service: Service,
    is_hosts: impl FnOnce(Ipv4Addr) -> bool,
) -> std::result::Result<Ipv4Addr, Closed> {
    if let (RESOLVER, Service::Tcp(DNS) | Service::Udp(DNS)) = (address, service) {
        return resolver.ok_or(Closed::Alias);
    }
    rules::check_address(openings, address, service, is_hosts)?;
    Ok(match address {
        GATEWAY => Ipv4Addr::LOCALHOST,
        other => other,
    })
}

fn first_resolver(settings: &str) -> Option<Ipv4Addr> {
    let address = settings.lines().find_map(|line| {
        let mut words = line.strip_prefix("nameserver")?.split_whitespace();
        words.next()?.parse::<Ipv4Addr>().ok()
    });
    address.map(|it| match it {
        Ipv4Addr::UNSPECIFIED => Ipv4Addr::LOCALHOST,
        other => other,
    })
}

#[cfg(test)]
mod tests {
    use super::Service::{Tcp, Udp};
    use super::*;

    #[test]
    fn only_an_opening_or_the_resolver_leads_to_the_hosts_loopback() {
        let (openings, stub) = (["8080".parse().unwrap()], Ipv4Addr::new(127, 0, 0, 53));
        let lead = |address, service| translate(&openings, Some(stub), address, service, |_| false);
        assert_eq!(lead(GATEWAY, Tcp(8080)), Ok(Ipv4Addr::LOCALHOST));
        assert_eq!(lead(GATEWAY, Tcp(8081)), Err(Closed::Loopback));
        assert_eq!(lead(RESOLVER, Udp(53)), Ok(stub));
        assert_eq!(lead(RESOLVER, Udp(8080)), Err(Closed::Alias));
        // A guest may send these, which go no further than its user-mode network.
        assert_eq!(lead(GATEWAY, Udp(67)), Err(Closed::Loopback));
        assert_eq!(lead(Ipv4Addr::BROADCAST, Udp(67)), Err(Closed::Alias));
        assert!(translate(&[], None, RESOLVER, Udp(53), |_| false).is_err());
    }

    #[test]
    fn the_resolver_is_the_first_of_ipv4() {
        let text = "# nameserver 192.0.2.1\r\nnameserver ::1\r\nnameserver\t192.0.2.2 # x\r\n";
        assert_eq!(first_resolver(text), Some(Ipv4Addr::new(192, 0, 2, 2)));
        assert_eq!(first_resolver("search example.org\nnameserver\n"), None);
    }
}
