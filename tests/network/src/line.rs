//! The delay line: a thread for each direction holds packets for half of the round trip.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, write};

use crate::interface::MTU;
use crate::{Recording, Segment, Side};

/// IP packets that have crossed, with their headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Default)]
struct State {
    delay: Duration,
    is_cut: bool,
    /// By sender.
    traffic: [Traffic; 2],
    recording: Option<Recording>,
}

struct Shared {
    /// By side.
    devices: [OwnedFd; 2],
    /// Its end of file stops the threads.
    stop: PipeReader,
    state: Mutex<State>,
}

pub struct Line {
    shared: Arc<Shared>,
    running: Option<(PipeWriter, [JoinHandle<()>; 2])>,
}

impl Line {
    pub(crate) fn new(devices: [OwnedFd; 2]) -> io::Result<Self> {
        let (stop, stopper) = io::pipe()?;
        let shared = Arc::new(Shared {
            devices,
            stop,
            state: Mutex::default(),
        });
        let threads = [Side::Client, Side::Worker].map(|from| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || shared.carry(from).expect("the delay line's devices work"))
        });
        let running = Some((stopper, threads));
        Ok(Self { shared, running })
    }

    /// TCP adapts slowly, so measure only on connections that are opened afterwards.
    pub fn set_round_trip(&self, round_trip: Duration) {
        self.shared.state().delay = round_trip / 2;
    }

    /// A line that is cut drops every packet, and tells neither side.
    pub fn set_cut(&self, is_cut: bool) {
        self.shared.state().is_cut = is_cut;
    }

    pub fn traffic(&self, from: Side) -> Traffic {
        self.shared.state().traffic[from as usize]
    }

    /// Runs `body`, and also returns what has arrived meanwhile.
    pub fn record<T>(&self, body: impl FnOnce() -> T) -> (T, Recording) {
        self.shared.state().recording = Some(Recording::default());
        let result = body();
        let recording = self.shared.state().recording.take();
        (result, recording.expect("recordings do not overlap"))
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if let Some((stopper, threads)) = self.running.take() {
            drop(stopper);
            // A thread that has panicked has said why.
            threads.into_iter().for_each(|it| drop(it.join()));
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    fn carry(&self, from: Side) -> io::Result<()> {
        let source = &self.devices[from as usize];
        let (mut held, mut buffer) = (VecDeque::<(Instant, Vec<u8>)>::new(), vec![0; MTU]);
        loop {
            let delay = self.state().delay;
            while let Some((sent, packet)) = held.pop_front_if(|it| it.0.elapsed() >= delay) {
                self.deliver(from, sent, &packet)?;
            }
            match read(source, &mut buffer) {
                // Linux also looks for IPv6 routers.
                Ok(len) if buffer[0] >> 4 == 4 => {
                    held.push_back((Instant::now(), buffer[..len].into()))
                }
                Ok(_) => {}
                Err(Errno::AGAIN) => {
                    let wait = held.front().map(|it| delay.saturating_sub(it.0.elapsed()));
                    let wait = wait.and_then(|it| Timespec::try_from(it).ok());
                    let mut fds = [
                        PollFd::new(source, PollFlags::IN),
                        PollFd::new(&self.stop, PollFlags::IN),
                    ];
                    match poll(&mut fds, wait.as_ref()) {
                        Ok(_) if !fds[1].revents().is_empty() => return Ok(()),
                        Ok(_) | Err(Errno::INTR) => {}
                        Err(errno) => return Err(errno.into()),
                    }
                }
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn deliver(&self, from: Side, sent: Instant, packet: &[u8]) -> io::Result<()> {
        let mut state = self.state();
        if state.is_cut {
            return Ok(());
        }
        let traffic = &mut state.traffic[from as usize];
        traffic.packets += 1;
        traffic.bytes += packet.len() as u64;
        // Before the packet can have an effect, so that its answer is recorded as later.
        if let Some(recording) = &mut state.recording {
            recording.0.extend(Segment::parse(from, sent, packet));
        }
        drop(state);
        write(&self.devices[1 - from as usize], packet)?;
        Ok(())
    }
}
