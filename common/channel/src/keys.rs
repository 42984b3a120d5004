//! The enclave kernel's side: its keys for this boot, and the only two things that it does with them.

use alloc::boxed::Box;
use alloc::vec::Vec;

use ed25519_dalek::{Signer, SigningKey};
use snow::HandshakeState;
use vmpl_abi::enclave::Service;

use crate::messages::{decode, encode};
use crate::noise::{self, public_key};
use crate::{Answer, Broken, Purpose, Session};

pub struct Keys {
    signing: SigningKey,
    channel: [u8; 32],
    service: Service,
}

/// What is signed for a program. It names its purpose, so that it can never stand for the kernel's own word.
pub(crate) fn program_statement(identity: &[u8; 32], data: &[u8; 64]) -> Vec<u8> {
    [&b"vmpl statement 1\0program\0"[..], identity, data].concat()
}

impl Keys {
    pub fn new(random: [u8; 64], identity: [u8; 32], is_debug: bool) -> Self {
        let halves = random.as_chunks().0;
        let (signing, channel) = (SigningKey::from_bytes(&halves[0]), halves[1]);
        let service = Service {
            version: Service::VERSION,
            flags: if is_debug { Service::DEBUG } else { 0 },
            identity,
            signing_key: signing.verifying_key().to_bytes(),
            channel_key: public_key(&channel),
        };
        Self {
            signing,
            channel,
            service,
        }
    }

    /// What the monitor is to vouch for.
    pub fn service(&self) -> Service {
        self.service
    }

    pub fn sign_for_program(&self, data: &[u8; 64]) -> [u8; 64] {
        let statement = program_statement(&self.service.identity, data);
        self.signing.sign(&statement).to_bytes()
    }

    /// Takes the body of a visitor's first frame. `random` must be fresh: it is what makes a replay useless.
    pub fn greet(&self, body: &[u8], random: [u8; 32]) -> Result<Greeting, Broken> {
        let mut handshake = noise::start(&self.service.identity, &self.channel, None, random);
        let purpose = decode(&noise::read_body(body, |from, to| {
            handshake.read_message(from, to)
        })?)?;
        let key = handshake.get_remote_static().ok_or(Broken)?;
        let key: [u8; 32] = key.try_into().map_err(|_| Broken)?;
        // Anyone can pose as a key of small order, such as the zeros that a bundle might have for its owner.
        if noise::has_small_order(&key) {
            return Err(Broken);
        }
        Ok(Greeting {
            handshake: Box::new(handshake),
            purpose,
            key,
        })
    }
}

/// A visitor's first message. It may be a replay, so nothing may be done for it but to answer.
pub struct Greeting {
    handshake: Box<HandshakeState>,
    purpose: Purpose,
    key: [u8; 32],
}

impl Greeting {
    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    /// Only the holder of this key can send a frame that the session opens.
    pub fn key(&self) -> [u8; 32] {
        self.key
    }

    /// Also returns the frame to send, with its prefix.
    pub fn answer(mut self, answer: Answer) -> (Session, Vec<u8>) {
        let frame = noise::write_frame(&encode(&answer), |from, to| {
            self.handshake.write_message(from, to)
        });
        (Session::after(*self.handshake), frame)
    }
}
