//! An encrypted directory: a whole tree in one file, which an enemy keeps.
//!
//! The file is made of sealed blocks. Each block's nonce and tag lie in its parent, so everything hangs
//! from one root, and no block can be changed, moved or replayed by itself. No block that the last
//! commit refers to is overwritten, so a crash leaves that commit whole.
//! docs/encrypted-directories.md gives the format.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod blocks;
mod catalog;
mod root;
mod space;
mod store;
mod tree;

use linux_raw_sys::general::{S_IFDIR, S_IFIFO, S_IFLNK, S_IFMT, S_IFREG, S_IFSOCK};
use vmpl_outside::{Errno, Time};

pub use store::Store;

pub const BLOCK: usize = 4096;
/// The name of the file, in the directory that a policy names.
pub const FILE: &str = "store";
/// Of one file.
pub const MAX_SIZE: u64 = tree::MAX_BLOCKS * BLOCK as u64;
/// A shorter secret gets [`Error::WrongKey`].
pub const MIN_SECRET: usize = 16;
pub const MAX_NAME: usize = 255;

/// The file that holds a store.
pub trait Disk {
    /// Reads less than was asked only at the end of the file.
    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<usize, Errno>;
    /// May report its failure only at the next `sync`. Reads see earlier writes.
    fn write(&mut self, offset: u64, from: &[u8]) -> Result<(), Errno>;
    fn sync(&mut self) -> Result<(), Errno>;
    fn set_len(&mut self, len: u64) -> Result<(), Errno>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("its file cannot be read or written (error {})", .0.0)]
    Io(Errno),
    #[error("it is damaged, or has been tampered with")]
    Damaged,
    #[error("it was encrypted with another key")]
    WrongKey,
    #[error("its format has version {0}, and only version 1 is known")]
    Version(u32),
    #[error("it has reached the largest size that its format allows")]
    Full,
}

pub type Result<T, E = Error> = core::result::Result<T, E>;

/// A file, directory or other node, whatever its names are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u64);

impl Id {
    pub const ROOT: Self = Self(1);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metadata {
    /// With the type: directory, regular file, link, FIFO or socket.
    pub mode: u32,
    pub size: u64,
    pub modified: Time,
    pub changed: Time,
}

impl Metadata {
    fn is_directory(&self) -> bool {
        self.mode & S_IFMT == S_IFDIR
    }

    fn is_valid(&self) -> bool {
        [S_IFDIR, S_IFREG, S_IFLNK, S_IFIFO, S_IFSOCK].contains(&(self.mode & !0o7777))
            && self.size <= MAX_SIZE
    }
}
