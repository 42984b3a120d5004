//! Whole connections over the port, the same at both ends: each joins a socket here to one there.
//!
//! Only the host opens a channel, so a guest cannot make it spend anything. Each has [`Streams`] of
//! its own, and one that stalls holds up no other.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, Weak};

use rustix::io::Errno;
use rustix::net::{self, SendFlags, Shutdown};
use serde::{Deserialize, Serialize};

use crate::Packet;
use crate::streams::Streams;

/// A channel has one stream each way.
const STREAM: u8 = 0;

/// What init joins a channel to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Target {
    /// A new run in a guest that stays. Its own init speaks on the channel as others do on the port.
    Run,
    Port(Visit),
}

/// A peer's connection to a TCP port of the guest's loopback.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Visit {
    pub port: u16,
    pub peer_is_local: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Traffic {
    Stream(Packet),
    /// The stream's end, which follows, is a failure. The peer must not take it for a whole message.
    Broken,
}

type Connect = Box<dyn FnOnce() -> io::Result<OwnedFd> + Send>;

#[derive(Clone)]
pub struct Channels(Arc<Table>);

struct Table {
    send: Box<dyn Fn(u32, Traffic) + Send + Sync>,
    open: Mutex<HashMap<u32, (Streams, Weak<Socket>)>>,
    delivering: AtomicUsize,
}

/// The threads of a channel's two streams hold it, and the channel ends with them.
struct Socket {
    id: u32,
    table: Arc<Table>,
    /// The first of those threads connects, since that may take long.
    fd: LazyLock<io::Result<OwnedFd>, Connect>,
    is_broken: AtomicBool,
    /// The peer's stream has ended.
    is_finished: AtomicBool,
    _held: Box<dyn Send + Sync>,
}

impl Table {
    fn lock(&self) -> MutexGuard<'_, HashMap<u32, (Streams, Weak<Socket>)>> {
        self.open.lock().expect("nothing panics under this lock")
    }
}

impl Channels {
    pub fn new(send: impl Fn(u32, Traffic) + Send + Sync + 'static) -> Self {
        Self(Arc::new(Table {
            send: Box::new(send),
            open: Mutex::default(),
            delivering: AtomicUsize::new(0),
        }))
    }

    /// Joins channel `id` to the socket that `connect` gives. `held` is dropped when it has ended.
    ///
    /// A time limit that the socket has on reading counts only once the peer's stream has ended.
    pub fn add(
        &self,
        id: u32,
        connect: impl FnOnce() -> io::Result<OwnedFd> + Send + 'static,
        held: impl Send + Sync + 'static,
    ) {
        let socket = Arc::new(Socket {
            id,
            table: Arc::clone(&self.0),
            fd: LazyLock::new(Box::new(connect)),
            is_broken: AtomicBool::new(false),
            is_finished: AtomicBool::new(false),
            _held: Box::new(held),
        });
        let table = Arc::clone(&self.0);
        let mut streams = Streams::new(move |packet| (table.send)(id, Traffic::Stream(packet)));
        // The peer's answer to the first packet must find the channel.
        let mut open = self.0.lock();
        self.0.delivering.fetch_add(1, Ordering::Relaxed);
        let ending = Arc::clone(&socket);
        let weak = Arc::downgrade(&socket);
        streams.add_shortcut(STREAM, move |bytes| {
            weak.upgrade().map_or(0, |it| it.send_at_once(bytes))
        });
        streams.add_sink(STREAM, End(Arc::clone(&socket)), move |result| {
            // Its reader must not take a part for the whole.
            let is_stalled = result.is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
            ending.is_broken.fetch_or(is_stalled, Ordering::Relaxed);
            ending.finish();
        });
        streams.add_source(STREAM, End(Arc::clone(&socket)));
        open.insert(id, (streams, Arc::downgrade(&socket)));
        drop(open);
    }

    /// Takes what the peer has sent, without waiting. Receipts may outlive their channel.
    pub fn receive(&self, id: u32, traffic: Traffic) -> io::Result<()> {
        // It is dropped after the lock, which its destructor takes.
        let socket;
        let open = self.0.lock();
        let Some((streams, weak)) = open.get(&id) else {
            return Ok(());
        };
        socket = weak.upgrade();
        match (traffic, &socket) {
            (_, None) => {}
            (Traffic::Broken, Some(socket)) => socket.is_broken.store(true, Ordering::Relaxed),
            (Traffic::Stream(packet), Some(socket)) => {
                let is_refusal = matches!(packet, Packet::Refused(_));
                streams.receive(packet)?;
                // The source may be waiting for bytes that nobody wants any more.
                if is_refusal && let Some(Ok(fd)) = LazyLock::get(&socket.fd) {
                    let _ = net::shutdown(fd, Shutdown::Read);
                }
            }
        }
        Ok(())
    }

    /// Whether every channel has delivered all that the peer will send.
    pub fn are_drained(&self) -> bool {
        self.0.delivering.load(Ordering::Relaxed) == 0
    }
}

impl Socket {
    fn fd(&self) -> io::Result<&OwnedFd> {
        self.fd.as_ref().map_err(|error| error.kind().into())
    }

    /// Returns how many bytes it has sent. A failure comes again for the sink's thread, which reports it.
    fn send_at_once(&self, bytes: &[u8]) -> usize {
        let Some(Ok(fd)) = LazyLock::get(&self.fd) else {
            return 0;
        };
        net::send(fd, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).unwrap_or(0)
    }

    /// Passes on the end of the peer's stream.
    fn finish(&self) {
        if let Ok(fd) = self.fd() {
            let _ = match self.is_broken.load(Ordering::Relaxed) {
                // For TCP, the first sends a reset.
                true => net::connect_unspec(fd).or_else(|_| net::shutdown(fd, Shutdown::Both)),
                false => net::shutdown(fd, Shutdown::Write),
            };
        }
        self.is_finished.store(true, Ordering::Relaxed);
        self.table.delivering.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.table.lock().remove(&self.id);
    }
}

struct End(Arc<Socket>);

impl Read for End {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let socket = &self.0;
        let result = socket.fd().and_then(|fd| {
            loop {
                let was_finished = socket.is_finished.load(Ordering::Relaxed);
                match rustix::io::read(fd, &mut *buffer) {
                    Err(Errno::INTR) => {}
                    Err(Errno::AGAIN) if !was_finished => {}
                    result => break Ok(result?),
                }
            }
        });
        result.inspect_err(|_| (socket.table.send)(socket.id, Traffic::Broken))
    }
}

impl Write for End {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self.0.fd()?, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc::{self, RecvError};
    use std::thread;

    use super::*;

    fn joined() -> [Channels; 2] {
        let [(to_near, near_inbox), (to_far, far_inbox)] = [(); 2].map(|()| mpsc::channel());
        let ends = [to_far, to_near].map(|to| Channels::new(move |id, it| drop(to.send((id, it)))));
        for (end, inbox) in ends.clone().into_iter().zip([near_inbox, far_inbox]) {
            thread::spawn(move || inbox.iter().try_for_each(|(id, it)| end.receive(id, it)));
        }
        ends
    }

    /// Returns the two sockets, and what hangs up once both ends have let go of the channel.
    fn open(ends: &[Channels; 2], id: u32) -> ([UnixStream; 2], mpsc::Receiver<()>) {
        let (held, released) = mpsc::channel();
        let add = |end: &Channels| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            end.add(id, || Ok(theirs.into()), held.clone());
            ours
        };
        (ends.each_ref().map(add), released)
    }

    #[test]
    fn a_stalled_channel_holds_up_no_other_and_each_half_ends_by_itself() {
        let ends = joined();
        let ([mut flooded, unread], stalled) = open(&ends, 0);
        let flood = thread::spawn(move || io::copy(&mut io::repeat(0), &mut flooded));

        let ([mut near, mut far], released) = open(&ends, 1);
        near.write_all(b"question").unwrap();
        near.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(io::read_to_string(&far).unwrap(), "question");
        far.write_all(b"answer").unwrap();
        drop(far);
        assert_eq!(io::read_to_string(&near).unwrap(), "answer");
        assert_eq!(released.recv(), Err(RecvError));
        assert!(!ends[1].are_drained());

        drop(unread);
        assert!(flood.join().unwrap().is_err());
        assert_eq!(stalled.recv(), Err(RecvError));
        assert!(ends.iter().all(Channels::are_drained));
    }

    #[test]
    fn bytes_keep_their_order_when_the_reader_falls_behind_and_catches_up() {
        let ([mut near, mut far], _) = open(&joined(), 0);
        let data = Vec::from_iter((0..4 << 20).map(|it: usize| (it % 251) as u8));
        let sent = data.clone();
        thread::spawn(move || sent.chunks(3001).try_for_each(|it| near.write_all(it)));
        for expected in data.chunks(1 << 20) {
            thread::sleep(std::time::Duration::from_millis(20));
            let mut received = vec![0; expected.len()];
            far.read_exact(&mut received).unwrap();
            assert!(received == expected);
        }
    }

    #[test]
    fn a_silent_socket_is_given_up_after_the_peers_end() {
        let ([near, far], (held, released)) = (joined(), mpsc::channel::<()>());
        let [(_silent, near_end), (server, far_end)] =
            [(); 2].map(|()| UnixStream::pair().unwrap());
        near_end
            .set_read_timeout(Some(std::time::Duration::from_millis(1)))
            .unwrap();
        near.add(0, || Ok(near_end.into()), held);
        far.add(0, || Ok(far_end.into()), ());
        drop(server);
        assert_eq!(released.recv(), Err(RecvError));
    }

    #[test]
    fn a_failure_to_connect_resets_the_peer() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (accepted, _) = listener.accept().unwrap();
        let ([near, far], (held, released)) = (joined(), mpsc::channel::<()>());
        near.add(7, || Ok(accepted.into()), held);
        far.add(7, || Err(io::ErrorKind::ConnectionRefused.into()), ());
        let error = io::read_to_string(&client).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        assert_eq!(released.recv(), Err(RecvError));
    }
}
