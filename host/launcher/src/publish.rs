//! `--publish`: listens on the host, and carries each connection to a port of the guest's loopback.
//!
//! The bytes go over init's port, so the guest needs no network card and gains no way out.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use vmpl_wire::channels::{Target, Visit};

use super::channels::{Opener, Slot, Slots};

/// Of all ports together. Further peers wait.
const MAX_CONNECTIONS: usize = 256;
/// A peer must not keep a slot by taking nothing, nor by silence once the server has closed its end.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// After an error such as a lack of descriptors, which would only come again at once.
const PAUSE: Duration = Duration::from_millis(50);

/// Where a bundle's visitors arrive in the guest: above the ports that Linux picks, and few programs' choice.
const DOOR_PORTS: RangeInclusive<u16> = 61_987..=u16::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Publication {
    host: SocketAddr,
    guest: u16,
}

impl FromStr for Publication {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let port = |text: &str| text.parse().ok().map(NonZeroU16::get);
        let parse = || {
            let (host, guest) = text.rsplit_once(':')?;
            let (address, host) = host.rsplit_once(':').unwrap_or(("localhost", host));
            let address = match address.strip_prefix('[') {
                Some(rest) => IpAddr::V6(rest.strip_suffix(']')?.parse().ok()?),
                None if address == "localhost" => Ipv4Addr::LOCALHOST.into(),
                None => IpAddr::V4(address.parse().ok()?),
            };
            Some(Self {
                host: SocketAddr::new(address, port(host)?),
                guest: port(guest)?,
            })
        };
        parse().ok_or("expected two ports, such as 8080:80, 0.0.0.0:8080:80 or [::1]:8080:80")
    }
}

/// As the option takes it.
impl fmt::Display for Publication {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.guest)
    }
}

struct Listener {
    socket: TcpListener,
    /// In the guest.
    port: u16,
    /// The guest cannot see that a peer's link has dropped, and a worker would keep that peer's job for ever.
    is_door: bool,
}

#[derive(Default)]
pub struct Listeners(Vec<Listener>);

impl Listeners {
    pub fn bind(wanted: &[Publication]) -> Result<Self> {
        let bind = |it: &Publication| {
            let socket = TcpListener::bind(it.host);
            Ok(Listener {
                socket: socket.with_context(|| format!("cannot publish on {}", it.host))?,
                port: it.guest,
                is_door: false,
            })
        };
        wanted.iter().map(bind).collect::<Result<_>>().map(Self)
    }

    /// For `--listen`. Returns the address that was bound, and the one in the guest that it leads to.
    pub fn add(&mut self, address: SocketAddr) -> Result<(SocketAddr, SocketAddr)> {
        let listener = TcpListener::bind(address);
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        let mut ports = DOOR_PORTS;
        let port = ports.find(|&port| self.0.iter().all(|it| it.port != port));
        let (host, port) = (
            listener.local_addr()?,
            port.context("too many ports are published")?,
        );
        self.0.push(Listener {
            socket: listener,
            port,
            is_door: true,
        });
        Ok((host, (Ipv4Addr::LOCALHOST, port).into()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Accepts peers for as long as this process lasts.
    pub fn serve(self, opener: &Opener) {
        let opener = opener.clone();
        self.accept(move |visit, socket, slot| opener.open(Target::Port(visit), socket, slot));
    }

    /// Gives each peer to `carry`, which must not wait, for as long as this process lasts.
    pub fn accept(self, carry: impl Fn(Visit, TcpStream, Slot) + Clone + Send + 'static) {
        let slots = Slots::new(MAX_CONNECTIONS);
        for listener in self.0 {
            let (carry, slots) = (carry.clone(), slots.clone());
            thread::spawn(move || {
                loop {
                    match listener.next() {
                        Ok((visit, socket)) => carry(visit, socket, slots.take()),
                        Err(_) => thread::sleep(PAUSE),
                    }
                }
            });
        }
    }
}

impl Listener {
    fn next(&self) -> io::Result<(Visit, TcpStream)> {
        let (socket, peer) = self.socket.accept()?;
        // The guest's Linux has gathered small writes already.
        let _ = socket.set_nodelay(true);
        // A channel heeds the first only once the guest has closed its end.
        let _ = socket.set_read_timeout(Some(SILENCE_LIMIT));
        let _ = socket.set_write_timeout(Some(SILENCE_LIMIT));
        if self.is_door {
            vmpl_remote::keep_alive(&socket)?;
        }
        let visit = Visit {
            port: self.port,
            peer_is_local: peer.ip().to_canonical().is_loopback(),
        };
        Ok((visit, socket))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc;

    use rustix::net::sockopt;
    use vmpl_wire::channels::Channels;

    use super::*;

    #[test]
    fn a_doors_peer_may_be_silent_but_its_machine_must_answer() {
        let mut listeners = Listeners::default();
        let (address, _) = listeners.add((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let mut peer = TcpStream::connect(address).unwrap();
        let (_, socket) = listeners.0[0].next().unwrap();
        assert_eq!(sockopt::socket_keepalive(&socket), Ok(true));
        assert!((1..30_000).contains(&sockopt::tcp_user_timeout(&socket).unwrap()));

        // So that the limit on silence passes many times.
        let limit = Duration::from_millis(1);
        socket.set_read_timeout(Some(limit)).unwrap();
        let (to_guest, inbox) = mpsc::channel();
        let host = Channels::new(move |id, it| drop(to_guest.send((id, it))));
        let (guest, (mut server, end)) = (Channels::new(|_, _| {}), UnixStream::pair().unwrap());
        guest.add(0, || Ok(end.into()), ());
        host.add(0, || Ok(socket.into()), ());
        thread::spawn(move || inbox.iter().try_for_each(|(id, it)| guest.receive(id, it)));
        thread::sleep(200 * limit);
        peer.write_all(b"!").unwrap();
        server.read_exact(&mut [0]).unwrap();
    }

    #[test]
    fn a_port_is_published_on_the_loopback_unless_an_address_is_named() {
        let parse = |text: &str| text.parse::<Publication>().map(|it| it.to_string());
        for (text, meaning) in [
            ("8080:80", "127.0.0.1:8080:80"),
            ("localhost:1:65535", "127.0.0.1:1:65535"),
            ("0.0.0.0:8080:80", "0.0.0.0:8080:80"),
            ("[::1]:8080:80", "[::1]:8080:80"),
        ] {
            assert_eq!(parse(text).as_deref(), Ok(meaning));
        }
        for bad in
            "|80|:80|80:|0:80|80:0|:1:2|65536:80|::1:1:2|[::1:1:2|host:1:2|1:2/udp".split('|')
        {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
