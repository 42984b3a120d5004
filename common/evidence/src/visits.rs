//! Takes the visitors of a bundle or a worker, each on a thread of its own.
//!
//! Anyone may connect, so those that say nothing must hold up no other.

use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Evidence, Nonce, Timed, answer_visitor};

/// So many are served at once. The others wait in Linux's queue.
pub const MAX_VISITS: usize = 64;
/// For each step of a visit.
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// While others wait for its place, a visitor has only so long to send its nonce.
const GRACE: Duration = Duration::from_millis(500);
/// The same for a later step, before which it has evidence to check.
const LATER_GRACE: Duration = Duration::from_secs(2);
/// How long a visitor that is turned away has to read why.
const FAREWELL: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(20);

pub type Gather = dyn Fn(&Nonce) -> Result<Evidence, String> + Send + Sync;

pub struct Visit {
    stream: TcpStream,
    /// From then on it may lose its place. `None` while it is the one that waits.
    due: Mutex<Option<Instant>>,
}

impl Visit {
    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// The first step: answers the preamble.
    pub fn give_evidence(&self, gather: &Gather) -> io::Result<()> {
        self.step(GRACE, |stream| {
            answer_visitor(stream, |nonce| {
                *self.due() = None;
                let evidence = gather(nonce);
                *self.due() = Some(Instant::now() + GRACE);
                evidence
            })
        })
    }

    /// A later step, in which the visitor is waited for.
    pub fn hear<T>(&self, exchange: impl FnOnce(&mut Timed) -> T) -> T {
        self.step(LATER_GRACE, exchange)
    }

    fn step<T>(&self, grace: Duration, exchange: impl FnOnce(&mut Timed) -> T) -> T {
        *self.due() = Some(Instant::now() + grace);
        let result = exchange(&mut Timed::new(&self.stream, TIME_LIMIT));
        *self.due() = None;
        result
    }

    fn due(&self) -> MutexGuard<'_, Option<Instant>> {
        self.due.lock().expect("nothing panics under this lock")
    }

    /// Ends with a reset. After a mere close, a silent visitor would keep its slot in a host's published port.
    fn turn_away(&self) {
        *self.due() = Some(Instant::now() + GRACE);
        let _ = Timed::new(&self.stream, FAREWELL).read(&mut [0]);
        let _ = rustix::net::sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO));
    }
}

/// Takes visitors from now on, for as long as this process lasts. One for which `serve` fails is turned away, and
/// nothing is logged.
pub fn take_visitors(
    listener: TcpListener,
    serve: impl Fn(&Visit) -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<()> {
    let (serve, mut visits) = (Arc::new(serve), Vec::new());
    let accept = move || {
        loop {
            let Ok((stream, _)) = listener.accept() else {
                // A lack of descriptors would only come again at once.
                thread::sleep(PAUSE);
                continue;
            };
            let due = Mutex::default();
            let visit = Arc::new(Visit { stream, due });
            make_room(&mut visits);
            visits.push(Arc::downgrade(&visit));
            let serve = serve.clone();
            // Without a thread, the visitor sees its connection close.
            let _ = thread::Builder::new().spawn(move || {
                let served = visit.stream.set_nodelay(true).and_then(|()| serve(&visit));
                served.unwrap_or_else(|_| visit.turn_away());
            });
        }
    };
    thread::Builder::new().spawn(accept).map(drop)
}

/// Waits until there is a place, and turns the silent away for it.
fn make_room(visits: &mut Vec<Weak<Visit>>) {
    loop {
        visits.retain(|it| it.strong_count() > 0);
        if visits.len() < MAX_VISITS {
            return;
        }
        for visit in visits.iter().filter_map(Weak::upgrade) {
            if visit.due().is_some_and(|it| it < Instant::now()) {
                // Its thread then reads the end. This fails if the visitor has gone by itself.
                let _ = visit.stream.shutdown(Shutdown::Read);
            }
        }
        thread::sleep(PAUSE);
    }
}
