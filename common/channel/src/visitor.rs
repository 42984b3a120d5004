//! The side of an owner, a caller or a verifier. The kernel uses none of it.
//!
//! A [`Service`] must come from evidence that has passed every check: nothing else shows whose keys it has.

use alloc::vec::Vec;

use ed25519_dalek::{Signature, VerifyingKey};
use snow::HandshakeState;
use vmpl_abi::enclave::Service;
use zerocopy::FromBytes;

use crate::keys::program_statement;
use crate::messages::{decode, encode};
use crate::{Answer, Broken, Purpose, ReplyHeader, Session, noise};

/// Whether the bundle's kernel has signed `data` for its program.
pub fn is_from_program(service: &Service, data: &[u8; 64], signature: &[u8; 64]) -> bool {
    let statement = program_statement(&service.identity, data);
    VerifyingKey::from_bytes(&service.signing_key)
        .and_then(|key| key.verify_strict(&statement, &Signature::from_bytes(signature)))
        .is_ok()
}

/// One that awaits the kernel's answer.
pub struct Handshake(HandshakeState);

impl Handshake {
    /// Also returns the frame to send, with its prefix. `secret` is the owner's key, or any for a caller.
    /// `random` must be fresh.
    pub fn start(
        service: &Service,
        purpose: Purpose,
        secret: &[u8; 32],
        random: [u8; 32],
    ) -> (Self, Vec<u8>) {
        let mut state = noise::start(
            &service.identity,
            secret,
            Some(&service.channel_key),
            random,
        );
        let frame = noise::write_frame(&encode(&purpose), |from, to| state.write_message(from, to));
        (Self(state), frame)
    }

    /// Takes the body of the kernel's first frame.
    pub fn finish(mut self, body: &[u8]) -> Result<(Session, Answer), Broken> {
        let plain = noise::read_body(body, |from, to| self.0.read_message(from, to))?;
        Ok((Session::after(self.0), decode(&plain)?))
    }
}

/// What [`secret_lengths`](crate::secret_lengths) reads.
pub fn encode_lengths(lengths: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let word = |len| u32::try_from(len).unwrap_or(u32::MAX).to_le_bytes();
    lengths.into_iter().flat_map(word).collect()
}

/// A service's reply, without its padding.
#[derive(Debug, PartialEq, Eq)]
pub struct Reply {
    pub ending: u32,
    pub status: u32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Reply {
    /// `whole` is the header and the area.
    pub fn parse(whole: &[u8]) -> Result<Self, Broken> {
        let (header, area) = ReplyHeader::read_from_prefix(whole).map_err(|_| Broken)?;
        let (stdout, rest) = area
            .split_at_checked(header.stdout as usize)
            .ok_or(Broken)?;
        let padding = rest
            .len()
            .checked_sub(header.stderr as usize)
            .ok_or(Broken)?;
        Ok(Self {
            ending: header.ending,
            status: header.status,
            stdout: stdout.to_vec(),
            stderr: rest[padding..].iter().rev().copied().collect(),
        })
    }
}
