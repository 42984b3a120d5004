//! A frame is a little-endian `u32` length and that many bytes of postcard.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub trait Message: Serialize + DeserializeOwned {
    const MAX_SIZE: usize;
}

/// The sending half of the port. Any thread may use a clone.
#[derive(Clone)]
pub struct Sender(Arc<Mutex<dyn Write + Send>>);

impl Sender {
    pub fn new(port: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(port)))
    }

    /// Blocks while the peer is not reading.
    pub fn send<M: Message>(&self, message: &M) -> io::Result<()> {
        let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let size = checked_size::<M>(frame.len() - 4)? as u32;
        frame[..4].copy_from_slice(&size.to_le_bytes());
        self.0.lock().expect("writer panicked").write_all(&frame)
    }
}

/// Reads one message. A frame that breaks the protocol is an `InvalidData` error.
pub fn receive<M: Message>(port: &mut impl Read) -> io::Result<M> {
    let mut size = [0; 4];
    port.read_exact(&mut size)?;
    let mut frame = vec![0; checked_size::<M>(u32::from_le_bytes(size) as usize)?];
    port.read_exact(&mut frame)?;
    match postcard::take_from_bytes(&frame) {
        Ok((message, [])) => Ok(message),
        _ => Err(violation("a malformed message")),
    }
}

fn checked_size<M: Message>(size: usize) -> io::Result<usize> {
    if size > M::MAX_SIZE {
        return Err(violation(format!("an oversized message ({size} bytes)")));
    }
    Ok(size)
}

pub(crate) fn violation(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use proptest::prelude::*;

    use super::*;
    use crate::channels::Traffic;
    use crate::{CHUNK, Packet, ToHost};

    fn framed(body: &[u8]) -> Vec<u8> {
        [&(body.len() as u32).to_le_bytes(), body].concat()
    }

    fn refusal(mut bytes: &[u8]) -> io::ErrorKind {
        receive::<ToHost>(&mut bytes).unwrap_err().kind()
    }

    #[test]
    fn the_largest_chunk_fits_a_frame() {
        let (near, mut far) = UnixStream::pair().unwrap();
        let message = Packet::Data(u8::MAX, vec![0xff; CHUNK]);
        let message = ToHost::Channel(u32::MAX, Traffic::Stream(message));
        Sender::new(near).send(&message).unwrap();
        assert_eq!(receive::<ToHost>(&mut far).unwrap(), message);
    }

    #[test]
    fn bad_frames_are_refused() {
        use io::ErrorKind::{InvalidData, UnexpectedEof};
        assert_eq!(refusal(&[0xff; 4]), InvalidData, "too long");
        assert_eq!(refusal(&framed(&[])), InvalidData, "empty");
        assert_eq!(refusal(&framed(&[99])), InvalidData, "unknown kind");
        assert_eq!(refusal(&framed(&[0, 1, 0])), InvalidData, "trailing byte");
        let boast = framed(&[2, 0xff, 0xff, 0xff, 0xff, 0x0f]);
        assert_eq!(
            refusal(&boast),
            InvalidData,
            "inner length beyond the frame"
        );
        assert_eq!(refusal(&framed(&[0, 1])[..5]), UnexpectedEof);
    }

    proptest! {
        #[test]
        fn any_frame_is_consumed_whole(body in prop::collection::vec(0..12u8, 0..8)) {
            let bytes = framed(&body);
            let mut rest = &bytes[..];
            let _ = receive::<ToHost>(&mut rest);
            prop_assert!(rest.is_empty());
        }
    }
}
