//! TCP and UDP sockets, which are the server's.
//!
//! The server pushes what arrives, and takes writes posted, so receiving, sending, accepting and
//! polling need no round trip of their own.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use linux_raw_sys::general::{POLLERR, POLLHUP, POLLRDHUP};
use linux_raw_sys::net::*;
use vmpl_outside::{
    Ancillary, Attach, CONNECTION_COST, DATAGRAM_COST, Endpoint, HandleId, MAX_ANCILLARY,
    MAX_OPTION, Protocol, Reply, Request, Used, is_socket_option,
};

use super::{Envelope, Options, Socket};
use crate::file::{READABLE, WRITABLE, when};
use crate::outside::{Connection, Handle};
use crate::prelude::*;

const MAX_DATAGRAM: usize = 0xffff;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Listening,
    /// Until `connect` has told the outcome, even if that is known.
    Connecting(Endpoint),
    Connected(Endpoint),
}

pub struct InetSocket {
    handle: Rc<Handle>,
    is_v6: bool,
    protocol: Protocol,
    state: Cell<State>,
    local: Cell<Endpoint>,
    /// Whether the peer seems to be a socket of this enclave.
    is_loop: Cell<bool>,
    reads_no_more: Cell<bool>,
    writes_no_more: Cell<bool>,
    options: Options,
    ports: Rc<RefCell<BTreeMap<HandleId, (u16, bool)>>>,
}

fn encode(
    Endpoint {
        address,
        port,
        scope,
    }: Endpoint,
) -> Vec<u8> {
    match address {
        IpAddr::V4(it) => [
            (AF_INET as u16).as_bytes(),
            &port.to_be_bytes(),
            &it.octets(),
            &[0; 8],
        ]
        .concat(),
        IpAddr::V6(it) => [
            (AF_INET6 as u16).as_bytes(),
            &port.to_be_bytes(),
            &[0; 4],
            &it.octets(),
            scope.as_bytes(),
        ]
        .concat(),
    }
}

fn decode(address: &[u8]) -> Result<Endpoint> {
    let (&[a, b, c, d], rest) = address
        .split_first_chunk()
        .filter(|it| it.1.len() >= 12)
        .ok_or(EINVAL)?;
    let (address, scope) = match u16::from_le_bytes([a, b]).into() {
        AF_INET => (
            <[u8; 4]>::read_from_prefix(rest)
                .map_err(|_| EINVAL)?
                .0
                .into(),
            0,
        ),
        AF_INET6 => {
            let (octets, rest) = rest[4..].split_first_chunk::<16>().ok_or(EINVAL)?;
            (
                (*octets).into(),
                u32::read_from_prefix(rest).map_or(0, |it| it.0),
            )
        }
        _ => return Err(EAFNOSUPPORT),
    };
    Ok(Endpoint {
        address,
        port: u16::from_be_bytes([c, d]),
        scope,
    })
}

impl Task<'_> {
    pub(super) fn inet_socket(&self, is_v6: bool, protocol: Protocol) -> Result<InetSocket> {
        let link = &self.kernel.link;
        self.kernel.note_private_input();
        match link.call(Request::Socket { is_v6, protocol })? {
            Reply::Socket(handle) => Ok(InetSocket::new(self, link.adopt(handle), is_v6, protocol)),
            _ => Err(link.misfit()),
        }
    }
}

impl InetSocket {
    fn new(task: &Task, handle: Rc<Handle>, is_v6: bool, protocol: Protocol) -> Self {
        let address = if is_v6 {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        Self {
            handle,
            is_v6,
            protocol,
            state: Cell::new(State::Idle),
            local: Cell::new(Endpoint {
                address,
                port: 0,
                scope: 0,
            }),
            is_loop: Cell::new(false),
            reads_no_more: Cell::new(false),
            writes_no_more: Cell::new(false),
            options: Options::default(),
            ports: task.kernel.net.ports.clone(),
        }
    }

    fn is_tcp(&self) -> bool {
        self.protocol == Protocol::Tcp
    }

    fn checked(&self, endpoint: Endpoint) -> Result<Endpoint> {
        let is_same = endpoint.address.is_ipv6() == self.is_v6;
        self.handle
            .link
            .believe(is_same, "an address is of another family than its socket")
            .map(|()| endpoint)
    }

    /// Makes a request that answers with the socket's own address.
    fn ask(&self, request: Request, payload: &[u8]) -> Result {
        let link = &self.handle.link;
        let Reply::Endpoint(local) = link.exchange(request, payload, 0, |reply, _| Ok(reply))?
        else {
            return Err(link.misfit());
        };
        self.local.set(self.checked(local)?);
        self.ports.borrow_mut().entry(self.handle.id).or_default().0 = local.port;
        Ok(())
    }

    fn attach(&self, action: Attach) -> Result {
        self.ask(
            Request::Attach {
                handle: self.handle.id,
                action,
            },
            &[],
        )
    }

    fn note_peer(&self, peer: Endpoint) {
        let is_near =
            peer.address.to_canonical().is_loopback() || peer.address == self.local.get().address;
        self.is_loop
            .set(is_near && self.ports.borrow().values().any(|it| it.0 == peer.port));
    }

    /// On loopback, what one socket sends has reached the other when the call returns.
    fn settle(&self) {
        if self.is_loop.get() {
            // A failure is a lie, which is on record.
            let _ = self.handle.link.order(Request::Poll);
        }
    }

    /// The peer, once the connection stands.
    fn peer(&self) -> Option<Endpoint> {
        match self.state.get() {
            State::Connected(peer) => Some(peer),
            State::Connecting(peer) => {
                (self.handle.inbox.borrow().is_connected == Some(true)).then_some(peer)
            }
            _ => None,
        }
    }

    fn is_connecting(&self) -> bool {
        matches!(self.state.get(), State::Connecting(_))
            && self.handle.inbox.borrow().is_connected.is_none()
    }

    fn send_datagram(&self, task: &Task, from: &mut Buffer, envelope: Envelope) -> Result {
        let to = (!envelope.address.is_empty())
            .then(|| decode(&envelope.address))
            .transpose()?;
        let peer = to.or(self.peer()).ok_or(EDESTADDRREQ)?;
        require(!self.writes_no_more.get(), EPIPE)?;
        let ancillary = envelope.ancillary;
        require(
            ancillary.len() <= MAX_ANCILLARY && ancillary.iter().all(Ancillary::is_plain),
            EINVAL,
        )?;
        let data = from.take_whole(MAX_DATAGRAM)?;
        let request = Request::Send {
            handle: self.handle.id,
            to,
            ancillary,
        };
        task.permit_port(Used::Udp(peer), || self.ask(request, &data).map(drop))?;
        from.sent(data.len());
        self.note_peer(peer);
        self.settle();
        Ok(())
    }

    fn receive_datagram(&self, into: &mut Buffer, peeks: bool) -> Result<Envelope> {
        let mut inbox = self.handle.inbox.borrow_mut();
        let Some(datagram) = inbox.datagrams.front() else {
            return require(self.reads_no_more.get(), EAGAIN).map(|()| Envelope::default());
        };
        let (address, ancillary) = (
            encode(self.checked(datagram.from)?),
            datagram.ancillary.clone(),
        );
        let (len, copied) = (datagram.data.len(), into.put(&datagram.data));
        if !peeks {
            inbox.datagrams.pop_front();
            drop(inbox);
            self.handle.consume(len + DATAGRAM_COST);
        }
        copied.map(|_| Envelope {
            address,
            ancillary,
            files: Vec::new(),
            len: Some(len),
        })
    }
}

impl Drop for InetSocket {
    fn drop(&mut self) {
        self.ports.borrow_mut().remove(&self.handle.id);
    }
}

impl Socket for InetSocket {
    fn options(&self) -> &Options {
        &self.options
    }

    fn identity(&self) -> [u32; 3] {
        let family = if self.is_v6 { AF_INET6 } else { AF_INET };
        [
            family,
            if self.is_tcp() {
                SOCK_STREAM
            } else {
                SOCK_DGRAM
            },
            self.protocol as u32,
        ]
    }

    fn is_listening(&self) -> bool {
        self.state.get() == State::Listening
    }

    fn take_error(&self) -> Option<Errno> {
        self.handle.error.take()
    }

    fn address(&self) -> Vec<u8> {
        encode(self.local.get())
    }

    fn peer_address(&self) -> Result<Vec<u8>> {
        self.peer().map(encode).ok_or(ENOTCONN)
    }

    fn bind(&self, task: &Task, address: &[u8]) -> Result {
        let wanted = decode(address)?;
        let used = if self.is_tcp() {
            Used::Bind
        } else {
            Used::UdpBind
        };
        task.permit_port(used(wanted.port), || self.attach(Attach::Bind(wanted)))?;
        let local = self.local.get();
        let is_as_asked = local.address == wanted.address && [0, local.port].contains(&wanted.port);
        self.handle
            .link
            .believe(is_as_asked, "a socket was bound to another address")
    }

    fn listen(&self, task: &Task, backlog: u32) -> Result {
        require(self.is_tcp(), EOPNOTSUPP)?;
        require(
            matches!(self.state.get(), State::Idle | State::Listening),
            EINVAL,
        )?;
        if self.local.get().port == 0 {
            task.permit_port(Used::Bind(0), || Ok(()))?;
        }
        self.attach(Attach::Listen(backlog))?;
        self.ports.borrow_mut().entry(self.handle.id).or_default().1 = true;
        self.state.set(State::Listening);
        Ok(())
    }

    fn connect(&self, task: &Task, address: &[u8]) -> Result {
        if !self.is_tcp() && address.starts_with(&[0, 0]) {
            self.state.set(State::Idle);
            return self.attach(Attach::Disconnect);
        }
        let peer = decode(address)?;
        match (self.is_tcp(), self.state.get()) {
            (false, _) => task
                .permit_port(Used::Udp(peer), || self.attach(Attach::Connect(peer)))
                .map(|()| self.state.set(State::Connected(peer))),
            (_, State::Idle) => {
                self.handle.inbox.borrow_mut().is_connected = None;
                task.permit_port(Used::Connect(peer), || self.attach(Attach::Connect(peer)))?;
                self.state.set(State::Connecting(peer));
                self.note_peer(peer);
                self.settle();
                Err(EINPROGRESS)
            }
            (_, State::Connecting(_)) if self.is_connecting() => Err(EALREADY),
            (_, State::Connecting(_)) => {
                let peer = self.peer();
                self.state.set(peer.map_or(State::Idle, State::Connected));
                peer.map(drop)
                    .ok_or_else(|| self.take_error().unwrap_or(ECONNREFUSED))
            }
            _ => Err(EISCONN),
        }
    }

    fn accept(&self, task: &Task, flags: u32) -> Result<Rc<File>> {
        require(self.is_tcp(), EOPNOTSUPP)?;
        require(self.is_listening() && !self.reads_no_more.get(), EINVAL)?;
        let next = self.handle.inbox.borrow_mut().connections.pop_front();
        let Connection {
            handle,
            local,
            peer,
        } = next.ok_or(EAGAIN)?;
        self.handle.consume(CONNECTION_COST);
        let mut socket = Self::new(task, handle, self.is_v6, self.protocol);
        socket.options = self.options.clone();
        socket.local.set(self.checked(local)?);
        socket.state.set(State::Connected(self.checked(peer)?));
        socket.note_peer(peer);
        Ok(task.socket_file(flags, socket))
    }

    fn shut_down(&self, _: &Task, reads: bool, writes: bool) -> Result {
        let is_connected =
            self.peer().is_some() && !(self.is_tcp() && self.handle.inbox.borrow().has_failed);
        self.reads_no_more
            .update(|it| it || reads && (is_connected || !self.is_tcp() || self.is_listening()));
        self.handle.queue.wake(POLLHUP);
        require(is_connected || self.is_listening(), ENOTCONN)?;
        if writes && is_connected && !self.writes_no_more.replace(true) && self.is_tcp() {
            self.handle.link.post(Request::Attach {
                handle: self.handle.id,
                action: Attach::Shutdown,
            });
            self.settle();
        }
        Ok(())
    }

    fn send(&self, task: &Task, from: &mut Buffer, envelope: Envelope) -> Result {
        self.take_error().map_or(Ok(()), Err)?;
        if !self.is_tcp() {
            return self.send_datagram(task, from, envelope);
        }
        require(!self.is_connecting(), EAGAIN)?;
        let is_open = self.peer().is_some()
            && !self.writes_no_more.get()
            && !self.handle.inbox.borrow().has_failed;
        require(is_open, EPIPE)?;
        let (before, result) = (from.done(), self.handle.send(from));
        if from.done() > before {
            self.settle();
        }
        result
    }

    fn receive(&self, _: &Task, into: &mut Buffer, peeks: bool) -> Result<Envelope> {
        if self.handle.inbox.borrow().bytes.is_empty() {
            self.take_error().map_or(Ok(()), Err)?;
        }
        if !self.is_tcp() {
            return self.receive_datagram(into, peeks);
        }
        require(!self.is_connecting(), EAGAIN)?;
        self.peer().ok_or(ENOTCONN)?;
        let mut inbox = self.handle.inbox.borrow_mut();
        require(
            !inbox.bytes.is_empty()
                || inbox.is_at_end
                || self.reads_no_more.get()
                || into.left() == 0,
            EAGAIN,
        )?;
        if peeks {
            inbox.bytes.peek(into, usize::MAX)?;
        } else {
            let read = inbox.bytes.read(into, usize::MAX)?;
            drop(inbox);
            self.handle.consume(read);
        }
        Ok(Envelope::default())
    }

    fn option(&self, level: u32, name: u32) -> Result<Vec<u8>> {
        require(is_socket_option(level, name), ENOPROTOOPT)?;
        self.handle.link.trade(
            Request::Option {
                handle: self.handle.id,
                level,
                name,
                set: false,
            },
            &[],
            MAX_OPTION,
        )
    }

    fn set_option(&self, level: u32, name: u32, value: &[u8]) -> Result {
        const TCP: u32 = Protocol::Tcp as u32;
        require(is_socket_option(level, name), ENOPROTOOPT)?;
        let (link, request) = (
            &self.handle.link,
            Request::Option {
                handle: self.handle.id,
                level,
                name,
                set: true,
            },
        );
        // Servers set these for each connection, and they cannot fail.
        let is_switch = matches!(
            (level, name),
            (TCP, TCP_NODELAY | TCP_CORK) | (SOL_SOCKET, SO_KEEPALIVE)
        );
        if is_switch && self.is_tcp() && value.len() >= size_of::<u32>() {
            link.post_with(request, value);
            return Ok(());
        }
        link.trade(request, value, 0).map(drop)
    }
}

impl Object for InetSocket {
    fn read(&self, task: &Task, _: &File, into: &mut Buffer, _: Option<u64>) -> Result {
        self.receive(task, into, false).map(drop)
    }

    fn write(&self, task: &Task, _: &File, from: &mut Buffer, _: Option<u64>) -> Result {
        self.send(task, from, Envelope::default())
    }

    fn poll(&self, _: &Task) -> u32 {
        let (is_connected, is_connecting) = (self.peer().is_some(), self.is_connecting());
        let inbox = self.handle.inbox.borrow();
        let is_at_end = inbox.is_at_end || self.reads_no_more.get();
        let has_input =
            !inbox.bytes.is_empty() || !inbox.datagrams.is_empty() || !inbox.connections.is_empty();
        let output = match self.is_tcp() {
            false => WRITABLE,
            _ if self.is_listening() || is_connecting => 0,
            _ if !is_connected || inbox.has_failed || is_at_end && self.writes_no_more.get() => {
                WRITABLE | POLLHUP
            }
            _ => when(
                self.handle.can_send() || self.writes_no_more.get(),
                WRITABLE,
            ),
        };
        output
            | when(has_input, READABLE)
            | when(is_at_end, READABLE | POLLRDHUP)
            | when(self.handle.error.get().is_some(), POLLERR)
    }

    fn queue(&self) -> Option<&WaitQueue> {
        Some(&self.handle.queue)
    }

    fn unread(&self, _: &Task, _: &File) -> Result<u64> {
        let inbox = self.handle.inbox.borrow();
        Ok(inbox
            .datagrams
            .front()
            .map_or(inbox.bytes.len(), |it| it.data.len()) as u64)
    }

    fn socket(&self) -> Option<&dyn Socket> {
        Some(self)
    }
}
