//! A worker's Linux, and the far end of the channel that it carries.

use vmpl_abi::enclave::Service;
use vmpl_channel::visitor::Handshake;
use vmpl_channel::{Answer, PREFIX, Purpose, public_key, tunnel};
use vmpl_outside::{Receiver, Reply, Sender};

use crate::queue::{Packet, Queue};

type Ends = (
    tunnel::Writer<dyn Sender + Send>,
    tunnel::Reader<dyn Receiver + Send>,
);

pub struct Relay {
    /// The key that shakes hands, and the public one that Linux names to the kernel.
    pub key: [u8; 32],
    pub listed: [u8; 32],
    pub purpose: Purpose,
    pub answer: Option<Answer>,
    /// The ring to the kernel.
    pub inwards: Queue,
    /// All frames so far, of both directions.
    pub carried: Vec<u8>,
    /// How often the kernel has waited for the server.
    pub round_trips: usize,
    pub(crate) outwards: Queue,
    pub(crate) service: Option<Service>,
    handshake: Option<Handshake>,
    ends: Option<Ends>,
    /// Frames on their way to the far end, and from it.
    sent: Queue,
    received: Queue,
}

impl Default for Relay {
    fn default() -> Self {
        let (key, inwards) = ([9; 32], Queue::default());
        inwards.push(Packet::reply(1, Ok(Reply::Work)));
        Self {
            key,
            listed: public_key(&key),
            purpose: Purpose::Job,
            answer: None,
            inwards,
            carried: Vec::new(),
            round_trips: 0,
            outwards: Queue::default(),
            service: None,
            handshake: None,
            ends: None,
            sent: Queue::default(),
            received: Queue::default(),
        }
    }
}

impl Relay {
    /// Gives `requests` what the kernel has sent.
    pub(crate) fn pull(&mut self, requests: &Queue) {
        while let Some(packet) = self.outwards.pop() {
            self.carried.extend(&packet.payload);
            match self.handshake.take() {
                _ if !packet.header.is_empty() => {}
                None if self.ends.is_some() => self.sent.push(packet),
                None => self.greet(),
                Some(handshake) => {
                    let (session, answer) = handshake.finish(&packet.payload).unwrap();
                    let (sender, receiver) = (self.received.sender(), self.sent.receiver());
                    self.ends = Some(tunnel::over(session, sender, receiver));
                    self.answer = Some(answer);
                }
            }
        }
        while let Some((_, reader)) = &mut self.ends
            && let Some(it) = reader.peek().unwrap()
        {
            requests.push(Packet::raw(&it.header.to_vec()).with(&it.payload.to_vec()));
            reader.consume();
        }
    }

    fn greet(&mut self) {
        let service = self
            .service
            .expect("the kernel is ready only after its claim");
        let (handshake, frame) = Handshake::start(&service, self.purpose, &self.key, [3; 32]);
        self.handshake = Some(handshake);
        for payload in [&self.listed, &frame[PREFIX..]] {
            self.inwards.push(Packet::default().with(payload));
        }
    }

    /// Sends the kernel all of `messages`.
    pub(crate) fn push(&mut self, messages: &Queue) {
        let Some((writer, _)) = &mut self.ends else {
            return;
        };
        while let Some(Packet { header, payload }) = messages.pop() {
            writer
                .reserve(payload.len())
                .unwrap()
                .unwrap()
                .write(&payload);
            writer.send(&header, payload.len());
        }
        assert_eq!(writer.flush(), Ok(true));
        while let Some(frame) = self.received.pop() {
            self.carried.extend(&frame.payload);
            self.inwards.push(frame);
        }
    }
}
