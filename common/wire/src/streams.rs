//! Byte streams over the port, the same at both ends.
//!
//! Each end of a stream has a thread, because the caller's descriptors cannot be made
//! non-blocking. A source stays within [`WINDOW`] bytes of what its sink has written, so a stalled
//! stream holds up neither the other streams nor signals, and the peer cannot make us hoard data.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use crate::frame::violation;
use crate::{CHUNK, Packet};

const WINDOW: usize = 8 * CHUNK;
/// A sink sends a receipt only for so many bytes, so a short exchange costs one message each way.
const RECEIPT: usize = 2 * CHUNK;
const _: () = assert!(RECEIPT + CHUNK <= WINDOW, "a source would wait for ever");

/// Writes what it can without waiting, and returns how many bytes that was.
type Shortcut = Box<dyn Fn(&[u8]) -> usize + Send + Sync>;

#[derive(Default)]
struct State {
    /// Bytes that have been sent and not yet written.
    in_flight: usize,
    /// In a sink, those of them that its thread has yet to take.
    queued: Vec<u8>,
    /// In a sink, bytes that have been written and have no receipt yet.
    written: usize,
    /// The other end has finished.
    closed: bool,
}

impl State {
    fn has_work_for_sink(&self) -> bool {
        !self.queued.is_empty() || self.written >= RECEIPT
    }
}

#[derive(Default)]
struct End {
    state: Mutex<State>,
    changed: Condvar,
    shortcut: Option<Shortcut>,
}

impl End {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("stream thread panicked")
    }

    fn wait_until(&self, ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let state = self.changed.wait_while(self.lock(), |state| !ready(state));
        state.expect("stream thread panicked")
    }
}

pub struct Streams {
    send: Arc<dyn Fn(Packet) + Send + Sync>,
    sources: HashMap<u8, Arc<End>>,
    sinks: HashMap<u8, Arc<End>>,
}

impl Streams {
    pub fn new(send: impl Fn(Packet) + Send + Sync + 'static) -> Self {
        Self {
            send: Arc::new(send),
            sources: HashMap::new(),
            sinks: HashMap::new(),
        }
    }

    /// Sends what `reader` yields, and drops it when it ends or fails or the sink refuses more.
    pub fn add_source(&mut self, id: u8, mut reader: impl Read + Send + 'static) {
        let end = Arc::clone(self.sources.entry(id).or_default());
        let send = Arc::clone(&self.send);
        thread::spawn(move || {
            let mut buffer = vec![0; CHUNK];
            let has_room = |state: &State| state.closed || state.in_flight + CHUNK <= WINDOW;
            while !end.wait_until(has_room).closed {
                match reader.read(&mut buffer) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Ok(0) | Err(_) => break,
                    Ok(size) => {
                        end.lock().in_flight += size;
                        send(Packet::Data(id, buffer[..size].to_vec()));
                    }
                }
            }
            drop(reader);
            send(Packet::End(id));
        });
    }

    /// Writes what arrives to `writer`, and hands it to `done` when the stream ends.
    pub fn add_sink<W: Write + Send + 'static>(
        &mut self,
        id: u8,
        mut writer: W,
        done: impl FnOnce(io::Result<W>) + Send + 'static,
    ) {
        let end = Arc::clone(self.sinks.entry(id).or_default());
        let send = Arc::clone(&self.send);
        thread::spawn(move || {
            let has_work = |state: &State| state.closed || state.has_work_for_sink();
            loop {
                let mut state = end.wait_until(has_work);
                if state.written >= RECEIPT {
                    let size = std::mem::take(&mut state.written);
                    drop(state);
                    send(Packet::Written(id, size as u32));
                    continue;
                }
                let bytes = std::mem::take(&mut state.queued);
                drop(state);
                if bytes.is_empty() {
                    return done(Ok(writer));
                }
                if let Err(error) = writer.write_all(&bytes) {
                    send(Packet::Refused(id));
                    return done(Err(error));
                }
                let mut state = end.lock();
                state.in_flight -= bytes.len();
                state.written += bytes.len();
            }
        });
    }

    /// Call it before [`Self::add_sink`]. While that sink has written all, [`Self::receive`] offers new bytes to
    /// `write`, which spares them the wait for a thread. It returns how many it took, and must not block.
    pub fn add_shortcut(&mut self, id: u8, write: impl Fn(&[u8]) -> usize + Send + Sync + 'static) {
        let end = End {
            shortcut: Some(Box::new(write)),
            ..End::default()
        };
        self.sinks.insert(id, Arc::new(end));
    }

    /// Takes a packet from the peer, without waiting for any reader or writer.
    pub fn receive(&self, packet: Packet) -> io::Result<()> {
        let (ends, id) = match packet {
            Packet::Data(id, _) | Packet::End(id) => (&self.sinks, id),
            Packet::Written(id, _) | Packet::Refused(id) => (&self.sources, id),
        };
        let refuse = |what| violation(format!("{what} on stream {id}"));
        let end = ends.get(&id).ok_or_else(|| refuse("a stray packet"))?;
        let mut state = end.lock();
        match packet {
            _ if state.closed => return Err(refuse("a packet after the end")),
            Packet::Data(_, bytes) if state.in_flight + bytes.len() > WINDOW => {
                return Err(refuse("too much data"));
            }
            Packet::Data(_, bytes) => {
                // Earlier bytes must go first.
                let shortcut = end.shortcut.as_ref().filter(|_| state.in_flight == 0);
                let (written, rest) = bytes.split_at(shortcut.map_or(0, |write| write(&bytes)));
                state.written += written.len();
                state.in_flight += rest.len();
                state.queued.extend_from_slice(rest);
                if !state.has_work_for_sink() {
                    return Ok(());
                }
            }
            Packet::Written(_, size) => {
                let left = state.in_flight.checked_sub(size as usize);
                state.in_flight = left.ok_or_else(|| refuse("a receipt for unsent data"))?;
            }
            Packet::End(_) | Packet::Refused(_) => state.closed = true,
        }
        drop(state);
        end.changed.notify_one();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    /// Joins a source to a sink, and returns how the sink ended.
    fn copy<W: Write + Send + 'static>(
        reader: impl Read + Send + 'static,
        writer: W,
    ) -> io::Result<W> {
        let (to_far, far_inbox) = mpsc::channel();
        let (to_near, near_inbox) = mpsc::channel();
        let (finish, finished) = mpsc::channel();
        let mut near = Streams::new(move |packet| drop(to_far.send(packet)));
        let mut far = Streams::new(move |packet| drop(to_near.send(packet)));
        near.add_source(1, reader);
        far.add_sink(1, writer, move |result| finish.send(result).unwrap());
        for (streams, inbox) in [(near, near_inbox), (far, far_inbox)] {
            thread::spawn(move || inbox.iter().try_for_each(|packet| streams.receive(packet)));
        }
        finished.recv().unwrap()
    }

    #[test]
    fn many_windows_of_data_arrive_intact() {
        let data: Vec<u8> = (0..5 * WINDOW).map(|i| (i % 251) as u8).collect();
        assert!(copy(io::Cursor::new(data.clone()), Vec::new()).unwrap() == data);
    }

    #[test]
    fn a_closed_reader_breaks_the_pipe_at_the_source() {
        let (source, mut producer) = io::pipe().unwrap();
        let (_, sink) = io::pipe().unwrap();
        let producer = thread::spawn(move || io::copy(&mut io::repeat(0), &mut producer));
        let broken = io::ErrorKind::BrokenPipe;
        assert_eq!(copy(source, sink).unwrap_err().kind(), broken);
        assert_eq!(producer.join().unwrap().unwrap_err().kind(), broken);
    }

    #[test]
    fn a_peer_cannot_exceed_the_window() {
        let (_unread, sink) = io::pipe().unwrap();
        let mut streams = Streams::new(drop);
        streams.add_sink(1, sink, drop);
        streams.receive(Packet::Data(1, vec![0; WINDOW])).unwrap();
        assert!(streams.receive(Packet::Data(1, vec![0])).is_err());
    }

    #[test]
    fn packets_out_of_turn_are_refused() {
        let mut streams = Streams::new(drop);
        streams.add_source(0, io::empty());
        streams.add_sink(1, io::sink(), drop);
        assert!(streams.receive(Packet::Data(0, vec![0])).is_err());
        assert!(streams.receive(Packet::Written(0, 1)).is_err());
        assert!(streams.receive(Packet::End(9)).is_err());
        streams.receive(Packet::End(1)).unwrap();
        assert!(streams.receive(Packet::Data(1, vec![0])).is_err());
    }
}
