//! Which addresses and ports the guest may reach.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU16;
use std::str::FromStr;

use vmpl_wire::slirp::{GATEWAY, NETMASK, RESOLVER};

pub const DNS: u16 = 53;
const DHCP: u16 = 67;
/// Where Azure, Alibaba and Oracle serve a machine's metadata outside the link-local range.
const METADATA: [Ipv4Addr; 3] = [
    Ipv4Addr::new(168, 63, 129, 16),
    Ipv4Addr::new(100, 100, 100, 200),
    Ipv4Addr::new(192, 0, 0, 192),
];

/// What a packet is for, at its destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    Tcp(u16),
    Udp(u16),
    Icmp,
    /// A later fragment of TCP or UDP. It names no port, and is of no use without the first.
    Fragment,
}

impl Service {
    fn port(self) -> Option<u16> {
        match self {
            Self::Tcp(port) | Self::Udp(port) => Some(port),
            Self::Icmp | Self::Fragment => None,
        }
    }
}

/// An exception that the user asked for, by the address that the guest uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Opening {
    address: Ipv4Addr,
    /// `None` stands for all.
    port: Option<u16>,
}

impl Opening {
    fn admits(self, address: Ipv4Addr, service: Service) -> bool {
        self.address == address
            && (self.port.is_none() || self.port == service.port() || service == Service::Fragment)
    }
}

impl FromStr for Opening {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "expected a port from 1 to 65535, an IPv4 address, or ADDRESS:PORT";
        let (address, port) = match text.split_once(':') {
            Some((address, port)) => (address, Some(port)),
            None if text.bytes().all(|byte| byte.is_ascii_digit()) => ("localhost", Some(text)),
            None => (text, None),
        };
        let address = match address {
            "localhost" | "127.0.0.1" => GATEWAY,
            _ => address.parse().or(Err(USAGE))?,
        };
        if is_alias(address) {
            return Err("the guest has no way there; it finds this host's 127.0.0.1 at 10.0.2.2");
        }
        let port = port.map(NonZeroU16::from_str).transpose().or(Err(USAGE))?;
        let port = port.map(NonZeroU16::get);
        Ok(Self { address, port })
    }
}

/// As the option takes it.
impl fmt::Display for Opening {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.address, self.port) {
            (GATEWAY, Some(port)) => port.fmt(f),
            (address, Some(port)) => SocketAddrV4::new(address, port).fmt(f),
            (address, None) => address.fmt(f),
        }
    }
}

/// Why an address is closed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Closed {
    Loopback,
    Host,
    Metadata,
    Multicast,
    /// No option opens it.
    Alias,
}

impl Closed {
    /// What to tell the user. Programs send multicasts unasked, and expect no answer.
    pub fn advice(self, address: Ipv4Addr, service: Service) -> Option<String> {
        let what = match self {
            _ if service == Service::Fragment || service.port() == Some(0) => return None,
            Self::Multicast | Self::Alias => return None,
            Self::Loopback => "this host's loopback",
            Self::Host => "an address of this host",
            Self::Metadata => "where a cloud may serve this host's credentials",
        };
        let port = service.port();
        let place = port.map_or(address.to_string(), |port| format!("{address}:{port}"));
        let opening = Opening { address, port };
        Some(format!(
            "kept the guest from {place} ({what}); to allow it, add --net-open {opening}"
        ))
    }
}

/// Whether it is a further name for the host's loopback, to Linux or to some release of libslirp.
fn is_alias(address: Ipv4Addr) -> bool {
    matches!(address.octets(), [0 | 127, ..])
        || address.is_broadcast()
        || (address & NETMASK == GATEWAY & NETMASK && address != GATEWAY)
}

/// `is_hosts` says whether the host itself would receive what is sent to an address.
pub fn check(
    openings: &[Opening],
    address: Ipv4Addr,
    service: Service,
    is_hosts: impl FnOnce(Ipv4Addr) -> bool,
) -> Result<(), Closed> {
    match (address, service) {
        // The user-mode network answers these itself.
        (GATEWAY | Ipv4Addr::BROADCAST, Service::Udp(DHCP)) => Ok(()),
        (GATEWAY | RESOLVER, Service::Icmp) => Ok(()),
        // It takes these to the host's resolver, wherever that is.
        (RESOLVER, Service::Tcp(DNS) | Service::Udp(DNS) | Service::Fragment) => Ok(()),
        _ => check_address(openings, address, service, is_hosts),
    }
}

/// Like [`check`], with no exception for what the user-mode network answers.
pub fn check_address(
    openings: &[Opening],
    address: Ipv4Addr,
    service: Service,
    is_hosts: impl FnOnce(Ipv4Addr) -> bool,
) -> Result<(), Closed> {
    match address {
        _ if is_alias(address) => Err(Closed::Alias),
        _ if openings.iter().any(|it| it.admits(address, service)) => Ok(()),
        GATEWAY => Err(Closed::Loopback),
        _ if address.is_link_local() || METADATA.contains(&address) => Err(Closed::Metadata),
        _ if address.is_multicast() => Err(Closed::Multicast),
        _ if is_hosts(address) => Err(Closed::Host),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::Service::{Fragment, Icmp, Tcp, Udp};
    use super::*;

    const HOST: &str = "192.168.1.7";

    fn verdict(openings: &[&str], address: &str, service: Service) -> Result<(), Closed> {
        let openings = Vec::from_iter(openings.iter().map(|text| text.parse().unwrap()));
        let is_hosts = |address: Ipv4Addr| address.to_string() == HOST;
        check(&openings, address.parse().unwrap(), service, is_hosts)
    }

    #[test]
    fn every_way_to_the_host_is_closed_and_the_addresses_beside_them_are_open() {
        let aliases = "0.0.0.0 0.1.2.3 127.0.0.1 127.255.255.255 10.0.2.0 10.0.2.1 10.0.2.3 \
                       10.0.2.4 10.0.2.15 10.0.2.255 255.255.255.255";
        let metadata = "169.254.0.0 169.254.169.254 169.254.255.255 168.63.129.16 \
                        100.100.100.200 192.0.0.192";
        let open = "1.0.0.0 10.0.1.255 10.0.3.0 126.255.255.255 128.0.0.0 169.253.255.255 \
                    169.255.0.0 192.168.1.8 223.255.255.255";
        for (addresses, expected) in [
            ("10.0.2.2", Err(Closed::Loopback)),
            (HOST, Err(Closed::Host)),
            (aliases, Err(Closed::Alias)),
            (metadata, Err(Closed::Metadata)),
            ("224.0.0.1 239.255.255.250", Err(Closed::Multicast)),
            (open, Ok(())),
        ] {
            for address in addresses.split(' ') {
                for service in [Tcp(80), Udp(80), Tcp(DHCP)] {
                    assert_eq!(verdict(&[], address, service), expected, "{address}");
                }
                if !["10.0.2.2", "10.0.2.3"].contains(&address) {
                    for service in [Icmp, Fragment, Udp(DNS)] {
                        assert_eq!(verdict(&[], address, service), expected, "{address}");
                    }
                }
            }
        }
    }

    #[test]
    fn dns_and_dhcp_need_no_opening() {
        for service in [Udp(DNS), Tcp(DNS), Fragment, Icmp] {
            assert_eq!(verdict(&[], "10.0.2.3", service), Ok(()));
        }
        for address in ["10.0.2.2", "255.255.255.255"] {
            assert_eq!(verdict(&[], address, Udp(DHCP)), Ok(()));
            assert!(verdict(&[], address, Udp(DNS)).is_err());
            assert!(verdict(&[], address, Fragment).is_err());
        }
    }

    #[test]
    fn an_opening_admits_only_what_it_names() {
        let openings = ["8080", "169.254.1.1:80", HOST];
        for (address, service, open) in [
            ("10.0.2.2", Tcp(8080), true),
            ("10.0.2.2", Udp(8080), true),
            ("10.0.2.2", Fragment, true),
            ("10.0.2.2", Tcp(80), false),
            ("127.0.0.1", Tcp(8080), false),
            ("169.254.1.1", Tcp(80), true),
            ("169.254.1.1", Tcp(8080), false),
            ("169.254.1.1", Icmp, false),
            ("169.254.1.2", Tcp(80), false),
            (HOST, Tcp(22), true),
            (HOST, Icmp, true),
        ] {
            let verdict = verdict(&openings, address, service);
            assert_eq!(verdict.is_ok(), open, "{address} {service:?}");
        }
    }

    #[test]
    fn the_advice_names_the_option_that_works() {
        for (address, service, option) in [
            ("10.0.2.2", Tcp(5432), "5432"),
            ("169.254.1.1", Udp(123), "169.254.1.1:123"),
            (HOST, Icmp, HOST),
        ] {
            let closed = verdict(&[], address, service).unwrap_err();
            let advice = closed.advice(address.parse().unwrap(), service).unwrap();
            assert!(advice.ends_with(&format!(" --net-open {option}")));
            assert_eq!(verdict(&[option], address, service), Ok(()));
        }
        assert_eq!(Closed::Alias.advice(RESOLVER, Tcp(80)), None);
    }

    #[test]
    fn the_loopback_goes_by_its_usual_names_and_nothing_is_guessed() {
        for name in ["localhost:80", "127.0.0.1:80", "10.0.2.2:80"] {
            assert_eq!(name.parse::<Opening>(), "80".parse());
        }
        let bad = "|0|65536|:80|10.0.2.2:|80,81|::1|example.org|10.0.0.0/8|127.0.0.2|0.0.0.0:80";
        for text in bad.split('|') {
            assert!(text.parse::<Opening>().is_err(), "{text}");
        }
    }
}
