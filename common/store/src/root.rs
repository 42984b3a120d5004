//! The first two blocks. Each is a whole copy of the header and of the sealed root.

use vmpl_crypto::{Cipher, derive_key, sha256};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::tree::Top;
use crate::{BLOCK, Error, MIN_SECRET, Result};

const MAGIC: [u8; 8] = *b"VMPLSTOR";
const VERSION: u32 = 1;
const SEALED: usize = BLOCK - size_of::<Header>() - 12 - 16;

/// In clear, and the same for a store's whole life.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 8],
    version: U32,
    salt: [u8; 32],
    key_check: [u8; 32],
    /// Of the fields above. It tells damage from a wrong key, and protects nothing.
    checksum: [u8; 32],
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Root {
    pub commits: U64,
    pub catalog: Top,
    pub map: Top,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Layout {
    header: Header,
    nonce: [u8; 12],
    tag: [u8; 16],
    sealed: [u8; SEALED],
}

impl Header {
    pub fn new(secret: &[u8], salt: [u8; 32]) -> Self {
        let mut header = Self {
            magic: MAGIC,
            version: VERSION.into(),
            salt,
            key_check: derive_key(secret, &salt, b"vmpl store 1 check"),
            checksum: [0; 32],
        };
        header.checksum = header.sum();
        header
    }

    fn sum(&self) -> [u8; 32] {
        sha256(&self.as_bytes()[..core::mem::offset_of!(Self, checksum)])
    }

    pub fn cipher(&self, secret: &[u8]) -> Result<Cipher> {
        if self.magic != MAGIC || self.checksum != self.sum() {
            return Err(Error::Damaged);
        }
        if self.version != VERSION {
            return Err(Error::Version(self.version.get()));
        }
        // The check is public, and says nothing about the key: no need for constant time.
        if secret.len() < MIN_SECRET || self.key_check != Self::new(secret, self.salt).key_check {
            return Err(Error::WrongKey);
        }
        let key = derive_key(secret, &self.salt, b"vmpl store 1 key");
        Ok(Cipher::new(&key))
    }
}

impl Root {
    pub fn seal(&self, header: Header, cipher: &Cipher, nonce: [u8; 12]) -> [u8; BLOCK] {
        let mut sealed = [0; SEALED];
        sealed[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        let tag = cipher.seal(&nonce, header.as_bytes(), &mut sealed);
        transmute!(Layout {
            header,
            nonce,
            tag,
            sealed
        })
    }

    fn open(block: &[u8; BLOCK], secret: &[u8]) -> Result<(Header, Self)> {
        let mut it: Layout = transmute!(*block);
        let cipher = it.header.cipher(secret)?;
        if !cipher.open(&it.nonce, it.header.as_bytes(), &mut it.sealed, &it.tag) {
            return Err(Error::Damaged);
        }
        let (root, _) = Self::read_from_prefix(&it.sealed).or(Err(Error::Damaged))?;
        Ok((it.header, root))
    }

    /// The later of the copies that are whole, and which one it is.
    pub fn latest(copies: &[[u8; BLOCK]; 2], secret: &[u8]) -> Result<(usize, (Header, Self))> {
        let [first, second] = copies.each_ref().map(|it| Self::open(it, secret));
        match (first, second) {
            // A later version may have moved on from the copy that this one can read.
            (Err(error @ Error::Version(_)), _) | (_, Err(error @ Error::Version(_))) => Err(error),
            (Ok(first), Ok(second)) if second.1.commits > first.1.commits => Ok((1, second)),
            (Ok(first), _) => Ok((0, first)),
            (_, Ok(second)) => Ok((1, second)),
            (Err(Error::Damaged), Err(error)) | (Err(error), _) => Err(error),
        }
    }
}
