//! A bundle: one program, with all that decides what it does.
//!
//! ```text
//! header | manifest | table of hashes | contents of the trusted files
//! ```
//!
//! The bundle's [`Identity`] is the hash of its header and manifest. The manifest has a hash for each page
//! of the table, and the table one for each chunk of each file. So the identity covers every byte, and yet
//! a chunk can be checked without reading the others.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod check;
mod manifest;

use alloc::vec::Vec;

pub use check::{DIRECTORY, SECRETS, is_name, is_within};
pub use manifest::*;

pub type Hash = [u8; 32];

const MAGIC: [u8; 8] = *b"vmplbndl";
pub const VERSION: u32 = 1;
/// The magic number, the version and the length of the manifest.
pub const HEADER_SIZE: usize = 16;
pub const MAX_MANIFEST: usize = 32 << 20;
/// So much of a file has one hash. Its last chunk may be shorter.
pub const CHUNK: u64 = 32 << 10;
/// So many hashes of the table have one in the manifest. The last page may be shorter.
pub const HASHES_PER_PAGE: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity(pub Hash);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is not a bundle")]
    NotABundle,
    #[error("it has format {0}, and this vmpl reads only {VERSION}")]
    Version(u32),
    #[error("it is damaged")]
    Damaged,
    #[error("{0}")]
    Unsound(&'static str),
}

/// The header and the manifest, checked.
#[derive(Clone, Debug)]
pub struct Head {
    pub identity: Identity,
    pub manifest: Manifest,
    /// Where the table starts.
    pub len: u64,
}

impl Head {
    /// How many bytes the head has whose first ones these are.
    pub fn len_from(start: &[u8]) -> Result<usize, Error> {
        let header = start.first_chunk::<HEADER_SIZE>();
        let header = header.filter(|it| it.starts_with(&MAGIC));
        let words = header.ok_or(Error::NotABundle)?.as_chunks().0;
        match [words[2], words[3]].map(u32::from_le_bytes) {
            [VERSION, len] if len as usize <= MAX_MANIFEST => Ok(HEADER_SIZE + len as usize),
            [VERSION, _] => Err(Error::Damaged),
            [version, _] => Err(Error::Version(version)),
        }
    }

    /// `bytes` are the head, and no more.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        if Self::len_from(bytes)? != bytes.len() {
            return Err(Error::Damaged);
        }
        let Ok((manifest, [])) = postcard::take_from_bytes::<Manifest>(&bytes[HEADER_SIZE..])
        else {
            return Err(Error::Damaged);
        };
        manifest.check().map_err(Error::Unsound)?;
        Ok(Self {
            identity: Identity(vmpl_crypto::sha256(bytes)),
            manifest,
            len: bytes.len() as u64,
        })
    }

    /// Where the first trusted file starts.
    pub fn contents_start(&self) -> u64 {
        self.len + self.manifest.chunks() * size_of::<Hash>() as u64
    }

    /// That of the whole bundle.
    pub fn total_len(&self) -> u64 {
        self.contents_start() + self.manifest.sizes().sum::<u64>()
    }
}

impl Manifest {
    /// The head of its bundle.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        self.check().map_err(Error::Unsound)?;
        let body = postcard::to_allocvec(self).expect("it is plain data");
        if body.len() > MAX_MANIFEST {
            return Err(Error::Unsound("its list of files takes more than 32 MiB"));
        }
        let len = (body.len() as u32).to_le_bytes();
        Ok([&MAGIC[..], &VERSION.to_le_bytes(), &len, &body].concat())
    }
}
