//! Where a bundle's visitors arrive. Each gets its evidence, and then waits for a carrier to introduce it to the
//! kernel.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::event::{EventfdFlags, eventfd};
use vmpl_evidence::{Gather, Visit, take_visitors};

pub struct Door {
    listener: TcpListener,
    gather: Box<Gather>,
    answered: Mutex<Vec<OwnedFd>>,
    /// Readable when there may be some.
    bell: OwnedFd,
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
        take_visitors(self.listener.try_clone()?, move |visit| self.answer(visit))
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

    fn answer(&self, visit: &Visit) -> io::Result<()> {
        visit.give_evidence(&*self.gather)?;
        let connection = visit.stream().try_clone()?;
        self.answered().push(connection.into());
        rustix::io::write(&self.bell, &1_u64.to_ne_bytes())?;
        Ok(())
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;
    use std::time::Duration;

    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use vmpl_evidence::{Evidence, MAX_VISITS, Nonce};

    use super::*;

    const TIME_LIMIT: Duration = Duration::from_secs(10);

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
