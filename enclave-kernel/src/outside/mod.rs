//! The kernel's end of the outside protocol.
//!
//! Everything from the server passes through here first. Once it has said something that no honest
//! Linux could, every request fails and no program code runs again.

mod bulk;
mod events;
mod handle;

use core::cell::OnceCell;

use vmpl_outside::{
    Attributes, Ending, Event, Garbled, HandleId, MAX_HEADER, MAX_PAYLOAD, Message, News, Position,
    Receiver, Reply, Request, Sender, ToKernel, ToServer,
};

pub use bulk::BulkFile;
pub use handle::{Connection, Handle};

use crate::Machine;
use crate::memory::Piece;
use crate::prelude::*;

pub struct Link {
    machine: Rc<dyn Machine>,
    wire: RefCell<Wire>,
    /// They wait for the end of the current syscall, so that nothing changes under it.
    events: RefCell<VecDeque<(Event, Vec<u8>)>>,
    handles: RefCell<BTreeMap<HandleId, Weak<Handle>>>,
    newest_handle: Cell<HandleId>,
    /// Whether the server has been sent anything since this was last cleared.
    has_posted: Cell<bool>,
    lie: Cell<Option<&'static str>>,
    is_severed: Cell<bool>,
    /// The server is on another machine, so a round trip is dear and bytes are cheap.
    pub is_remote: bool,
    /// How often the server has said that something watched has changed.
    pub changes: Cell<u64>,
    /// That count when the last call was made. Its reply may be older than any later change.
    pub changes_at_call: Cell<u64>,
    /// In nanoseconds: how long a remote server has kept the kernel waiting.
    pub waited: Cell<u64>,
    /// By the machine's count: when it was last given a sign of life.
    pub alive_at: Cell<u64>,
}

/// The payload of a reply, once that has come.
pub type Pending = OnceCell<Result<Vec<u8>>>;

struct Wire {
    sender: Box<dyn Sender>,
    receiver: Box<dyn Receiver>,
    /// The private copy of a header, on its way in or out.
    header: Box<[u8]>,
    calls: u64,
    /// The calls that nobody is waiting for yet, in order.
    early: VecDeque<(u64, Rc<Pending>)>,
    /// The last write is not sent yet, so that the next can join it.
    unsent: Option<Unsent>,
}

struct Unsent {
    handle: HandleId,
    at: Position,
    len: usize,
}

/// In place of either ring.
struct Severed;

impl Sender for Severed {
    fn reserve(&mut self, _: usize) -> core::result::Result<Option<&Bytes>, Garbled> {
        Ok(None)
    }

    fn send(&mut self, _: &[u8], _: usize) {}
}

impl Receiver for Severed {
    fn peek(&mut self) -> core::result::Result<Option<Message<'_>>, Garbled> {
        Ok(None)
    }

    fn consume(&mut self) {}
}

impl Wire {
    fn send(&mut self, call: Option<u64>, request: Request, len: usize) {
        let header = postcard::to_slice(&ToServer { call, request }, &mut self.header);
        self.sender
            .send(header.expect("no request has more than two paths"), len);
    }

    fn send_write(&mut self) {
        if let Some(Unsent { handle, at, len }) = self.unsent.take() {
            self.send(None, Request::Write { handle, at }, len);
        }
    }
}

impl Link {
    pub fn new(
        machine: Rc<dyn Machine>,
        sender: Box<dyn Sender>,
        receiver: Box<dyn Receiver>,
        is_remote: bool,
    ) -> Rc<Self> {
        Rc::new(Self {
            machine,
            wire: RefCell::new(Wire {
                sender,
                receiver,
                header: vec![0; MAX_HEADER].into(),
                calls: 0,
                early: VecDeque::new(),
                unsent: None,
            }),
            events: RefCell::default(),
            handles: RefCell::default(),
            newest_handle: Cell::new(HandleId(0)),
            has_posted: Cell::new(false),
            lie: Cell::new(None),
            is_severed: Cell::new(false),
            is_remote,
            changes: Cell::new(0),
            changes_at_call: Cell::new(0),
            waited: Cell::new(0),
            alive_at: Cell::new(0),
        })
    }

    /// For good. Every request then fails with EPERM, and nothing more is heard. Returns the transport.
    pub fn sever(&self) -> (Box<dyn Sender>, Box<dyn Receiver>) {
        let mut wire = self.wire.borrow_mut();
        wire.early.clear();
        self.is_severed.set(true);
        self.events.take();
        let sender = core::mem::replace(&mut wire.sender, Box::new(Severed));
        (
            sender,
            core::mem::replace(&mut wire.receiver, Box::new(Severed)),
        )
    }

    /// A write asks first, since what it has taken from the program counts as written.
    pub fn check_not_severed(&self) -> Result {
        require(!self.is_severed.get(), EPERM)
    }

    pub fn lie(&self) -> Option<&'static str> {
        self.lie.get()
    }

    /// Ends the enclave. The error only unwinds the current call: no program sees it.
    pub fn caught(&self, lie: &'static str) -> Errno {
        self.lie.set(self.lie.get().or(Some(lie)));
        EIO
    }

    pub fn believe(&self, is_possible: bool, lie: &'static str) -> Result {
        if is_possible {
            Ok(())
        } else {
            Err(self.caught(lie))
        }
    }

    /// For a reply of another kind than its request gets.
    pub fn misfit(&self) -> Errno {
        self.caught("a reply does not fit its request")
    }

    fn garbled(&self, _: Garbled) -> Errno {
        self.caught(match self.is_remote {
            true => "a frame is not authentic, or is malformed",
            false => "the ring is garbled",
        })
    }

    /// Returns whether the transport holds nothing back any more.
    fn push_out(&self, wire: &mut Wire) -> bool {
        wire.sender.flush().map_err(|it| self.garbled(it)) != Ok(false)
    }

    /// Sends what is held back. Returns whether the server must be told that it has work.
    pub fn flush(&self) -> bool {
        let mut wire = self.wire.borrow_mut();
        wire.send_write();
        let is_behind = !self.push_out(&mut wire);
        // The server stops at a call whose reply it has no room for, and must be told again.
        (self.has_posted.take() || is_behind || !wire.early.is_empty()) && !wire.sender.is_polled()
    }

    /// Has Linux pass on what has been posted, in the middle of a call.
    pub fn pass_on(&self) {
        self.wait_for_server(&mut self.wire.borrow_mut());
    }

    /// The last request. No reply may be left to hold it up, since nobody will make room for one.
    pub fn end(&self, ending: Ending) {
        let last = self.wire.borrow().early.back().map(|it| it.1.clone());
        last.inspect(|it| _ = self.wait_for(it));
        self.post(Request::End(ending));
        let wire = &mut *self.wire.borrow_mut();
        while !self.push_out(wire) && self.take_events(wire).is_ok() {
            self.wait_for_server(wire);
        }
    }

    pub fn post(&self, request: Request) {
        self.post_with(request, &[]);
    }

    pub fn post_with(&self, request: Request, payload: &[u8]) {
        // It fails only when the enclave is ending.
        let _ = self.send(&mut self.wire.borrow_mut(), None, request, payload);
    }

    /// Posts a write of at most [`MAX_PAYLOAD`] bytes, which the server makes in one piece.
    pub fn write(&self, handle: HandleId, at: Position, pieces: &[Piece]) -> Result {
        let wire = &mut *self.wire.borrow_mut();
        let added: usize = pieces.iter().map(|piece| piece.len()).sum();
        let joins = |last: &Unsent| {
            let next = match last.at {
                Position::At(offset) => Position::At(offset + last.len as u64),
                other => other,
            };
            (last.handle, next) == (handle, at) && last.len + added <= MAX_PAYLOAD
        };
        if !wire.unsent.as_ref().is_some_and(joins) {
            wire.send_write();
        }
        let mut unsent = wire.unsent.take().unwrap_or(Unsent { handle, at, len: 0 });
        self.with_room(wire, MAX_PAYLOAD, |room| {
            for piece in pieces {
                room.part(unsent.len..).copy_from(piece);
                unsent.len += piece.len();
            }
        })?;
        wire.unsent = Some(unsent);
        Ok(())
    }

    /// Makes a call whose reply has no payload.
    pub fn call(&self, request: Request) -> Result<Reply> {
        self.exchange(request, &[], 0, |reply, _| Ok(reply))
    }

    /// Makes a call that only succeeds or fails.
    pub fn order(&self, request: Request) -> Result {
        match self.call(request)? {
            Reply::Done => Ok(()),
            _ => Err(self.misfit()),
        }
    }

    /// The same, for one that also gets the attributes of a watched file. They are yet to be checked.
    pub fn order_on_file(&self, request: Request) -> Result<Option<Attributes>> {
        match self.call(request)? {
            Reply::Done => Ok(None),
            Reply::Attributes(attributes) if attributes.is_watched => Ok(Some(attributes)),
            _ => Err(self.misfit()),
        }
    }

    /// Makes a call whose reply is nothing but a payload.
    pub fn fetch(&self, request: Request) -> Result<Vec<u8>> {
        self.trade(request, &[], MAX_PAYLOAD)
    }

    /// The same, with a payload each way.
    pub fn trade(&self, request: Request, payload: &[u8], limit: usize) -> Result<Vec<u8>> {
        self.exchange(request, payload, limit, |reply, payload| match reply {
            Reply::Done => Ok(payload.to_vec()),
            _ => Err(self.misfit()),
        })
    }

    /// Makes a call, and gives `take` the reply, whose payload has at most `limit` bytes. `take`
    /// cannot make a request, and so can neither touch a program's memory nor drop a handle.
    pub fn exchange<T>(
        &self,
        request: Request,
        payload: &[u8],
        limit: usize,
        take: impl FnOnce(Reply, &Bytes) -> Result<T>,
    ) -> Result<T> {
        let wire = &mut *self.wire.borrow_mut();
        wire.calls += 1;
        let expected = wire.calls;
        self.changes_at_call.set(self.changes.get());
        self.send(wire, Some(expected), request, payload)?;
        let mut take = Some(take);
        loop {
            self.wait_for_server(wire);
            let outcome = self.receive(wire, |call, result, payload| {
                self.believe(call == expected, "a reply is out of turn")?;
                self.believe(payload.len() <= limit, "a reply is longer than its buffer")?;
                let reply = result.map_err(|errno| self.checked(errno))?;
                if let Reply::Opened(handle, _) | Reply::Socket(handle) = reply {
                    self.admit(handle)?;
                }
                take.take().expect("the first reply ends the call")(reply, payload)
            })?;
            if let Some(outcome) = outcome {
                self.has_posted.set(false);
                return outcome;
            }
        }
    }

    /// Makes a call whose reply is a payload, and does not wait for that.
    pub fn call_early(&self, request: Request) -> Rc<Pending> {
        let (wire, pending) = (&mut *self.wire.borrow_mut(), Rc::new(Pending::new()));
        wire.calls += 1;
        match self.send(wire, Some(wire.calls), request, &[]) {
            Ok(()) => wire.early.push_back((wire.calls, pending.clone())),
            Err(errno) => drop(pending.set(Err(errno))),
        }
        pending
    }

    pub fn wait_for<'a>(&self, pending: &'a Pending) -> Result<&'a [u8]> {
        let wire = &mut *self.wire.borrow_mut();
        loop {
            self.take_events(wire)?;
            require(self.lie().is_none(), EIO)?;
            match pending.get() {
                Some(result) => return result.as_deref().map_err(|it| *it),
                None => self.wait_for_server(wire),
            }
        }
    }

    fn wait_for_server(&self, wire: &mut Wire) {
        if self.is_remote {
            self.push_out(wire);
            let start = self.machine.nanoseconds();
            self.machine.wait_for_server();
            self.alive_at.set(self.machine.nanoseconds());
            let time = self.alive_at.get().saturating_sub(start);
            self.waited.update(|it| it.saturating_add(time));
        } else if wire.sender.is_polled() {
            self.machine.relax();
        } else {
            self.machine.wait_for_server();
        }
    }

    /// An error number that has come from outside.
    pub fn checked(&self, errno: Errno) -> Errno {
        match errno.is_real() && errno != EFAULT {
            true => errno,
            false => self.caught("a reply has an impossible error number"),
        }
    }

    /// Two of the program's descriptors must never turn out to be one.
    fn admit(&self, handle: HandleId) -> Result {
        self.believe(
            handle > self.newest_handle.replace(handle),
            "a handle came twice",
        )
    }

    fn send(&self, wire: &mut Wire, call: Option<u64>, request: Request, payload: &[u8]) -> Result {
        wire.send_write();
        self.with_room(wire, payload.len(), |room| room.write(payload))?;
        wire.send(call, request, payload.len());
        Ok(())
    }

    fn with_room(&self, wire: &mut Wire, len: usize, fill: impl FnOnce(&Bytes)) -> Result {
        self.check_not_severed()?;
        self.has_posted.set(true);
        while self.lie().is_none() {
            let room = wire.sender.reserve(len).map_err(|it| self.garbled(it))?;
            if let Some(room) = room {
                fill(room);
                return Ok(());
            }
            // The server may in turn be waiting for room.
            self.wait_for_server(wire);
            self.take_events(wire)?;
        }
        Err(EIO)
    }

    fn take_events(&self, wire: &mut Wire) -> Result {
        let unasked = self.receive(wire, |_, _, _| ())?;
        self.believe(unasked.is_none(), "a reply came unasked")
    }

    /// Queues events up to the first reply, which goes to `take`.
    fn receive<T>(
        &self,
        wire: &mut Wire,
        mut take: impl FnMut(u64, Result<Reply>, &Bytes) -> T,
    ) -> Result<Option<T>> {
        while let Some(message) = wire.receiver.peek().map_err(|it| self.garbled(it))? {
            let header = &mut wire.header[..message.header.len()];
            message.header.read(header);
            let decoded = postcard::from_bytes(header);
            let decoded = decoded.map_err(|_| self.caught("a message is malformed"))?;
            // It cannot wait with the other events: what comes after it may be the effect of that change.
            if let ToKernel::Event(Event::Changed)
            | ToKernel::Reply {
                has_changed: true, ..
            } = decoded
            {
                self.changes.update(|it| it + 1);
            }
            match decoded {
                ToKernel::Reply { call, result, .. }
                    if wire.early.front().is_some_and(|it| it.0 == call) =>
                {
                    let payload = result.map(|_| message.payload.to_vec());
                    let (_, pending) = wire.early.pop_front().expect("it has one");
                    drop(pending.set(payload.map_err(|errno| self.checked(errno))));
                    wire.receiver.consume();
                }
                ToKernel::Reply { call, result, .. } => {
                    let taken = take(call, result, message.payload);
                    wire.receiver.consume();
                    return Ok(Some(taken));
                }
                ToKernel::Event(event) => {
                    if let Event::Handle(_, News::Accepted { handle, .. })
                    | Event::Visitor(handle) = event
                    {
                        self.admit(handle)?;
                    }
                    self.events
                        .borrow_mut()
                        .push_back((event, message.payload.to_vec()));
                    wire.receiver.consume();
                    self.machine.relax();
                }
            }
        }
        Ok(None)
    }
}
