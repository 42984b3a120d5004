//! A bundle whose `owner` is all zeros must have no owner, and not everyone.

use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, Error};
use vmpl_channel::{Keys, public_key};

/// A public key, and the result of its exchange with the kernel's.
#[derive(Clone, Copy)]
struct Known([u8; 32], [u8; 32]);

impl Dh for Known {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        32
    }

    fn priv_len(&self) -> usize {
        32
    }

    fn set(&mut self, _: &[u8]) {}

    fn generate(&mut self, _: &mut dyn Random) -> Result<(), Error> {
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        &self.0
    }

    fn privkey(&self) -> &[u8] {
        &[]
    }

    fn dh(&self, _: &[u8], out: &mut [u8]) -> Result<(), Error> {
        out[..32].copy_from_slice(&self.1);
        Ok(())
    }
}

impl Random for Known {
    fn try_fill_bytes(&mut self, _: &mut [u8]) -> Result<(), Error> {
        Err(Error::Rng)
    }
}

impl CryptoResolver for Known {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(*self))
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::new(*self))
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        DefaultResolver.resolve_cipher(choice)
    }
}

#[test]
fn nobody_can_greet_with_a_key_of_small_order() {
    let keys = Keys::new([1; 64], [2; 32], false);
    let kernels = keys.service().channel_key;
    let prologue = [&b"vmpl channel\0\x01\0\0\0"[..], &[2; 32]].concat();
    let is_greeted = |pair: Known| -> Result<bool, Error> {
        let builder =
            Builder::with_resolver("Noise_IK_25519_ChaChaPoly_SHA256".parse()?, Box::new(pair));
        let builder = builder.prologue(&prologue)?.local_private_key(&[0; 32])?;
        let mut body = [0; 200];
        let len = builder
            .remote_public_key(&kernels)?
            .build_initiator()?
            .write_message(&[0], &mut body)?;
        Ok(keys.greet(&body[..len], [3; 32]).is_ok())
    };
    // The control: an ordinary key.
    let shared = curve25519_dalek::MontgomeryPoint(kernels).mul_clamped([4; 32]);
    assert_eq!(is_greeted(Known(public_key(&[4; 32]), shared.0)), Ok(true));
    assert_eq!(is_greeted(Known([0; 32], [0; 32])), Ok(false));
}
