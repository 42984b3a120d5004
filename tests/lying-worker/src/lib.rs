//! A worker that sends whatever a test likes, straight to a [`Server`] with a [`View`] of temporary directories.

pub mod fuzz;
mod tree;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use vmpl_outside::{
    Attributes, Errno, Event, Garbled, HandleId, Launch, MAX_PAYLOAD, Message, OpenFlags, Position,
    Question, Receiver, Reply, Report, Request, Sender, Target, ToKernel, ToServer,
};
use vmpl_server::{Breach, Server, Supervisor, View};
use vmpl_shared::Bytes;

pub use tree::{SECRET, Tree};

pub type Result<T> = std::result::Result<T, Errno>;
/// How many messages the server can send before the worker must read.
const CAPACITY: usize = 64;

/// Headers and payloads on their way.
#[derive(Clone, Default)]
struct Queue(Arc<Mutex<VecDeque<[Vec<u8>; 2]>>>);

impl Queue {
    fn messages(&self) -> MutexGuard<'_, VecDeque<[Vec<u8>; 2]>> {
        self.0.lock().unwrap()
    }
}

/// The server's end of a queue, with the message that it works on.
struct End(Queue, [Vec<u8>; 2]);

impl Sender for End {
    fn reserve(&mut self, len: usize) -> std::result::Result<Option<&Bytes>, Garbled> {
        let has_room = self.0.messages().len() < CAPACITY;
        Ok(has_room.then(|| Bytes::from_mut(&mut self.1[1][..len])))
    }

    fn send(&mut self, header: &[u8], len: usize) {
        let message = [header.into(), self.1[1][..len].into()];
        self.0.messages().push_back(message);
    }
}

impl Receiver for End {
    fn peek(&mut self) -> std::result::Result<Option<Message<'_>>, Garbled> {
        let Some(message) = self.0.messages().front().cloned() else {
            return Ok(None);
        };
        self.1 = message;
        let [header, payload] = self.1.each_mut().map(|it| Bytes::from_mut(it));
        Ok(Some(Message { header, payload }))
    }

    fn consume(&mut self) {
        self.0.messages().pop_front();
    }
}

/// A supervisor that keeps nothing.
pub struct Deaf;

impl Supervisor for Deaf {
    fn report(&mut self, _: Report, _: Vec<u8>, _: bool) -> Option<Question> {
        None
    }
}

pub struct Worker {
    pub server: Server,
    requests: Queue,
    answers: Queue,
    /// Of the last reply.
    pub payload: Vec<u8>,
    /// The payloads of all events.
    pub data: Vec<u8>,
    /// All but the date, in order. A reply that tells of a change adds [`Event::Changed`].
    pub events: Vec<Event>,
}

impl Worker {
    pub fn new(view: View) -> Self {
        Self::with_streams(view, Vec::new())
    }

    /// Their handles count up from 1.
    pub fn with_streams(view: View, streams: Vec<OwnedFd>) -> Self {
        let (requests, answers) = (Queue::default(), Queue::default());
        let sender = Box::new(End(answers.clone(), [Vec::new(), vec![0; MAX_PAYLOAD]]));
        let receiver = Box::new(End(requests.clone(), Default::default()));
        let (launch, streams) = (Launch::default(), (0..).zip(streams).collect());
        let mut server = Server::new(sender, receiver, launch, streams, Box::new(Deaf)).unwrap();
        server.show(view).unwrap();
        Self {
            server,
            requests,
            answers,
            payload: Vec::new(),
            data: Vec::new(),
            events: Vec::new(),
        }
    }

    /// Has the server obey, and reads nothing.
    pub fn send(
        &mut self,
        call: Option<u64>,
        request: Request,
        payload: &[u8],
    ) -> std::result::Result<(), Breach> {
        let header = postcard::to_stdvec(&ToServer { call, request }).unwrap();
        self.requests.messages().push_back([header, payload.into()]);
        self.server.serve().map(drop)
    }

    /// Reads all that has come, and returns the reply if there is one.
    pub fn receive(&mut self) -> Option<Result<Reply>> {
        let mut reply = None;
        for [header, payload] in self.answers.messages().drain(..) {
            match postcard::from_bytes(&header).unwrap() {
                ToKernel::Event(Event::Date(_)) => {}
                ToKernel::Event(event) => {
                    self.events.push(event);
                    self.data.extend(payload);
                }
                ToKernel::Reply {
                    result,
                    has_changed,
                    ..
                } => {
                    self.events.extend(has_changed.then_some(Event::Changed));
                    (reply, self.payload) = (Some(result), payload);
                }
            }
        }
        reply
    }

    /// Lets the server look for news, and returns the events since the last time.
    pub fn news(&mut self) -> Vec<Event> {
        self.server.collect_news(Some(Duration::ZERO));
        self.server.serve().unwrap();
        self.receive();
        std::mem::take(&mut self.events)
    }

    pub fn call(&mut self, request: Request) -> Result<Reply> {
        self.send(Some(1), request, &[]).unwrap();
        self.receive().expect("a call gets a reply")
    }

    pub fn open(&mut self, path: &str, flags: OpenFlags) -> Result<HandleId> {
        self.open_target(Target::Path(path.as_bytes()), flags)
    }

    /// The start of the file becomes the payload.
    pub fn open_target(&mut self, target: Target, flags: OpenFlags) -> Result<HandleId> {
        let request = Request::Open {
            target,
            flags,
            mode: 0o6755,
            ahead: 4096,
        };
        match self.call(request)? {
            Reply::Opened(handle, _) => Ok(handle),
            other => panic!("{other:?}"),
        }
    }

    pub fn write(&mut self, handle: HandleId, at: Position, bytes: &[u8]) {
        (self.send(None, Request::Write { handle, at }, bytes)).unwrap();
        self.receive();
    }

    pub fn stat(&mut self, path: &str) -> Result<Attributes> {
        self.attributes(Request::Stat(Target::Path(path.as_bytes())))
    }

    pub fn attributes(&mut self, request: Request) -> Result<Attributes> {
        match self.call(request)? {
            Reply::Attributes(attributes) => Ok(attributes),
            other => panic!("{other:?}"),
        }
    }
}
