//! Looks for vmpl's own init in an initrd. That init runs whatever the host supplies, so no
//! verifier may trust a guest that can start it.

use std::io::{self, BufRead, BufReader, Read};

use cpio::NewcReader;
use flate2::bufread::GzDecoder;
use lzma_rust2::XzReader;
use memchr::memmem;
use ruzstd::decoding::StreamingDecoder;

/// How much compressed archives may unpack to.
const UNPACKED_LIMIT: u64 = 4 << 30;

/// What an initrd holds. The numbers are those in an image's parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Init {
    /// vmpl's init, of any version and under any name.
    Vmpl = 1,
    /// Only other programs.
    Other = 2,
    /// It is not made of cpio archives, either plain or packed with gzip, xz or zstd.
    Unreadable = 3,
}

impl Init {
    pub fn of(initrd: &[u8]) -> Self {
        let mut unpacker = Unpacker {
            found: false,
            room: UNPACKED_LIMIT,
        };
        match unpacker.unpack(initrd) {
            _ if unpacker.found => Self::Vmpl,
            Ok(()) => Self::Other,
            Err(_) => Self::Unreadable,
        }
    }

    pub(crate) fn from_number(number: u8) -> Option<Self> {
        let all = [Self::Vmpl, Self::Other, Self::Unreadable];
        all.into_iter().find(|&init| init as u8 == number)
    }
}

/// Follows Linux's `init/initramfs.c`: archives come one after another, with zeros between them.
struct Unpacker {
    /// Whether any file was vmpl's init. A later file of the same name changes nothing: Linux goes on
    /// with what it has if unpacking fails, which the host can cause by giving it little memory.
    found: bool,
    room: u64,
}

impl Unpacker {
    fn unpack(&mut self, mut rest: &[u8]) -> io::Result<()> {
        while let [first, tail @ ..] = rest {
            match first {
                0 => rest = tail,
                0x1f => self.compressed(GzDecoder::new(&mut rest))?,
                0xfd => self.compressed(XzReader::new(&mut rest, false))?,
                0x28 => {
                    self.compressed(StreamingDecoder::new(&mut rest).map_err(io::Error::other)?)?
                }
                _ => self.entry(&mut rest)?,
            }
        }
        Ok(())
    }

    fn compressed(&mut self, decoder: impl Read) -> io::Result<()> {
        let mut archives = BufReader::new(decoder.take(self.room));
        while let Some(&first) = archives.fill_buf()?.first() {
            match first {
                0 => archives.consume(1),
                _ => self.entry(&mut archives)?,
            }
        }
        self.room = archives.get_ref().limit();
        match self.room {
            0 => Err(io::ErrorKind::FileTooLarge.into()),
            _ => Ok(()),
        }
    }

    fn entry(&mut self, archive: impl Read) -> io::Result<()> {
        let mut file = NewcReader::new(archive)?;
        let mut contents = Vec::new();
        file.read_to_end(&mut contents)?;
        if contents.len() != file.entry().file_size() as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.found |= is_vmpl_init(&contents);
        file.finish().map(drop)
    }
}

/// Every version of it has this sentence, for when it is started in any other way.
fn is_vmpl_init(file: &[u8]) -> bool {
    // Kept apart, or the `vmpl` command would hold the sentence too, and pass for the init.
    let words = [
        "vmpl-init runs only",
        "as the first process of a vmpl guest",
    ];
    let sentence = std::hint::black_box(words).join(" ");
    file.starts_with(b"\x7fELF") && memmem::find(file, sentence.as_bytes()).is_some()
}
