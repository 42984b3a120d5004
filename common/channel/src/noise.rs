//! Noise, from the `snow` crate, and the frames that carry its messages.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use curve25519_dalek::MontgomeryPoint;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, Error, HandshakeState, StatelessTransportState};
use vmpl_abi::enclave::CHANNEL_VERSION;

use crate::Broken;

const PATTERN: &str = "Noise_IK_25519_ChaChaPoly_SHA256";
pub(crate) const TAG: usize = 16;
/// The first message has the most besides its payload: two keys and two tags.
const MAX_OVERHEAD: usize = 2 * (32 + TAG);

/// A frame starts with the length of its body.
pub const PREFIX: usize = 2;
/// With its prefix. No prefix can announce more.
pub const MAX_FRAME: usize = PREFIX + u16::MAX as usize;
/// What one frame of a [`Session`] carries.
pub const MAX_PLAIN: usize = MAX_FRAME - PREFIX - TAG;

/// That of the body that follows.
pub fn frame_len(prefix: [u8; PREFIX]) -> usize {
    u16::from_le_bytes(prefix).into()
}

/// The public half of an X25519 key.
pub fn public_key(secret: &[u8; 32]) -> [u8; 32] {
    MontgomeryPoint::mul_base_clamped(*secret).0
}

/// Every secret gives the same shared key with such a public one.
pub fn has_small_order(key: &[u8; 32]) -> bool {
    MontgomeryPoint(*key).mul_clamped([0; 32]).0 == [0; 32]
}

/// The initiator is the side that knows its `peer`. `random` becomes the ephemeral key.
pub(crate) fn start(
    identity: &[u8; 32],
    secret: &[u8; 32],
    peer: Option<&[u8; 32]>,
    random: [u8; 32],
) -> HandshakeState {
    let prologue = [
        &b"vmpl channel\0"[..],
        &CHANNEL_VERSION.to_le_bytes(),
        identity,
    ]
    .concat();
    let build = || {
        let builder = Builder::with_resolver(PATTERN.parse()?, Box::new(Given(Some(random))));
        let builder = builder.prologue(&prologue)?.local_private_key(secret)?;
        match peer {
            Some(peer) => builder.remote_public_key(peer)?.build_initiator(),
            None => builder.build_responder(),
        }
    };
    build().expect("the pattern and the keys' sizes are fixed")
}

/// Makes a frame of the message that `write` makes of `plain`.
pub(crate) fn write_frame(
    plain: &[u8],
    write: impl FnOnce(&[u8], &mut [u8]) -> Result<usize, Error>,
) -> Vec<u8> {
    let mut frame = vec![0; PREFIX + plain.len() + MAX_OVERHEAD];
    let len = write(plain, &mut frame[PREFIX..]).expect("it is our turn, and the message fits");
    // Noise has no longer message.
    frame[..PREFIX].copy_from_slice(&(len as u16).to_le_bytes());
    frame.truncate(PREFIX + len);
    frame
}

pub(crate) fn read_body(
    body: &[u8],
    read: impl FnOnce(&[u8], &mut [u8]) -> Result<usize, Error>,
) -> Result<Vec<u8>, Broken> {
    let mut plain = vec![0; body.len()];
    let len = read(body, &mut plain).map_err(|_| Broken)?;
    plain.truncate(len);
    Ok(plain)
}

/// Both directions of a visit after its handshake. A frame opens only once, and in its order.
pub struct Session(pub(crate) Direction, pub(crate) Direction);

/// One of them, and how many frames have gone that way. That count is the next nonce.
pub(crate) struct Direction(Arc<StatelessTransportState>, u64);

impl Direction {
    pub(crate) fn seal(&mut self, plain: &[u8]) -> Vec<u8> {
        self.1 += 1;
        write_frame(plain, |from, to| self.0.write_message(self.1 - 1, from, to))
    }

    pub(crate) fn open(&mut self, body: &[u8]) -> Result<Vec<u8>, Broken> {
        read_body(body, |from, to| self.0.read_message(self.1, from, to)).inspect(|_| self.1 += 1)
    }
}

impl Session {
    pub(crate) fn after(handshake: HandshakeState) -> Self {
        let state = handshake.into_stateless_transport_mode();
        let state = Arc::new(state.expect("both messages have passed"));
        Self(Direction(state.clone(), 0), Direction(state, 0))
    }

    /// Returns a whole frame, whose length depends only on that of `plain`.
    ///
    /// # Panics
    ///
    /// If `plain` has more than [`MAX_PLAIN`] bytes.
    pub fn seal(&mut self, plain: &[u8]) -> Vec<u8> {
        self.0.seal(plain)
    }

    /// `body` is a frame without its prefix.
    pub fn open(&mut self, body: &[u8]) -> Result<Vec<u8>, Broken> {
        self.1.open(body)
    }
}

/// `snow`'s own algorithms, with the caller's random bytes. They are enough for one key.
#[derive(Clone)]
struct Given(Option<[u8; 32]>);

impl Random for Given {
    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), Error> {
        let random = self.0.take().filter(|it| it.len() == into.len());
        into.copy_from_slice(&random.ok_or(Error::Rng)?);
        Ok(())
    }
}

impl CryptoResolver for Given {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(self.clone()))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        DefaultResolver.resolve_cipher(choice)
    }
}
