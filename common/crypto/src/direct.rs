//! The calls of the crates.

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use hkdf::Hkdf;
use sha2::{Digest, Sha256};

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    Sha256::digest(bytes).into()
}

/// HKDF-SHA256.
pub fn derive_key(secret: &[u8], salt: &[u8], purpose: &[u8]) -> [u8; 32] {
    let mut key = [0; 32];
    let expanded = Hkdf::<Sha256>::new(Some(salt), secret).expand(purpose, &mut key);
    expanded.expect("HKDF can make 32 bytes");
    key
}

/// AES-256-GCM.
pub struct Cipher(Aes256Gcm);

impl Cipher {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(Aes256Gcm::new(key.into()))
    }

    /// Encrypts `data`, and returns the tag. A nonce must be used only once with a key.
    pub fn seal(&self, nonce: &[u8; 12], associated: &[u8], data: &mut [u8]) -> [u8; 16] {
        self.0
            .encrypt_in_place_detached(nonce.into(), associated, data)
            .expect("no message has 64 GiB")
            .into()
    }

    /// Decrypts `data` if the tag is right, and otherwise leaves it as it is.
    #[must_use]
    pub fn open(
        &self,
        nonce: &[u8; 12],
        associated: &[u8],
        data: &mut [u8],
        tag: &[u8; 16],
    ) -> bool {
        self.0
            .decrypt_in_place_detached(nonce.into(), associated, data, tag.into())
            .is_ok()
    }
}
