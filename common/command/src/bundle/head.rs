//! Reads the head of a bundle that anyone may have made.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::{Mode, OFlags};
use vmpl_bundle::{HEADER_SIZE, Head};

/// The head, its bytes, and the file with its position at the table.
pub fn open(path: &Path) -> Result<(Head, Vec<u8>, File)> {
    // Otherwise a FIFO would wait for a writer.
    let file = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
    let file = File::from(file.map_err(std::io::Error::from)?);
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "it is not a regular file");

    let mut bytes = Vec::new();
    (&file).take(HEADER_SIZE as u64).read_to_end(&mut bytes)?;
    let len = Head::len_from(&bytes)?;
    let rest = (len - HEADER_SIZE) as u64;
    (&file).take(rest).read_to_end(&mut bytes)?;
    ensure!(bytes.len() == len, "it is cut short");

    let head = Head::parse(&bytes)?;
    let (found, expected) = (metadata.len(), head.total_len());
    ensure!(
        found >= expected,
        "it is cut short: it has {found} of its {expected} bytes"
    );
    ensure!(
        found == expected,
        "it is damaged: it has {found} bytes, and should have {expected}"
    );
    Ok((head, bytes, file))
}
