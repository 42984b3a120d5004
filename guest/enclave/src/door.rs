//! Where a bundle's visitors arrive. Each gets its evidence on a thread of its own, and then waits for a
//! carrier to introduce it to the kernel.
//!
//! Anyone may connect, so those that say nothing must hold up no other.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use vmpl_evidence::{Evidence, Nonce, answer_visitor};

/// So many can wait for their evidence. The others wait in Linux's queue.
const MAX_VISITS: usize = 64;
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// While others wait for its place, a visitor has only so long to send its nonce.
const GRACE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(20);

type Gather = dyn Fn(&Nonce) -> Result<Evidence, String> + Send + Sync;

pub struct Door {
    listener: TcpListener,
    gather: Box<Gather>,
    answered: Mutex<Vec<OwnedFd>>,
    /// Readable when there may be some.
    bell: OwnedFd,
}

struct Visit {
    stream: TcpStream,
    since: Instant,
    has_spoken: AtomicBool,
}

impl Door {
    pub fn new(listener: TcpListener, gather: Box<Gather>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            listener,
            gather,
            answered: Mutex::default(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        }))
    }

    /// Takes visitors from now on, for as long as this process lasts.
    pub fn open(self: Arc<Self>) -> io::Result<()> {
        thread::Builder::new().spawn(move || self.accept())?;
        Ok(())
    }

    /// Those that have had their evidence.
    pub(crate) fn take(&self) -> Vec<OwnedFd> {
        // First, or a ring could be lost. It fails only if there has been none.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        std::mem::take(&mut self.answered())
    }

    fn answered(&self) -> MutexGuard<'_, Vec<OwnedFd>> {
        self.answered.lock().expect("a panic ends the process")
    }

    fn accept(self: Arc<Self>) {
        let mut visits = Vec::new();
        loop {
            let Ok((stream, _)) = self.listener.accept() else {
                // A lack of descriptors would only come again at once.
                thread::sleep(PAUSE);
                continue;
            };
            let visit = Arc::new(Visit {
                stream,
                since: Instant::now(),
                has_spoken: false.into(),
            });
            make_room(&mut visits);
            visits.push(Arc::downgrade(&visit));
            let this = self.clone();
            // Whatever fails, the visitor sees its connection close.
            let _ = thread::Builder::new().spawn(move || this.answer(&visit));
        }
    }

    fn answer(&self, visit: &Visit) -> io::Result<()> {
        let mut stream = &visit.stream;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIME_LIMIT))?;
        stream.set_write_timeout(Some(TIME_LIMIT))?;
        answer_visitor(&mut stream, |nonce| {
            visit.has_spoken.store(true, Relaxed);
            (self.gather)(nonce)
        })?;
        let connection = stream.try_clone()?;
        self.answered().push(connection.into());
        rustix::io::write(&self.bell, &1_u64.to_ne_bytes())?;
        Ok(())
    }
}

/// Waits until there is a place, and turns the silent away for it.
fn make_room(visits: &mut Vec<Weak<Visit>>) {
    loop {
        visits.retain(|it| it.strong_count() > 0);
        if visits.len() < MAX_VISITS {
            return;
        }
        for visit in visits.iter().filter_map(Weak::upgrade) {
            if !visit.has_spoken.load(Relaxed) && visit.since.elapsed() > GRACE {
                // It fails if the visitor has gone by itself.
                let _ = visit.stream.shutdown(Shutdown::Both);
            }
        }
        thread::sleep(PAUSE);
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    #[test]
    fn silent_visitors_hold_up_no_other() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let report = [7; vmpl_evidence::REPORT_SIZE];
        let door = Door::new(listener, Box::new(move |_| Evidence::parse(&report))).unwrap();
        door.clone().open().unwrap();
        let connect = |_| TcpStream::connect(address).unwrap();
        let _silent = Vec::from_iter((0..MAX_VISITS + 8).map(connect));

        let mut visitor = connect(0);
        visitor.set_read_timeout(Some(TIME_LIMIT / 2)).unwrap();
        let file = vmpl_evidence::ask_for_evidence(&mut visitor, &Nonce([1; 64])).unwrap();
        assert_eq!(Evidence::parse(&file).unwrap().report, report);
        let limit = Timespec::try_from(TIME_LIMIT).unwrap();
        let rung = poll(&mut [PollFd::new(&*door, PollFlags::IN)], Some(&limit));
        assert_eq!(rung, Ok(1));
        let peers = door.take().into_iter();
        let peers = Vec::from_iter(peers.map(|it| TcpStream::from(it).peer_addr().unwrap()));
        assert_eq!(peers, [visitor.local_addr().unwrap()]);
    }
}
