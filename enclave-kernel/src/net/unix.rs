//! Unix sockets. Even one whose name is in an outside directory can be reached only from inside.

use linux_raw_sys::general::{AT_FDCWD, POLLERR, POLLHUP, POLLRDHUP, S_IFSOCK};
use linux_raw_sys::net::*;
use vmpl_outside::{Ancillary, NewNode};

use super::{Envelope, Options, Socket};
use crate::file::{ByteQueue, READABLE, WRITABLE, when};
use crate::fs::{Body, Follow, WRITE};
use crate::prelude::*;

const CAPACITY: usize = 208 << 10;
/// What a message takes of that, besides its bytes.
const MESSAGE_COST: usize = 512;
const FAMILY: [u8; 2] = (AF_UNIX as u16).to_le_bytes();
const MAX_NAME: usize = 108;

#[derive(Default)]
pub struct Registry {
    abstract_names: RefCell<BTreeMap<Vec<u8>, Weak<UnixSocket>>>,
    /// Files that were in flight to a socket that has closed. They may be sockets in turn, to any
    /// depth, so they are dropped from here by a loop.
    undelivered: RefCell<Vec<Rc<File>>>,
    is_dropping: Cell<bool>,
}

/// A datagram, or a stretch of a stream of which only the start has files.
struct Message {
    bytes: ByteQueue,
    files: Vec<Rc<File>>,
    from: Vec<u8>,
    sender: [u32; 3],
}

#[derive(Default)]
pub struct UnixSocket {
    kind: u32,
    registry: Rc<Registry>,
    /// What follows the family in its address.
    name: RefCell<Vec<u8>>,
    /// Keeps a name in an outside directory cached, and with it the way to this socket.
    node: RefCell<Option<Rc<Inode>>>,
    /// The process, user and group.
    owner: Cell<[u32; 3]>,
    peer: RefCell<Option<Peer>>,
    /// The datagram sockets that have connected to it, and may be waiting for room.
    senders: RefCell<Vec<Weak<UnixSocket>>>,
    /// While it listens: the limit, and the connections that wait.
    backlog: RefCell<Option<(usize, VecDeque<Rc<UnixSocket>>)>>,
    inbox: RefCell<VecDeque<Message>>,
    queued: Cell<usize>,
    reads_no_more: Cell<bool>,
    writes_no_more: Cell<bool>,
    error: Cell<Option<Errno>>,
    options: Options,
    /// The values of `SOL_SOCKET` options.
    settings: RefCell<BTreeMap<u32, u32>>,
    queue: WaitQueue,
}

#[derive(Clone)]
struct Peer {
    socket: Weak<UnixSocket>,
    name: Vec<u8>,
    owner: [u32; 3],
}

fn address_of(name: &[u8]) -> Vec<u8> {
    [
        &FAMILY[..],
        name,
        if name.first().is_some_and(|&it| it != 0) {
            b"\0"
        } else {
            b""
        },
    ]
    .concat()
}

/// An abstract name starts with NUL.
fn name_in(address: &[u8]) -> Result<&[u8]> {
    match address
        .strip_prefix(&FAMILY)
        .filter(|it| it.len() <= MAX_NAME)
        .ok_or(EINVAL)?
    {
        name @ [0, ..] => Ok(name),
        path => Ok(path.split(|&it| it == 0).next().unwrap_or(path)),
    }
}

impl Task<'_> {
    fn identity(&self) -> [u32; 3] {
        let ids = self.process.credentials.borrow();
        [self.process.pid, ids.user.effective, ids.group.effective]
    }

    pub(super) fn unix_socket(&self, kind: u32, protocol: u32) -> Result<Rc<UnixSocket>> {
        require(matches!(protocol, 0 | AF_UNIX), EPROTONOSUPPORT)?;
        require(
            matches!(kind, SOCK_STREAM | SOCK_DGRAM | SOCK_SEQPACKET),
            ESOCKTNOSUPPORT,
        )?;
        let mut socket = UnixSocket::default();
        (socket.kind, socket.registry) = (kind, self.kernel.net.unix.clone());
        socket.owner.set(self.identity());
        Ok(Rc::new(socket))
    }

    pub(super) fn unix_pair(&self, kind: u32, protocol: u32) -> Result<[Rc<UnixSocket>; 2]> {
        let (one, other) = (
            self.unix_socket(kind, protocol)?,
            self.unix_socket(kind, protocol)?,
        );
        one.join(&other);
        other.join(&one);
        Ok([one, other])
    }

    fn find_socket(&self, address: &[u8], kind: u32) -> Result<Rc<UnixSocket>> {
        let found = match name_in(address)? {
            [] => return Err(EINVAL),
            name @ [0, ..] => self
                .kernel
                .net
                .unix
                .abstract_names
                .borrow()
                .get(name)
                .and_then(Weak::upgrade),
            path => {
                let (at, node) = self.walk(AT_FDCWD, path, Follow::Yes)?.existing()?;
                self.check_rights(&node, &at, WRITE)?;
                match &node.body {
                    Body::Socket(socket) => socket.borrow().upgrade(),
                    _ => None,
                }
            }
        };
        found
            .ok_or(ECONNREFUSED)
            .and_then(|it| require(it.kind == kind, EPROTOTYPE).map(|()| it))
    }
}

impl UnixSocket {
    fn join(&self, other: &Rc<Self>) {
        let (name, owner) = (other.name.borrow().clone(), other.owner.get());
        self.peer.replace(Some(Peer {
            socket: Rc::downgrade(other),
            name,
            owner,
        }));
    }

    fn peer(&self) -> Option<Rc<Self>> {
        self.peer.borrow().as_ref()?.socket.upgrade()
    }

    fn wake_senders(&self) {
        let senders = self.senders.borrow();
        senders
            .iter()
            .filter_map(Weak::upgrade)
            .chain(self.peer())
            .for_each(|it| it.queue.wake(WRITABLE));
    }

    fn room(&self) -> usize {
        CAPACITY.saturating_sub(self.queued.get() + self.inbox.borrow().len() * MESSAGE_COST)
    }

    fn stop(&self, reads: bool, writes: bool) {
        self.reads_no_more.update(|it| it || reads);
        self.writes_no_more.update(|it| it || writes);
        self.queue.wake(READABLE | WRITABLE | POLLRDHUP | POLLHUP);
    }

    fn deliver(&self, data: Vec<u8>, files: Vec<Rc<File>>, from: &Self, sender: [u32; 3]) {
        let mut inbox = self.inbox.borrow_mut();
        self.queued.update(|it| it + data.len());
        let continues = |last: &Message| {
            self.kind == SOCK_STREAM
                && files.is_empty()
                && last.files.is_empty()
                && last.sender == sender
        };
        if !inbox.back().is_some_and(continues) {
            inbox.push_back(Message {
                bytes: ByteQueue::default(),
                files,
                from: from.name.borrow().clone(),
                sender,
            });
        }
        inbox.back_mut().expect("there is one now").bytes.push(data);
        self.queue.wake(READABLE);
    }
}

impl Drop for UnixSocket {
    fn drop(&mut self) {
        let (inbox, registry) = (self.inbox.take(), &self.registry);
        if let Some(peer) = self.peer().filter(|_| self.kind != SOCK_DGRAM) {
            peer.error.set((!inbox.is_empty()).then_some(ECONNRESET));
            peer.stop(true, true);
        }
        self.queue.wake(POLLERR);
        self.wake_senders();
        // An accepted socket has its listener's name.
        let (name, mut names) = (self.name.take(), registry.abstract_names.borrow_mut());
        if names.get(&name).is_some_and(|it| it.strong_count() == 0) {
            names.remove(&name);
        }
        drop(names);
        registry
            .undelivered
            .borrow_mut()
            .extend(inbox.into_iter().flat_map(|it| it.files));
        if !registry.is_dropping.replace(true) {
            core::iter::from_fn(|| registry.undelivered.borrow_mut().pop()).for_each(drop);
            registry.is_dropping.set(false);
        }
    }
}

impl Socket for Rc<UnixSocket> {
    fn options(&self) -> &Options {
        &self.options
    }

    fn identity(&self) -> [u32; 3] {
        [AF_UNIX, self.kind, 0]
    }

    fn is_listening(&self) -> bool {
        self.backlog.borrow().is_some()
    }

    fn take_error(&self) -> Option<Errno> {
        self.error.take()
    }

    fn address(&self) -> Vec<u8> {
        address_of(&self.name.borrow())
    }

    fn peer_address(&self) -> Result<Vec<u8>> {
        self.peer
            .borrow()
            .as_ref()
            .map(|it| address_of(&it.name))
            .ok_or(ENOTCONN)
    }

    fn bind(&self, task: &Task, address: &[u8]) -> Result {
        require(self.name.borrow().is_empty(), EINVAL)?;
        let name = match name_in(address)? {
            [] => format!("\0{:05x}", task.kernel.machine.random() % 0x10_0000).into_bytes(),
            name => name.into(),
        };
        if name[0] == 0 {
            let mut names = self.registry.abstract_names.borrow_mut();
            require(!names.contains_key(&name), EADDRINUSE)?;
            names.insert(name.clone(), Rc::downgrade(self));
        } else {
            let made = task.make(
                AT_FDCWD,
                &name,
                NewNode::Plain(S_IFSOCK | 0o777 & !task.process.umask.get()),
            );
            let node = made.map_err(|it| if it == EEXIST { EADDRINUSE } else { it })?;
            if let Body::Socket(slot) = &node.body {
                slot.replace(Rc::downgrade(self));
            }
            self.node.replace(Some(node));
        }
        self.name.replace(name);
        Ok(())
    }

    fn listen(&self, task: &Task, backlog: u32) -> Result {
        require(self.kind != SOCK_DGRAM, EOPNOTSUPP)?;
        require(
            !self.name.borrow().is_empty() && self.peer.borrow().is_none(),
            EINVAL,
        )?;
        self.backlog.borrow_mut().get_or_insert_default().0 = backlog as usize;
        self.owner.set(task.identity());
        Ok(())
    }

    fn connect(&self, task: &Task, address: &[u8]) -> Result {
        if self.kind == SOCK_DGRAM && address.starts_with(&[0, 0]) {
            self.peer.take();
            return Ok(());
        }
        let target = task.find_socket(address, self.kind)?;
        if self.kind == SOCK_DGRAM {
            let mut senders = target.senders.borrow_mut();
            senders.retain(|it| it.upgrade().is_some_and(|it| !Rc::ptr_eq(&it, self)));
            senders.push(Rc::downgrade(self));
            self.join(&target);
            return Ok(());
        }
        require(self.peer.borrow().is_none(), EISCONN)?;
        require(!self.is_listening(), EINVAL)?;
        let mut backlog = target.backlog.borrow_mut();
        let (limit, waiting) = backlog
            .as_mut()
            .filter(|_| !target.reads_no_more.get())
            .ok_or(ECONNREFUSED)?;
        if waiting.len() > *limit {
            target.queue.add(task.thread);
            return Err(EAGAIN);
        }
        let accepted = task.unix_socket(self.kind, 0)?;
        accepted.name.replace(target.name.borrow().clone());
        accepted.owner.set(target.owner.get());
        accepted.settings.replace(target.settings.borrow().clone());
        self.owner.set(task.identity());
        accepted.join(self);
        self.join(&accepted);
        waiting.push_back(accepted);
        target.queue.wake(READABLE);
        self.queue.wake(WRITABLE);
        Ok(())
    }

    fn accept(&self, task: &Task, flags: u32) -> Result<Rc<File>> {
        require(self.kind != SOCK_DGRAM, EOPNOTSUPP)?;
        let accepted = self
            .backlog
            .borrow_mut()
            .as_mut()
            .ok_or(EINVAL)?
            .1
            .pop_front();
        let accepted = accepted.ok_or(if self.reads_no_more.get() {
            EINVAL
        } else {
            EAGAIN
        })?;
        self.queue.wake(0);
        Ok(task.socket_file(flags, accepted))
    }

    fn shut_down(&self, _: &Task, reads: bool, writes: bool) -> Result {
        self.stop(reads, writes);
        self.peer()
            .filter(|_| self.kind != SOCK_DGRAM)
            .inspect(|peer| peer.stop(writes, reads));
        Ok(())
    }

    fn send(&self, task: &Task, from: &mut Buffer, mut envelope: Envelope) -> Result {
        let is_credentials = |it: &Ancillary| it.level != SOL_SOCKET || it.kind == SCM_CREDENTIALS;
        require(envelope.ancillary.iter().all(is_credentials), EINVAL)?;
        let is_connected = self.peer.borrow().is_some();
        let target = match (self.kind, envelope.address.is_empty()) {
            (SOCK_DGRAM, false) => task.find_socket(&envelope.address, self.kind)?,
            (SOCK_STREAM, false) => return Err(if is_connected { EISCONN } else { EOPNOTSUPP }),
            _ if !is_connected => return Err(ENOTCONN),
            (kind, _) => self.peer().ok_or(if kind == SOCK_DGRAM {
                ECONNREFUSED
            } else {
                EPIPE
            })?,
        };
        require(
            !self.writes_no_more.get() && !target.reads_no_more.get(),
            EPIPE,
        )?;
        if self.kind != SOCK_STREAM {
            require(from.left() <= CAPACITY, EMSGSIZE)?;
            if target.room() == 0 {
                target.queue.add(task.thread);
                return Err(EAGAIN);
            }
            let data = from.take_whole(CAPACITY)?;
            from.sent(data.len());
            target.deliver(data, envelope.files, self, task.identity());
            return Ok(());
        }
        while from.left() > 0 {
            require(target.room() > 0, EAGAIN)?;
            target.deliver(
                from.take(target.room())?,
                core::mem::take(&mut envelope.files),
                self,
                task.identity(),
            );
        }
        Ok(())
    }

    fn receive(&self, _: &Task, into: &mut Buffer, peeks: bool) -> Result<Envelope> {
        require(
            self.kind == SOCK_DGRAM || self.peer.borrow().is_some(),
            if self.kind == SOCK_STREAM {
                EINVAL
            } else {
                ENOTCONN
            },
        )?;
        let (mut inbox, mut envelope) = (self.inbox.borrow_mut(), Envelope::default());
        let Some(first) = inbox.front() else {
            self.error.take().map_or(Ok(()), Err)?;
            return require(
                self.reads_no_more.get() || self.kind == SOCK_STREAM && into.left() == 0,
                EAGAIN,
            )
            .map(|()| envelope);
        };
        if !first.from.is_empty() {
            envelope.address = address_of(&first.from);
        }
        if self
            .settings
            .borrow()
            .get(&SO_PASSCRED)
            .is_some_and(|&it| it != 0)
        {
            envelope.ancillary.push(Ancillary {
                level: SOL_SOCKET,
                kind: SCM_CREDENTIALS,
                data: first.sender.as_bytes().into(),
            });
        }
        envelope.len = (self.kind != SOCK_STREAM).then_some(first.bytes.len());
        if peeks {
            envelope.files = first.files.clone();
            return first.bytes.peek(into, usize::MAX).map(|_| envelope);
        }
        // A stream reads on, but not past the bytes that came with files.
        while let Some(message) = inbox.front_mut() {
            let read = message.bytes.read(into, usize::MAX)?;
            envelope.files = core::mem::take(&mut message.files);
            self.queued.update(|it| it - envelope.len.unwrap_or(read));
            let is_used_up = inbox
                .pop_front_if(|it| it.bytes.is_empty() || envelope.len.is_some())
                .is_some();
            if !is_used_up
                || envelope.len.is_some()
                || !envelope.files.is_empty()
                || into.left() == 0
            {
                break;
            }
        }
        self.wake_senders();
        if self.kind != SOCK_STREAM {
            self.queue.wake(0);
        }
        Ok(envelope)
    }

    fn option(&self, level: u32, name: u32) -> Result<Vec<u8>> {
        require(level == SOL_SOCKET, EOPNOTSUPP)?;
        let value = match name {
            SO_PEERCRED => {
                return Ok(self
                    .peer
                    .borrow()
                    .as_ref()
                    .map_or([0, u32::MAX, u32::MAX], |it| it.owner)
                    .as_bytes()
                    .into());
            }
            SO_SNDBUF | SO_RCVBUF => CAPACITY as u32,
            SO_PASSCRED | SO_REUSEADDR | SO_KEEPALIVE => {
                self.settings.borrow().get(&name).copied().unwrap_or(0)
            }
            _ => return Err(ENOPROTOOPT),
        };
        Ok(value.as_bytes().into())
    }

    fn set_option(&self, level: u32, name: u32, value: &[u8]) -> Result {
        require(level == SOL_SOCKET, EOPNOTSUPP)?;
        require(
            matches!(
                name,
                SO_PASSCRED | SO_REUSEADDR | SO_KEEPALIVE | SO_SNDBUF | SO_RCVBUF | SO_LINGER
            ),
            ENOPROTOOPT,
        )?;
        let (value, _) = u32::read_from_prefix(value).map_err(|_| EINVAL)?;
        self.settings.borrow_mut().insert(name, value.min(1));
        Ok(())
    }
}

impl Object for Rc<UnixSocket> {
    fn read(&self, task: &Task, _: &File, into: &mut Buffer, _: Option<u64>) -> Result {
        self.receive(task, into, false).map(drop)
    }

    fn write(&self, task: &Task, _: &File, from: &mut Buffer, _: Option<u64>) -> Result {
        self.send(task, from, Envelope::default())
    }

    fn poll(&self, _: &Task) -> u32 {
        if let Some((_, waiting)) = &*self.backlog.borrow() {
            return when(!waiting.is_empty() || self.reads_no_more.get(), READABLE);
        }
        let is_unconnected = self.kind != SOCK_DGRAM && self.peer.borrow().is_none();
        when(!self.inbox.borrow().is_empty(), READABLE)
            | when(self.reads_no_more.get(), READABLE | POLLRDHUP)
            | when(
                self.reads_no_more.get() && self.writes_no_more.get() || is_unconnected,
                POLLHUP,
            )
            | when(self.error.get().is_some(), POLLERR)
            | when(
                self.peer().is_none_or(|it| it.room() >= CAPACITY / 4),
                WRITABLE,
            )
    }

    fn queue(&self) -> Option<&WaitQueue> {
        Some(&self.queue)
    }

    fn unread(&self, _: &Task, _: &File) -> Result<u64> {
        let first = || self.inbox.borrow().front().map_or(0, |it| it.bytes.len());
        Ok(if self.kind == SOCK_DGRAM {
            first()
        } else {
            self.queued.get()
        } as u64)
    }

    fn socket(&self) -> Option<&dyn Socket> {
        Some(self)
    }
}
