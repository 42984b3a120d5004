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
use crate::network::{Guard, Guarded, Sockets};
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
    /// For a worker's.
    guard: Option<Box<Guard>>,
}

pub struct Datagram {
    pub len: usize,
    pub from: SocketAddr,
    pub ancillary: Vec<Ancillary>,
}

impl Socket {
    fn new(role: Role, guard: Option<Box<Guard>>) -> Self {
        Self {
            role,
            window: RECEIVE_WINDOW,
            may_have_input: false,
            is_ending: false,
            is_listed: false,
            guard,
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

fn endpoint(it: SocketAddr) -> Endpoint {
    Endpoint {
        address: it.ip(),
        port: it.port(),
        scope: match it {
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(it) => it.scope_id(),
        },
    }
}

fn inet(any: Option<SocketAddrAny>) -> Result<SocketAddr> {
    SocketAddr::try_from(any.ok_or(Errno::NOTCONN)?)
}

pub fn own_address(fd: BorrowedFd) -> Result<SocketAddr> {
    inet(Some(net::getsockname(fd)?))
}

/// In this thread's network namespace. It does not block.
pub fn new_socket(is_v6: bool, protocol: Protocol) -> Result<OwnedFd> {
    let family = if is_v6 {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    };
    let (kind, protocol) = match protocol {
        Protocol::Tcp => (SocketType::STREAM, ipproto::TCP),
        Protocol::Udp => (SocketType::DGRAM, ipproto::UDP),
        Protocol::UdpLite => (SocketType::DGRAM, ipproto::UDPLITE),
    };
    net::socket_with(family, kind, FLAGS, Some(protocol))
}

pub fn receive_datagram(fd: BorrowedFd, room: &Bytes) -> Result<Datagram> {
    let (len, from, mut ancillary) = raw::receive_message(fd, room)?;
    ancillary.retain(Ancillary::is_plain);
    Ok(Datagram {
        len,
        from: inet(from)?,
        ancillary,
    })
}

impl Handles {
    fn socket_of(&mut self, id: HandleId) -> Result<(BorrowedFd<'_>, &mut Socket)> {
        self.channel(id)
            .and_then(|(fd, it)| Ok((fd, it.socket.as_mut().ok_or(Errno::NOTSOCK)?)))
    }

    /// `None` unless it is a worker's socket.
    fn guarded(&mut self, id: HandleId) -> Option<Guarded<'_>> {
        let Sockets::Guarded(network, _) = &mut self.sockets else {
            return None;
        };
        let handle = self.all.get_mut(&id)?;
        let channel = handle.channel.as_mut()?;
        let socket = channel.socket.as_mut()?;
        Some(Guarded {
            id,
            fd: &mut handle.fd,
            is_registered: &mut channel.is_registered,
            is_idle: socket.role == Role::Idle,
            guard: socket.guard.as_mut()?,
            network: network.as_mut(),
            epoll: self.epoll.as_fd(),
        })
    }

    pub fn socket(&mut self, is_v6: bool, protocol: Protocol) -> Answer {
        let (fd, guard) = match &mut self.sockets {
            Sockets::Plain => (new_socket(is_v6, protocol)?, None),
            Sockets::Refused => return Err(Errno::ACCESS),
            Sockets::Guarded(network, slot) => {
                let (fd, guard) = Guard::open(network.as_mut(), slot.another()?, is_v6, protocol)?;
                // A worker that takes no news must not fill the list with sockets that it has closed.
                if self.active.len() > 2 * self.all.len() {
                    self.active.retain(|id| self.all.contains_key(id));
                }
                (fd, Some(Box::new(guard)))
            }
        };
        let role = match protocol {
            Protocol::Tcp => Role::Idle,
            Protocol::Udp | Protocol::UdpLite => Role::Datagrams,
        };
        let takes_no_writes = role == Role::Datagrams && guard.is_some();
        let mut channel = Channel::of(Socket::new(role, guard));
        // A plain write would pass the guard by, and have Linux bind the socket even if it failed.
        channel.is_broken = takes_no_writes;
        Ok((Reply::Socket(self.add(fd, None, Some(channel))), 0))
    }

    pub fn attach(&mut self, id: HandleId, action: Attach) -> Answer {
        let is_tcp = self.socket_of(id)?.1.role != Role::Datagrams;
        match (action, self.guarded(id)) {
            (Attach::Shutdown, _) => {
                self.channel(id)?.1.shuts_down = true;
                self.drain(id);
                return Ok((Reply::Done, 0));
            }
            (Attach::Bind(to), Some(mut it)) => it.bind(address(to))?,
            (Attach::Bind(to), None) => net::bind(self.socket_of(id)?.0, &address(to))?,
            (Attach::Listen(_), _) if !is_tcp => return Err(Errno::OPNOTSUPP),
            (Attach::Listen(backlog), Some(mut it)) => it.listen(backlog)?,
            (Attach::Listen(backlog), None) => {
                let backlog = backlog.try_into().unwrap_or(i32::MAX);
                net::listen(self.socket_of(id)?.0, backlog)?;
            }
            (Attach::Connect(to), Some(mut it)) if is_tcp => match it.aim_stream(address(to))? {
                Some(to) => self.connect_stream(id, to)?,
                None => {
                    let refusal = News::Connected(Err(errno(Errno::CONNREFUSED)));
                    self.events.push_back(Event::Handle(id, refusal));
                }
            },
            (Attach::Connect(to), None) if is_tcp => self.connect_stream(id, address(to))?,
            (Attach::Connect(to), Some(mut it)) => it.connect_datagrams(address(to))?,
            (Attach::Connect(to), None) => net::connect(self.socket_of(id)?.0, &address(to))?,
            (Attach::Disconnect, Some(mut it)) => it.disconnect()?,
            (Attach::Disconnect, None) => net::connect_unspec(self.socket_of(id)?.0)?,
        }
        if let Attach::Listen(_) = action {
            self.socket_of(id)?.1.role = Role::Listening;
        }
        self.activate(id, is_tcp && matches!(action, Attach::Bind(_)))
    }

    fn connect_stream(&mut self, id: HandleId, to: SocketAddr) -> Result<()> {
        let (fd, socket) = self.socket_of(id)?;
        match net::connect(fd, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => {
                *socket = Socket {
                    is_listed: socket.is_listed,
                    ..Socket::new(Role::Connecting, socket.guard.take())
                };
                Ok(())
            }
            error => error,
        }
    }

    /// Answers with the socket's address. Unless `is_idle`, something may arrive for it from now on.
    fn activate(&mut self, id: HandleId, is_idle: bool) -> Answer {
        if !is_idle {
            self.register(id)?;
        }
        let own = match self.guarded(id) {
            Some(it) => it.own_address(),
            None => own_address(self.socket_of(id)?.0),
        };
        Ok((Reply::Endpoint(endpoint(own?)), 0))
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
        let room = room.part(..room.len().min(MAX_OPTION));
        let len = match (new, self.guarded(id)) {
            (Some(value), Some(mut it)) => it.set_option(level, name, value).map(|()| 0),
            (Some(value), None) => {
                raw::set_option(self.socket_of(id)?.0, level, name, value).map(|()| 0)
            }
            (None, Some(it)) => it.option(level, name, room),
            (None, None) => raw::get_option(self.socket_of(id)?.0, level, name, room),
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
        let (_, socket) = self.socket_of(id)?;
        let is_plain =
            ancillary.len() <= MAX_ANCILLARY && ancillary.iter().all(Ancillary::is_plain);
        (socket.role == Role::Datagrams && is_plain)
            .then_some(())
            .ok_or(Errno::INVAL)?;
        let to = to.map(address);
        let is_refused = match self.guarded(id) {
            Some(mut it) => it.send(to, ancillary, bytes),
            None => {
                let fd = self.socket_of(id)?.0;
                raw::send_message(fd, to.map(Into::into), ancillary, bytes).map(|()| false)
            }
        };
        match is_refused {
            Ok(true) => {
                let refusal = News::Failed(errno(Errno::CONNREFUSED));
                self.events.push_back(Event::Handle(id, refusal));
            }
            // A full queue drops datagrams, as any link on their way might.
            Ok(false) | Err(Errno::AGAIN) => {}
            Err(error) => return Err(error),
        }
        self.activate(id, false)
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
        self.add_connection(connection, None)
            .ok()
            .map(Event::Visitor)
    }

    fn add_connection(&mut self, fd: OwnedFd, guard: Option<Guard>) -> Result<HandleId> {
        let socket = Socket::new(Role::Connected, guard.map(Box::new));
        let handle = self.add(fd, None, Some(Channel::of(socket)));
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
                let it = match self.guarded(id) {
                    Some(mut it) => it.receive(room)?,
                    None => receive_datagram(self.socket_of(id)?.0, room)?,
                };
                let (_, socket) = self.socket_of(id)?;
                socket.window = socket.window.saturating_sub(it.len + DATAGRAM_COST);
                Ok((News::Datagram(endpoint(it.from), it.ancillary), it.len))
            }
            Role::Listening => {
                // One that cannot be taken now is tried again when the next comes.
                let guard = socket.guard.as_deref().map(Guard::for_connection);
                let guard = guard.transpose().map_err(|_| Errno::AGAIN)?;
                let (new, peer) = net::acceptfrom_with(fd, FLAGS).map_err(|_| Errno::AGAIN)?;
                // It may have been listed as a connection, which needs less.
                socket.window = socket.window.saturating_sub(CONNECTION_COST);
                let (local, peer) = (endpoint(own_address(new.as_fd())?), endpoint(inet(peer)?));
                let handle = self.add_connection(new, guard)?;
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
