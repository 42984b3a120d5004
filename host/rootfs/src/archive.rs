//! Reads a hostile tar archive in bounded memory. The crate alone would take in a name of any length.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Result, ensure};
use tar::{Archive, Entries};

/// Of the headers before one entry. Extended attributes and the map of a sparse file are among them.
const MAX_HEADERS: u64 = 1 << 20;
/// As in Linux.
const MAX_PATH: usize = 4096;

pub type Entry<'a, 'b, R> = tar::Entry<'a, Metered<'b, R>>;

/// It fails once it has given as many bytes as the cell holds.
pub struct Metered<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(size as u64);
        self.1
            .set(left.ok_or_else(|| io::Error::other("an entry has over 1 MiB of headers"))?);
        Ok(size)
    }
}

impl<R: Seek> Seek for Metered<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

/// What `visit` leaves unread of an entry is read past.
pub fn for_each<R: Read>(
    source: R,
    mut visit: impl FnMut(&mut Entry<R>) -> Result<()>,
) -> Result<()> {
    let left = Cell::new(0);
    walk(
        Archive::new(Metered(source, &left)).entries()?,
        &left,
        |entry| {
            visit(entry)?;
            Ok(io::copy(entry, &mut io::sink()).map(drop)?)
        },
    )
}

/// The same for a `visit` that wants only the headers.
pub(crate) fn skim<R: Read + Seek>(
    source: R,
    visit: impl FnMut(&mut Entry<R>) -> Result<()>,
) -> Result<()> {
    let left = Cell::new(0);
    walk(
        Archive::new(Metered(source, &left)).entries_with_seek()?,
        &left,
        visit,
    )
}

fn walk<'a, R: Read>(
    mut entries: Entries<Metered<'a, R>>,
    left: &Cell<u64>,
    mut visit: impl FnMut(&mut Entry<'_, 'a, R>) -> Result<()>,
) -> Result<()> {
    loop {
        left.set(MAX_HEADERS);
        let Some(mut entry) = entries.next().transpose()? else {
            return Ok(());
        };
        let longest = entry
            .path_bytes()
            .len()
            .max(entry.link_name_bytes().map_or(0, |it| it.len()));
        ensure!(longest < MAX_PATH, "an entry has a name of {longest} bytes");
        left.set(u64::MAX);
        visit(&mut entry)?;
    }
}
