//! Reads a bundle that anyone may have made.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use vmpl_bundle::{HEADER_SIZE, Head};

use crate::shown;

/// Reads no more than the head, so the trusted files are not checked against their hashes.
pub fn read_head(path: &Path) -> Result<Head> {
    let (head, _) = open(path).with_context(|| cannot_use(path))?;
    Ok(head)
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use the bundle {}", shown(path))
}

/// Leaves the file's position at the table.
fn open(path: &Path) -> Result<(Head, File)> {
    // Otherwise a FIFO would wait for a writer.
    let file = (File::options().read(true).custom_flags(libc::O_NONBLOCK)).open(path)?;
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
    Ok((head, file))
}
