//! `vmpl enclave encrypt` and `decrypt`: between a directory and its store, on the owner's machine.

mod decrypt;
mod encrypt;
mod staging;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use vmpl_channel::MAX_SECRET;
use vmpl_outside::Errno;
use vmpl_store::{BLOCK, Disk, MIN_SECRET};

pub use decrypt::decrypt;
pub use encrypt::encrypt;

/// How much of a file is in memory at once.
const CHUNK: usize = 128 * BLOCK;

#[derive(clap::Args)]
pub struct Args {
    /// The key: exactly the bytes that `vmpl enclave provision --secret` sends
    #[arg(long, value_name = "FILE")]
    key_file: PathBuf,
    /// The directory to convert, which stays as it is
    from: PathBuf,
    /// The result: a new or empty directory
    to: PathBuf,
}

#[derive(clap::Args)]
pub struct DecryptArgs {
    #[command(flatten)]
    convert: Args,
    /// If some files are damaged, write the others all the same
    #[arg(long)]
    salvage: bool,
}

fn read_key(path: &Path) -> Result<Vec<u8>> {
    let (mut key, name) = (Vec::new(), path.display());
    File::open(path)
        .and_then(|file| file.take(MAX_SECRET as u64 + 1).read_to_end(&mut key))
        .with_context(|| format!("cannot read the key from {name}"))?;
    ensure!(
        key.len() >= MIN_SECRET,
        "the key in {name} has {} bytes, and needs at least {MIN_SECRET}; \
         make one with `head -c 32 /dev/urandom`",
        key.len()
    );
    ensure!(
        key.len() <= MAX_SECRET,
        "the key in {name} has more than {} MiB",
        MAX_SECRET >> 20
    );
    Ok(key)
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // Linux never cuts a request of up to 256 bytes short.
    getrandom(&mut bytes[..], GetRandomFlags::empty()).context("cannot get random bytes")?;
    Ok(bytes)
}

/// With the system's words for an error number.
fn explain(error: vmpl_store::Error) -> anyhow::Error {
    match error {
        vmpl_store::Error::Io(errno) => io::Error::from_raw_os_error(errno.0.into()).into(),
        error => error.into(),
    }
}

/// Fills `into`, unless the file ends first.
fn read_at(file: &File, offset: u64, into: &mut [u8]) -> io::Result<usize> {
    let mut done = 0;
    while done < into.len() {
        match file.read_at(&mut into[done..], offset + done as u64)? {
            0 => break,
            length => done += length,
        }
    }
    Ok(done)
}

struct StoreFile(File);

fn errno(error: io::Error) -> Errno {
    let number = error.raw_os_error().and_then(|it| it.try_into().ok());
    number.map_or(vmpl_outside::errno::EIO, Errno)
}

impl Disk for StoreFile {
    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<usize, Errno> {
        read_at(&self.0, offset, into).map_err(errno)
    }

    fn write(&mut self, offset: u64, from: &[u8]) -> Result<(), Errno> {
        self.0.write_all_at(from, offset).map_err(errno)
    }

    fn sync(&mut self) -> Result<(), Errno> {
        self.0.sync_data().map_err(errno)
    }

    fn set_len(&mut self, len: u64) -> Result<(), Errno> {
        self.0.set_len(len).map_err(errno)
    }
}
