//! How a visit to a bundle or a worker starts, in clear: the visitor sends a nonce, and Linux's side answers with evidence.
//!
//! ```text
//! visitor:  magic | version | nonce
//! Linux:    magic | kind | length | an evidence file, or a complaint
//! ```
//!
//! Numbers have 32 bits, and are little-endian. What follows on the stream is for the enclave kernel, so neither
//! side reads ahead.

use std::io::{self, Read, Write};

use vmpl_abi::enclave::CHANNEL_VERSION;

use crate::{Evidence, Nonce, SIZE_LIMIT};

const MAGIC: [u8; 8] = *b"vmplchan";
const EVIDENCE: u32 = 0;
const COMPLAINT: u32 = 1;
const COMPLAINT_LIMIT: u32 = 512;

/// Why a visitor has no evidence.
#[derive(Debug)]
pub enum Unanswered {
    /// The stream has failed, or has ended.
    Io(io::Error),
    /// The peer speaks some other protocol.
    Stranger,
    TooLong(u32),
    /// Anyone may have written it.
    Complaint(String),
}

impl From<io::Error> for Unanswered {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

fn read<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn send(stream: &mut impl Write, number: u32, rest: &[&[u8]]) -> io::Result<()> {
    stream.write_all(&[&MAGIC[..], &number.to_le_bytes(), &rest.concat()].concat())?;
    stream.flush()
}

/// Linux's side. Only after a success does the visitor go on to a handshake. The stream needs a time limit.
pub fn answer_visitor(
    stream: &mut (impl Read + Write),
    gather: impl FnOnce(&Nonce) -> Result<Evidence, String>,
) -> io::Result<()> {
    if read(stream)? != MAGIC {
        let why = "the visitor is not vmpl";
        return Err(io::Error::new(io::ErrorKind::InvalidData, why));
    }
    // Unread bytes would turn the close into a reset, which could overtake the complaint.
    let (version, nonce) = (u32::from_le_bytes(read(stream)?), Nonce(read(stream)?));
    let evidence = match version {
        CHANNEL_VERSION => gather(&nonce),
        _ => Err(format!(
            "the visitor speaks protocol {version}, and the guest only {CHANNEL_VERSION}"
        )),
    };
    match evidence {
        Ok(evidence) => answer(stream, EVIDENCE, &evidence.to_json()),
        Err(why) => {
            complain(stream, &why)?;
            Err(io::Error::other(why))
        }
    }
}

/// Tells a visitor why it gets no evidence.
pub fn complain(stream: &mut impl Write, why: &str) -> io::Result<()> {
    let len = why.floor_char_boundary(COMPLAINT_LIMIT as usize);
    answer(stream, COMPLAINT, &why[..len])
}

fn answer(stream: &mut impl Write, kind: u32, text: &str) -> io::Result<()> {
    let len = (text.len() as u32).to_le_bytes();
    send(stream, kind, &[&len, text.as_bytes()])
}

/// The visitor's side. Returns a file that is yet to be verified.
pub fn ask_for_evidence(
    stream: &mut (impl Read + Write),
    nonce: &Nonce,
) -> Result<Vec<u8>, Unanswered> {
    send(stream, CHANNEL_VERSION, &[&nonce.0])?;
    if read(stream)? != MAGIC {
        return Err(Unanswered::Stranger);
    }
    let [kind, len] = [read(stream)?, read(stream)?].map(u32::from_le_bytes);
    let limit = match kind {
        EVIDENCE => SIZE_LIMIT,
        COMPLAINT => COMPLAINT_LIMIT,
        _ => return Err(Unanswered::Stranger),
    };
    if len > limit {
        return Err(Unanswered::TooLong(len));
    }
    let mut body = vec![0; len as usize];
    stream.read_exact(&mut body)?;
    match kind {
        EVIDENCE => Ok(body),
        _ => Err(Unanswered::Complaint(String::from_utf8_lossy(&body).into())),
    }
}
