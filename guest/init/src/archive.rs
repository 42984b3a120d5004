//! A tar archive that goes to the host as it is written.

use std::io::{self, BufWriter, Write};

use vmpl_wire::{CHUNK, Sender, ToHost};

pub type Archive<'a> = tar::Builder<BufWriter<Chunks<'a>>>;

pub struct Chunks<'a> {
    host: &'a Sender,
    message: fn(Vec<u8>) -> ToHost,
}

pub fn new(host: &Sender, message: fn(Vec<u8>) -> ToHost) -> Archive<'_> {
    tar::Builder::new(BufWriter::with_capacity(CHUNK, Chunks { host, message }))
}

pub fn finish(archive: Archive) -> io::Result<()> {
    archive.into_inner()?.flush()
}

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        self.host.send(&(self.message)(chunk.into()))?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
