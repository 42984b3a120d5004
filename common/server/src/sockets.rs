//! TCP and UDP. What arrives is pushed to the kernel unasked, as far as the receive window allows.

use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType, ipproto, sockopt};
use vmpl_outside::{
    Ancillary, Attach, CONNECTION_COST, DATAGRAM_COST, Endpoint, Event, HandleId, MAX_ANCILLARY,
    MAX_OPTION, News, Protocol, RECEIVE_WINDOW, Reply, is_socket_option,
};
use vmpl_shared::Bytes;

use crate::channel::Channel;
use crate::handles::Handles;
use crate::{Answer, errno, raw};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// TCP that has nothing to take in: before it is used, and after its end.
    Idle,
    Listening,
    Connecting,
    Connected,
    Datagrams,
}

pub struct Socket {
    role: Role,
    /// What is left of the receive window.
    window: usize,
    may_have_input: bool,
    /// The peer has finished or failed, so a short read is not the last.
    is_ending: bool,
    /// It is among the active ones.
    is_listed: bool,
}

impl Socket {
    fn new(role: Role) -> Self {
        Self {
            role,
            window: RECEIVE_WINDOW,
            may_have_input: false,
            is_ending: false,
            is_listed: false,
        }
    }

    /// Takes note of epoll's news. Returns whether the socket must be added to the active ones.
    pub fn note(&mut self, flags: EventFlags) -> bool {
        let ending = EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR;
        self.is_ending |= flags.intersects(ending);
        self.may_have_input |=
            flags.intersects(EventFlags::IN | ending) || self.role == Role::Connecting;
        self.list()
    }

    fn list(&mut self) -> bool {
        let needed = match self.role {
            Role::Idle => usize::MAX,
            Role::Listening => CONNECTION_COST,
            Role::Datagrams => DATAGRAM_COST + usize::from(u16::MAX),
            Role::Connecting | Role::Connected => 1,
        };
        let is_new = self.may_have_input && self.window >= needed && !self.is_listed;
        self.is_listed |= is_new;
        is_new
    }
}

fn address(
    Endpoint {
        address,
        port,
        scope,
    }: Endpoint,
) -> SocketAddr {
    match SocketAddr::new(address, port) {
        SocketAddr::V6(it) => SocketAddrV6::new(*it.ip(), port, 0, scope).into(),
        other => other,
    }
}

fn endpoint(any: Option<SocketAddrAny>) -> Result<Endpoint> {
    let it = SocketAddr::try_from(any.ok_or(Errno::NOTCONN)?)?;
    let scope = if let SocketAddr::V6(it) = it {
        it.scope_id()
    } else {
        0
    };
    Ok(Endpoint {
        address: it.ip(),
        port: it.port(),
        scope,
    })
}

fn own_endpoint(fd: BorrowedFd) -> Result<Endpoint> {
    endpoint(Some(net::getsockname(fd)?))
}

impl Handles {
    fn socket_of(&mut self, id: HandleId) -> Result<(BorrowedFd<'_>, &mut Socket)> {
        self.channel(id)
            .and_then(|(fd, it)| Ok((fd, it.socket.as_mut().ok_or(Errno::NOTSOCK)?)))
    }

    pub fn socket(&mut self, is_v6: bool, protocol: Protocol) -> Answer {
        let family = if is_v6 {
            AddressFamily::INET6
        } else {
            AddressFamily::INET
        };
        let (kind, protocol, role) = match protocol {
            Protocol::Tcp => (SocketType::STREAM, ipproto::TCP, Role::Idle),
            Protocol::Udp => (SocketType::DGRAM, ipproto::UDP, Role::Datagrams),
            Protocol::UdpLite => (SocketType::DGRAM, ipproto::UDPLITE, Role::Datagrams),
        };
        let fd = net::socket_with(family, kind, FLAGS, Some(protocol))?;
        Ok((
            Reply::Socket(self.add(fd, None, Some(Channel::of(Socket::new(role))))),
            0,
        ))
    }

    pub fn attach(&mut self, id: HandleId, action: Attach) -> Answer {
        let (fd, socket) = self.socket_of(id)?;
        let is_tcp = socket.role != Role::Datagrams;
        match action {
            Attach::Bind(to) => net::bind(fd, &address(to))?,
            Attach::Listen(backlog) => net::listen(fd, backlog.try_into().unwrap_or(i32::MAX))
                .map(|()| socket.role = Role::Listening)?,
            Attach::Connect(to) => match net::connect(fd, &address(to)) {
                Ok(()) | Err(Errno::INPROGRESS) if is_tcp => {
                    *socket = Socket {
                        is_listed: socket.is_listed,
                        ..Socket::new(Role::Connecting)
                    }
                }
                result => result?,
            },
            Attach::Disconnect => net::connect_unspec(fd)?,
            Attach::Shutdown => {
                self.channel(id)?.1.shuts_down = true;
                self.drain(id);
                return Ok((Reply::Done, 0));
            }
        }
        self.activate(id, is_tcp && matches!(action, Attach::Bind(_)))
    }

    /// Answers with the socket's address. Unless `is_idle`, something may arrive for it from now on.
    fn activate(&mut self, id: HandleId, is_idle: bool) -> Answer {
        if !is_idle {
            self.register(id)?;
        }
        Ok((Reply::Endpoint(own_endpoint(self.socket_of(id)?.0)?), 0))
    }

    pub fn option(
        &mut self,
        id: HandleId,
        (level, name): (u32, u32),
        new: Option<&Bytes>,
        room: &Bytes,
    ) -> Answer {
        is_socket_option(level, name)
            .then_some(())
            .ok_or(Errno::NOPROTOOPT)?;
        let fd = self.socket_of(id)?.0;
        let len = match new {
            Some(value) => raw::set_option(fd, level, name, value).map(|()| 0),
            None => raw::get_option(fd, level, name, room.part(..room.len().min(MAX_OPTION))),
        };
        Ok((Reply::Done, len?))
    }

    pub fn send_datagram(
        &mut self,
        id: HandleId,
        to: Option<Endpoint>,
        ancillary: &[Ancillary],
        bytes: &Bytes,
    ) -> Answer {
        let (fd, socket) = self.socket_of(id)?;
        let is_plain =
            ancillary.len() <= MAX_ANCILLARY && ancillary.iter().all(Ancillary::is_plain);
        (socket.role == Role::Datagrams && is_plain)
            .then_some(())
            .ok_or(Errno::INVAL)?;
        match raw::send_message(fd, to.map(|it| address(it).into()), ancillary, bytes) {
            // A full queue drops datagrams, as any link on their way might.
            Ok(()) | Err(Errno::AGAIN) => self.activate(id, false),
            Err(error) => Err(error),
        }
    }

    pub fn reopen_window(&mut self, id: HandleId, amount: usize) -> Result<()> {
        let (_, socket) = self.socket_of(id)?;
        socket.window = socket.window.saturating_add(amount).min(RECEIVE_WINDOW);
        if socket.list() {
            self.active.push_back(id);
        }
        Ok(())
    }

    /// Takes one thing in from the socket whose turn it is. It is sent at once, so that a new handle
    /// reaches the kernel before any higher one.
    pub fn take_in(&mut self, room: &Bytes) -> Option<(Event, usize)> {
        let id = self.active.pop_front()?;
        let taken = self.receive(id, room);
        let (_, socket) = self.socket_of(id).ok()?;
        socket.is_listed = false;
        socket.may_have_input &= taken != Err(Errno::AGAIN);
        let has_ended =
            taken.as_ref().is_err_and(|&it| it != Errno::AGAIN) && socket.role == Role::Connected;
        if has_ended {
            socket.role = Role::Idle;
        }
        if socket.list() {
            self.active.push_back(id);
        }
        self.events
            .extend(has_ended.then_some(Event::Handle(id, News::End)));
        match taken {
            Ok((news, len)) => Some((Event::Handle(id, news), len)),
            Err(Errno::AGAIN) => None,
            Err(error) => Some((Event::Handle(id, News::Failed(errno(error))), 0)),
        }
    }

    /// Takes the next visitor in, with the same haste. One that has gone is not mentioned.
    pub fn admit(&mut self) -> Option<Event> {
        let connection = self.visitors.pop_front()?;
        rustix::io::ioctl_fionbio(&connection, true).ok()?;
        // A test's connection need not be TCP.
        let _ = sockopt::set_tcp_nodelay(&connection, true);
        self.add_connection(connection).ok().map(Event::Visitor)
    }

    fn add_connection(&mut self, fd: OwnedFd) -> Result<HandleId> {
        let handle = self.add(fd, None, Some(Channel::of(Socket::new(Role::Connected))));
        self.register(handle).inspect_err(|_| self.remove(handle))?;
        // Its first bytes are usually there already, and can travel with it.
        if self.socket_of(handle)?.1.note(EventFlags::IN) {
            self.active.push_back(handle);
        }
        Ok(handle)
    }

    fn receive(&mut self, id: HandleId, room: &Bytes) -> Result<(News, usize)> {
        let (fd, socket) = self.socket_of(id)?;
        match socket.role {
            Role::Idle => Err(Errno::AGAIN),
            Role::Connecting => {
                let result = sockopt::socket_error(fd)?;
                if result.is_ok() && net::getpeername(fd).is_err() {
                    return Err(Errno::AGAIN);
                }
                socket.role = if result.is_ok() {
                    Role::Connected
                } else {
                    Role::Idle
                };
                // Otherwise the next attempt would fail for this one.
                let _ = result.or_else(|_| net::connect_unspec(fd));
                Ok((News::Connected(result.map_err(errno)), 0))
            }
            Role::Connected => {
                let room = room.part(..room.len().min(socket.window));
                let len = raw::read(fd, room, None)?;
                socket.window -= len;
                socket.may_have_input = len == room.len() || socket.is_ending;
                if len == 0 {
                    socket.role = Role::Idle;
                }
                Ok((if len == 0 { News::End } else { News::Data }, len))
            }
            Role::Datagrams => {
                let (len, from, mut ancillary) = raw::receive_message(fd, room)?;
                ancillary.retain(Ancillary::is_plain);
                socket.window = socket.window.saturating_sub(len + DATAGRAM_COST);
                Ok((News::Datagram(endpoint(from)?, ancillary), len))
            }
            Role::Listening => {
                // One that cannot be taken now is tried again when the next comes.
                let (new, peer) = net::acceptfrom_with(fd, FLAGS).map_err(|_| Errno::AGAIN)?;
                socket.window -= CONNECTION_COST;
                let (local, peer) = (own_endpoint(new.as_fd())?, endpoint(peer)?);
                let handle = self.add_connection(new)?;
                Ok((
                    News::Accepted {
                        handle,
                        local,
                        peer,
                    },
                    0,
                ))
            }
        }
    }
}
