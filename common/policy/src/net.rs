//! The `[net]` section.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use crate::endpoint::{Endpoint, Host, Protocol};
use crate::error::quote;
use crate::value::{Result, Value};

const FORMS: &str =
    r#""tcp:PORT", "tcp:HOST:PORT", the same with "udp", or "udp", "unix" or "any""#;
/// Where the module judges them, it goes through all for each connection and datagram.
const MAX_ENTRIES: usize = 1024;
/// The supervisor looks each up at the launch.
const MAX_NAMES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Net {
    pub connect: Endpoints,
    pub listen: Endpoints,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Endpoints {
    pub listed: Vec<Endpoint>,
    /// All of UDP, in both directions.
    pub udp: bool,
    pub unix: bool,
    /// Everything, whatever the other fields say.
    pub any: bool,
}

impl Net {
    pub(crate) fn accepts(&self) -> bool {
        self.listen.any || self.listen.unix || self.listen.ports(Protocol::Tcp).next().is_some()
    }

    fn either(&self, has: fn(&Endpoints) -> bool) -> bool {
        [&self.connect, &self.listen]
            .into_iter()
            .any(|list| list.any || has(list))
    }

    pub fn allows_all_udp(&self) -> bool {
        self.either(|list| list.udp)
    }

    /// Whether a UDP socket is of any use, if only to look a name up.
    pub fn allows_udp(&self) -> bool {
        self.either(|list| list.udp || list.ports(Protocol::Udp).next().is_some())
            || !self.names().is_empty()
    }

    pub(crate) fn allows_unix(&self) -> bool {
        self.either(|list| list.unix)
    }

    /// Whether a socket of another kind could do nothing that the lists forbid.
    pub fn allows_any_socket(&self) -> bool {
        self.connect.any && (self.listen.any || !self.accepts())
    }

    pub fn has_hosts(&self) -> bool {
        !self.connect.any && self.connect.listed.iter().any(|it| it.host != Host::Any)
    }

    /// Whether there is more to judge than TCP's ports, which is all that Landlock can.
    pub fn judges_peers(&self) -> bool {
        self.has_hosts() || self.allows_udp() && !self.allows_all_udp()
    }

    /// If there are any, no other name resolves.
    pub fn names(&self) -> BTreeSet<&str> {
        let listed = self.connect.listed.iter().filter(|_| !self.connect.any);
        let names = listed.filter_map(|endpoint| match &endpoint.host {
            Host::Name(name) => Some(name.as_str()),
            _ => None,
        });
        names.collect()
    }

    /// `leads_to` says whether a name has resolved to an address.
    pub fn reaches(
        &self,
        protocol: Protocol,
        peer: SocketAddr,
        leads_to: impl Fn(&str, IpAddr) -> bool,
    ) -> bool {
        let address = real_address(peer.ip());
        let fits = |it: &Endpoint| {
            (it.protocol == protocol && it.ports.contains(&peer.port()))
                && match &it.host {
                    Host::Any => true,
                    Host::Network(network) => network.contains(&address),
                    Host::Name(name) => leads_to(name, address),
                }
        };
        self.connect.any
            || protocol == Protocol::Udp && self.allows_all_udp()
            || self.connect.listed.iter().any(fits)
    }

    pub fn binds(&self, protocol: Protocol, port: u16) -> bool {
        self.listen.any
            || self.listen.ports(protocol).any(|it| it.contains(&port))
            || protocol == Protocol::Udp
                && (self.allows_all_udp() || port == 0 && self.allows_udp())
    }
}

/// Where Linux goes when it is given `address`.
pub fn real_address(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    }
}

impl Endpoints {
    /// On any of the hosts.
    pub fn ports(&self, protocol: Protocol) -> impl Iterator<Item = RangeInclusive<u16>> {
        let listed = self.listed.iter().filter(move |it| it.protocol == protocol);
        listed.map(|it| it.ports.clone())
    }

    /// As a policy writes them, without the quotes.
    pub fn entries(&self) -> impl Iterator<Item = String> {
        let words = [("udp", self.udp), ("unix", self.unix), ("any", self.any)];
        let words = words.into_iter().filter(|w| w.1).map(|w| w.0.to_owned());
        self.listed.iter().map(Endpoint::to_string).chain(words)
    }
}

pub(crate) fn section(section: Value) -> Result<Net> {
    let [connect, listen] = section.table()?.fields("in [net]", ["connect", "listen"])?;
    let net = Net {
        connect: endpoints(connect, false)?,
        listen: endpoints(listen, true)?,
    };
    if net.judges_peers() && net.connect.listed.len() + net.listen.listed.len() > MAX_ENTRIES {
        return Err(section.mistake(format!(
            "with hosts or UDP's ports, [net] can have at most {MAX_ENTRIES} entries; join them into networks and ranges"
        )));
    }
    if net.names().len() > MAX_NAMES {
        return Err(section.mistake(format!("[net] can have at most {MAX_NAMES} names")));
    }
    Ok(net)
}

fn endpoints(list: Option<Value>, listens: bool) -> Result<Endpoints> {
    let mut endpoints = Endpoints::default();
    let Some(list) = list else {
        return Ok(endpoints);
    };
    for item in list.list("a list like [\"tcp:443\", \"udp\"]")? {
        let written = item.string().ok_or_else(|| item.expected(FORMS))?;
        let text = written.trim().to_ascii_lowercase();
        let refuse = |why: &str| item.mistake(format!("{} {why}", quote(written)));
        let mut add = |protocol, rest| match Endpoint::parse(protocol, rest, u16::from(!listens)) {
            Ok(endpoint) if listens && endpoint.host != Host::Any => Err(refuse(
                "cannot be enforced: `listen` judges only the port, so leave the host out",
            )),
            Ok(endpoint) => {
                endpoints.listed.push(endpoint);
                Ok(())
            }
            Err(why) => Err(refuse(&why)),
        };
        match text.split_once(':').unwrap_or((&text, "")) {
            _ if text == "udp" => endpoints.udp = true,
            _ if text == "unix" => endpoints.unix = true,
            _ if text == "any" => endpoints.any = true,
            ("tcp", rest) => add(Protocol::Tcp, rest)?,
            ("udp", rest) => add(Protocol::Udp, rest)?,
            ("unix", _) => {
                return Err(refuse(
                    "cannot be enforced: a socket's path is not judged; \"unix\" allows all",
                ));
            }
            _ if text.contains(['.', ':']) || text == "localhost" => {
                return Err(refuse(
                    "needs a protocol, a host and a port, as in \"tcp:example.org:443\"",
                ));
            }
            _ => return Err(item.expected(FORMS)),
        }
    }
    Ok(endpoints)
}
