//! A transport in plain memory, whose messages a test can get at.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use vmpl_outside::{
    Errno, Event, Garbled, MAX_HEADER, MAX_PAYLOAD, Message, Receiver, Reply, Request, Sender,
    ToKernel, ToServer,
};
use vmpl_shared::Bytes;

#[derive(Clone, Debug, Default)]
pub struct Packet {
    pub header: Vec<u8>,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn raw(header: &[u8]) -> Self {
        Self {
            header: header.into(),
            payload: Vec::new(),
        }
    }

    /// One that breaks the framing.
    pub fn garbled() -> Self {
        Self::raw(&[0; MAX_HEADER + 1])
    }

    pub fn request(call: Option<u64>, request: Request) -> Self {
        Self::raw(&postcard::to_stdvec(&ToServer { call, request }).unwrap())
    }

    pub fn reply(call: u64, result: Result<Reply, Errno>) -> Self {
        let reply = ToKernel::Reply {
            call,
            result,
            has_changed: false,
        };
        Self::raw(&postcard::to_stdvec(&reply).unwrap())
    }

    pub fn event(event: Event) -> Self {
        Self::raw(&postcard::to_stdvec(&ToKernel::Event(event)).unwrap())
    }

    pub fn with(mut self, payload: &[u8]) -> Self {
        self.payload = payload.into();
        self
    }

    /// `None` for an event.
    pub fn as_reply(&self) -> Option<(u64, Result<Reply, Errno>)> {
        match postcard::from_bytes(&self.header).unwrap() {
            ToKernel::Reply { call, result, .. } => Some((call, result)),
            ToKernel::Event(_) => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Queue(Arc<Mutex<VecDeque<Packet>>>);

impl Queue {
    pub fn push(&self, packet: Packet) {
        self.0.lock().unwrap().push_back(packet);
    }

    pub fn pop(&self) -> Option<Packet> {
        self.0.lock().unwrap().pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().unwrap().is_empty()
    }

    pub fn sender(&self) -> Box<dyn Sender + Send> {
        Box::new(Writer(self.clone(), vec![0; MAX_PAYLOAD]))
    }

    pub fn receiver(&self) -> Box<dyn Receiver + Send> {
        Box::new(Reader(self.clone(), None))
    }
}

struct Writer(Queue, Vec<u8>);

impl Sender for Writer {
    fn reserve(&mut self, len: usize) -> Result<Option<&Bytes>, Garbled> {
        Ok(Some(Bytes::from_mut(&mut self.1[..len])))
    }

    fn send(&mut self, header: &[u8], len: usize) {
        self.0.push(Packet::raw(header).with(&self.1[..len]));
    }
}

struct Reader(Queue, Option<Packet>);

impl Receiver for Reader {
    fn peek(&mut self) -> Result<Option<Message<'_>>, Garbled> {
        self.1 = self.1.take().or_else(|| self.0.pop());
        let Some(Packet { header, payload }) = &mut self.1 else {
            return Ok(None);
        };
        if header.len() > MAX_HEADER || payload.len() > MAX_PAYLOAD {
            return Err(Garbled);
        }
        Ok(Some(Message {
            header: Bytes::from_mut(header),
            payload: Bytes::from_mut(payload),
        }))
    }

    fn consume(&mut self) {
        self.1 = None;
    }
}
