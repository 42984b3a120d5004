//! An enclave whose server is this process, which stands in for the program.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use vmpl_device::Enclave;
use vmpl_outside::Event;
use vmpl_process::signals::{block_only, is_ignored, suffer};
use vmpl_server::Server;

use crate::carriers::{self, Conclusion, Outside};
use crate::door::Door;
use crate::signals::Signals;

/// What may come in from outside. The default is that of an enclave without a bundle.
#[derive(Default)]
pub struct Entrances {
    pub door: Option<Arc<Door>>,
    /// The signals that the program gets, if not all: bit `n - 1` stands for signal `n`. The others do to
    /// the enclave what they do to any process.
    pub signals: Option<Arc<AtomicU64>>,
}

struct Local<F> {
    server: Server,
    signals: Signals,
    entrances: Entrances,
    conclude: F,
}

/// Runs `enclave` to its end, and then exits with the status that `conclude` gives.
pub fn carry(
    enclave: Enclave,
    server: Server,
    entrances: Entrances,
    conclude: impl Fn(Conclusion) -> u8 + Send + 'static,
) -> io::Result<Infallible> {
    let signals = Signals::open()?;
    server.also_watch(signals.as_fd())?;
    if let Some(door) = &entrances.door {
        server.also_watch(door.as_fd())?;
    }
    carriers::run(
        enclave,
        Local {
            server,
            signals,
            entrances,
            conclude,
        },
    )
}

impl<F: Fn(Conclusion) -> u8 + Send + 'static> Outside for Local<F> {
    const IS_PROMPT: bool = true;

    fn news(&self) -> BorrowedFd<'_> {
        self.server.news()
    }

    fn collect_news(&mut self, timeout: Option<Duration>) {
        if !self.server.collect_news(timeout) {
            return;
        }
        let Entrances { door, signals } = &self.entrances;
        let wanted = signals.as_ref().map_or(u64::MAX, |it| it.load(Relaxed));
        for (number, to) in self.signals.pending() {
            if wanted & 1 << (number - 1) != 0 {
                self.server.tell(Event::Signal { number, to });
            } else if !is_ignored(number.into()) {
                suffer(number.into());
            }
        }
        for visitor in door.iter().flat_map(|it| it.take()) {
            self.server.introduce(visitor);
        }
    }

    fn serve(&mut self) -> Result<bool, String> {
        self.server.serve().map_err(|breach| breach.to_string())
    }

    fn follow(&mut self, _: u32) -> Option<Conclusion> {
        let ending = self.server.ending();
        if let Some(signal) = self.server.take_suspension().filter(|_| ending.is_none()) {
            crate::signals::suspend(signal);
        }
        ending.map(|it| Conclusion::Ended(it, None))
    }

    fn has_backlog(&self) -> bool {
        self.server.has_backlog()
    }

    fn bulk_bytes(&self) -> u64 {
        self.server.bulk_bytes()
    }

    fn conclude(&mut self, conclusion: Conclusion) -> u8 {
        // Nobody is left to take them, and what remains may take long.
        block_only([libc::SIGPIPE, libc::SIGXFSZ]);
        (self.conclude)(match (conclusion, self.server.finish()) {
            (Conclusion::Ended(ending, _), finished) => Conclusion::Ended(ending, finished.err()),
            (other, _) => other,
        })
    }
}
