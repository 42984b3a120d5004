//! An entry of `[net]` that has ports: `PROTOCOL:PORTS` or `PROTOCOL:HOST:PORTS`.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Any,
    /// An IPv4 network is never written as a mapped one.
    Network(IpNet),
    /// In lower case, without a final dot.
    Name(String),
}

/// Displays as a policy writes it, without the quotes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub protocol: Protocol,
    pub host: Host,
    /// In `listen`, 0 stands for one that Linux picks.
    pub ports: RangeInclusive<u16>,
}

impl Display for Endpoint {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.protocol.name())?;
        match &self.host {
            Host::Any => {}
            Host::Name(name) => write!(f, "{name}:")?,
            Host::Network(network) => {
                let text = match network.prefix_len() == network.max_prefix_len() {
                    true => network.addr().to_string(),
                    false => network.to_string(),
                };
                match network {
                    IpNet::V4(_) => write!(f, "{text}:")?,
                    IpNet::V6(_) => write!(f, "[{text}]:")?,
                }
            }
        }
        match self.ports.clone().into_inner() {
            (first, last) if first == last => write!(f, "{first}"),
            (first, last) => write!(f, "{first}-{last}"),
        }
    }
}

impl Endpoint {
    /// `text` is what follows the protocol, in lower case. An error completes a sentence about it.
    pub(crate) fn parse(protocol: Protocol, text: &str, lowest_port: u16) -> Result<Self, String> {
        let (host, ports) = text.rsplit_once(':').unwrap_or(("*", text));
        let (host, name) = (host.trim(), protocol.name());
        let is_numeric = |c: char| c.is_ascii_digit() || matches!(c, '-' | ' ');
        if matches!(ports.trim(), "" | "*") {
            return Err(format!("needs ports; \"{name}:1-65535\" has all"));
        }
        if !ports.chars().all(is_numeric) {
            return Err(format!(
                "needs a port's number at its end, as in \"{name}:443\" or \"{name}:example.org:443\""
            ));
        }
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        let range = first.trim().parse().ok().zip(last.trim().parse().ok());
        let range = range.filter(|&(first, last)| lowest_port <= first && first <= last);
        let host = Host::parse(host)?;
        let (first, last) = range
            .ok_or_else(|| format!("needs a port from {lowest_port} to 65535, or two that rise"))?;
        Ok(Self {
            protocol,
            host,
            ports: first..=last,
        })
    }
}

impl Host {
    fn parse(text: &str) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self::Any);
        }
        if text.starts_with("//") {
            return Err("is a URL; leave out the slashes".into());
        }
        if text.contains(':') && !text.contains(['[', '/']) {
            return Err("needs brackets around an IPv6 address, as in \"tcp:[::1]:80\"".into());
        }
        let last_label = text.trim_end_matches('.').rsplit('.').next();
        let is_number = last_label.is_some_and(|it| it.bytes().all(|byte| byte.is_ascii_digit()));
        match is_number || text.contains(['[', '/']) {
            true => network(&text.replace(['[', ']'], "")).map(Self::Network),
            false => name(text).map(Self::Name),
        }
    }
}

fn network(text: &str) -> Result<IpNet, String> {
    const EXPECTED: &str =
        "needs an address such as 192.0.2.7 or [2001:db8::7], or a network such as 192.0.2.0/24";
    let (address, prefix) = text.split_once('/').unzip();
    // Unlike the network's own parser, this one refuses leading zeros, which libc takes for octal.
    let address: IpAddr = address.unwrap_or(text).parse().or(Err(EXPECTED))?;
    let mut network = match prefix {
        Some(prefix) => IpNet::new(address, prefix.parse().or(Err(EXPECTED))?).or(Err(EXPECTED))?,
        None => address.into(),
    };
    if network.trunc() != network {
        let (whole, one) = (network.trunc(), network.addr());
        return Err(format!(
            "has bits beyond its prefix; write {whole} for the network, or {one} for the host"
        ));
    }
    if address != address.to_canonical() {
        let prefix = network.prefix_len() - (Ipv6Addr::BITS - u32::BITS) as u8;
        network = IpNet::new_assert(address.to_canonical(), prefix);
    }
    if network.addr().is_unspecified() && network.prefix_len() == network.max_prefix_len() {
        return Err("names no peer; for every host, leave the address out".into());
    }
    Ok(network)
}

fn name(text: &str) -> Result<String, String> {
    const MAX_NAME: usize = 253;
    const MAX_LABEL: usize = 63;
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    let is_label = |it: &str| (1..=MAX_LABEL).contains(&it.len()) && it.bytes().all(is_plain);
    Err(if name.contains('*') {
        "cannot have a wildcard, since the program could spell out data in a name; list each name"
    } else if !name.is_ascii() {
        "needs the name as DNS has it, in the form that begins with xn--"
    } else if name.len() > MAX_NAME || !name.split('.').all(is_label) {
        "needs a host's name of letters, digits and hyphens, with dots between its parts"
    } else {
        return Ok(name.into());
    }
    .into())
}
