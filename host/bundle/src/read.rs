//! Reads a bundle that anyone may have made.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use vmpl_bundle::{CHUNK, HASHES_PER_PAGE, Hash, Head, Kind};
use vmpl_command::bundle::open;
use vmpl_crypto::sha256;

use crate::shown;

/// Reads no more than the head, so the trusted files are not checked against their hashes.
pub fn read_head(path: &Path) -> Result<Head> {
    let (head, ..) = open(path).with_context(|| cannot_use(path))?;
    Ok(head)
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use the bundle {}", shown(path))
}

/// A bundle of which every byte is the one that its identity stands for.
pub struct Checked {
    pub head: Head,
    /// The SHA-256 of each regular file, in their order.
    pub digests: Vec<Hash>,
}

pub fn check(path: &Path) -> Result<Checked> {
    let checked = open(path).and_then(|(head, _, file)| {
        let digests = digests(&head, &file)?;
        Ok(Checked { head, digests })
    });
    checked.with_context(|| cannot_use(path))
}

fn digests(head: &Head, file: &File) -> Result<Vec<Hash>> {
    let (mut table_at, mut contents_at) = (head.len, head.contents_start());
    let (mut pages, mut unread) = (head.manifest.table.iter(), head.manifest.chunks());
    let mut next_page = || {
        let mut page = vec![Hash::default(); unread.min(HASHES_PER_PAGE) as usize];
        file.read_exact_at(page.as_flattened_mut(), table_at)?;
        table_at += size_of_val(&page[..]) as u64;
        unread -= page.len() as u64;
        let is_sound = pages.next() == Some(&sha256(page.as_flattened()));
        ensure!(is_sound, "its table of hashes is damaged");
        Ok(page.into_iter())
    };
    let (mut digests, mut page) = (Vec::new(), Vec::new().into_iter());
    let mut buffer = vec![0; CHUNK as usize];
    for entry in &head.manifest.files {
        let Kind::File { size, .. } = entry.kind else {
            continue;
        };
        let mut digest = Sha256::new();
        for start in (0..size).step_by(CHUNK as usize) {
            let chunk = &mut buffer[..CHUNK.min(size - start) as usize];
            file.read_exact_at(chunk, contents_at + start)?;
            if page.len() == 0 {
                page = next_page()?;
            }
            ensure!(
                page.next() == Some(sha256(chunk)),
                "its file {} is damaged",
                shown(OsStr::from_bytes(&entry.path).as_ref())
            );
            digest.update(chunk);
        }
        contents_at += size;
        digests.push(digest.finalize().into());
    }
    Ok(digests)
}
