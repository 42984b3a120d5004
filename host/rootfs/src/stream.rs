//! Decompressing and hashing what is read.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use sha2::{Digest, Sha256};

const GZIP: &[u8] = &[0x1f, 0x8b];
const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

pub fn is_compressed(file: &File) -> io::Result<bool> {
    let mut start = [0; 4];
    file.read_at(&mut start, 0)?;
    Ok(start.starts_with(GZIP) || start.starts_with(ZSTD))
}

/// It goes by the first bytes, since `docker save` gives its layers no media type.
pub fn decompress<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::new(source);
    Ok(match source.fill_buf()? {
        start if start.starts_with(GZIP) => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        start if start.starts_with(ZSTD) => Box::new(Frames(source, FrameDecoder::new())),
        _ => Box::new(source),
    })
}

/// The crate's own reader stops after one frame of zstd, and Podman writes one for each file.
struct Frames<R>(R, FrameDecoder);

impl<R: BufRead> Read for Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(source, decoder) = self;
        while decoder.can_collect() == 0 {
            let step = match decoder.is_finished() {
                true if source.fill_buf()?.is_empty() => return Ok(0),
                true => decoder.reset(&mut *source),
                false => decoder
                    .decode_blocks(&mut *source, BlockDecodingStrategy::UptoBlocks(1))
                    .map(drop),
            };
            match step {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => {
                    io::copy(&mut source.by_ref().take(length.into()), &mut io::sink())?;
                }
                step => step.map_err(io::Error::other)?,
            }
        }
        decoder.read(buffer)
    }
}

/// SHA-256, in hexadecimal.
pub fn digest_of(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub struct Hashing<R>(R, Sha256);

impl<R: Read> Hashing<R> {
    pub fn new(source: R) -> Self {
        Self(source, Sha256::new())
    }

    /// Reads the rest, and returns what [`digest_of`] would.
    pub fn finish(mut self) -> io::Result<String> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(hex::encode(self.1.finalize()))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.0.read(buffer)?;
        self.1.update(&buffer[..size]);
        Ok(size)
    }
}
