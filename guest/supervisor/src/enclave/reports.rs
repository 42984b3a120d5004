//! The way of the enclave kernel's reports from the server to the supervisor, and of questions back.
//!
//! A worker's kernel may report anything, in any order. Neither process may come to wait for the other by that.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use vmpl_abi::device::{ACTION_PROBE, ACTION_VIOLATION, Event};
use vmpl_outside::{
    Ending, Endpoint, MAX_HEADER, MAX_PAYLOAD, Notice, Question, Report, Usage, Used,
};
use zerocopy::{FromBytes, FromZeros};

use crate::log::Context;
use crate::observer::Observer;
use crate::task::{MAX_PATH, Task};
use crate::uses::Use;

/// Of the paths that a bundle lacks, so many of the last are kept.
const MAX_MISSED: usize = 2048;
/// With room for what [`Message`] adds.
const MAX_MESSAGE: usize = MAX_HEADER + MAX_PAYLOAD + 64;

#[derive(Serialize, Deserialize)]
enum Message<'a> {
    /// With its payload, and whether its thread waits for questions.
    Report(#[serde(borrow)] Report<'a>, &'a [u8], bool),
    /// The server's own status cannot tell a signal from an exit with 128 more.
    Ended(Ending),
    Reached(Milestone),
}

/// What the server of a worker's enclave has to say itself.
#[derive(Serialize, Deserialize)]
pub enum Milestone {
    /// The worker has taken the job.
    Start,
    DiskLimit,
}

fn send(socket: &OwnedFd, message: &impl Serialize) -> Option<()> {
    let bytes = postcard::to_stdvec(message).ok()?;
    retry_on_intr(|| net::send(socket, &bytes, SendFlags::NOSIGNAL))
        .ok()
        .map(drop)
}

/// `None` if there is none, or the other side has gone.
fn receive(socket: &OwnedFd, flags: RecvFlags) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(MAX_MESSAGE);
    retry_on_intr(|| net::recv(socket, rustix::buffer::spare_capacity(&mut bytes), flags)).ok()?;
    Some(bytes).filter(|it| !it.is_empty())
}

/// The server's end.
#[derive(Clone)]
pub struct Reporter {
    socket: Arc<OwnedFd>,
    /// The supervisor waits for an answer.
    is_asked: Arc<AtomicBool>,
}

impl Reporter {
    pub fn ended(&self, ending: Ending) {
        self.settle();
        // Without a supervisor, the sandbox is gone in any case.
        let _ = send(&self.socket, &Message::Ended(ending));
    }

    pub fn reached(&self, milestone: Milestone) {
        self.settle();
        let _ = send(&self.socket, &Message::Reached(milestone));
    }

    /// Ends the questions that the kernel has left open, or the next message would pass for an answer.
    fn settle(&self) {
        while self.is_asked.load(Relaxed) {
            self.pass_on(Report::Answer, &[], true);
        }
    }

    fn pass_on(&self, report: Report, payload: &[u8], waits: bool) -> Option<Question> {
        self.is_asked.store(false, Relaxed);
        send(&self.socket, &Message::Report(report, payload, waits)).filter(|()| waits)?;
        let question = receive(&self.socket, RecvFlags::empty())?;
        let question: Option<Question> = postcard::from_bytes(&question).ok()?;
        self.is_asked.store(question.is_some(), Relaxed);
        question
    }
}

impl vmpl_server::Supervisor for Reporter {
    fn report(&mut self, report: Report, payload: Vec<u8>, may_ask: bool) -> Option<Question> {
        let is_asked = self.is_asked.load(Relaxed);
        match report {
            Report::Answer if is_asked => return self.pass_on(report, &payload, true),
            // The next one says the same, and more.
            Report::Usage(_) if is_asked => return None,
            _ => {}
        }
        self.settle();
        self.pass_on(report, &payload, may_ask)
    }
}

impl AsFd for Reporter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The supervisor's end.
pub struct Reports {
    socket: std::rc::Rc<OwnedFd>,
    /// How often `[limits] tasks` has refused one.
    pub refused_tasks: u64,
    pub ending: Option<Ending>,
    pub missed: Missed,
    /// These three are only about a worker's enclave.
    pub has_started: bool,
    pub is_over_disk: bool,
    pub usage: Option<Usage>,
}

/// The paths that a bundle's program has looked for in vain, in order, and each once.
#[derive(Default)]
pub struct Missed(VecDeque<Vec<u8>>, HashSet<Vec<u8>>);

impl Missed {
    fn note(&mut self, path: &[u8]) {
        if !path.contains(&b'\n') && self.1.insert(path.into()) {
            self.0.push_back(path.into());
        }
        if let Some(first) = self
            .0
            .drain(..self.0.len().saturating_sub(MAX_MISSED))
            .next()
        {
            self.1.remove(&first);
        }
    }

    pub fn write(&self, mut to: impl Write) -> io::Result<()> {
        (self.0.iter()).try_for_each(|path| to.write_all(&[path, &b"\n"[..]].concat()))
    }
}

/// Asks the enclave kernel about the thread that is waiting.
pub struct Informant(std::rc::Rc<OwnedFd>);

impl Informant {
    pub fn ask(&self, question: Question) -> Option<Vec<u8>> {
        send(&self.0, &Some(question))?;
        let answer = receive(&self.0, RecvFlags::empty())?;
        let Message::Report(_, bytes, _) = postcard::from_bytes(&answer).ok()? else {
            return None;
        };
        Some(bytes.to_vec()).filter(|it| !it.is_empty())
    }
}

impl Reports {
    pub fn pair() -> io::Result<(Self, Reporter)> {
        let (ours, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((
            Self {
                socket: ours.into(),
                refused_tasks: 0,
                ending: None,
                missed: Missed::default(),
                has_started: false,
                is_over_disk: false,
                usage: None,
            },
            Reporter {
                socket: theirs.into(),
                is_asked: Arc::default(),
            },
        ))
    }

    /// Gives `observer` one report, if there is any. Returns whether its thread waits for [`Self::release`].
    pub fn take(&mut self, observer: &mut Observer, context: Context) -> Option<bool> {
        let bytes = receive(&self.socket, RecvFlags::DONTWAIT)?;
        let (report, payload, waits) = match postcard::from_bytes(&bytes).ok()? {
            Message::Report(report, payload, waits) => (report, payload, waits),
            Message::Ended(ending) => {
                self.ending = Some(ending);
                return Some(false);
            }
            Message::Reached(milestone) => {
                match milestone {
                    Milestone::Start => self.has_started = true,
                    Milestone::DiskLimit => self.is_over_disk = true,
                }
                return Some(false);
            }
        };
        let peer = |it: Endpoint| SocketAddr::new(it.address, it.port).into();
        match report {
            Report::Event => {
                // An enclave has neither probes nor protected code, and reports each call by itself.
                let event = match Event::read_from_bytes(payload) {
                    Ok(it) if ![ACTION_PROBE, ACTION_VIOLATION].contains(&it.action) => it,
                    _ => return Some(waits),
                };
                let event = Event { count: 1, ..event };
                observer.take_from(
                    &Task::in_enclave(event.tid, waits.then(|| Informant(self.socket.clone()))),
                    &event,
                    context,
                );
            }
            Report::Refused {
                tid,
                call,
                used,
                errno,
            } => {
                let used = match used {
                    Used::File(_, path) if path.len() > MAX_PATH => return Some(waits),
                    Used::File(op, path) => Use::File(op, OsStr::from_bytes(path).into()),
                    Used::Connect(to) => Use::Connect(peer(to)),
                    Used::Bind(port) => Use::Bind(port),
                    Used::Udp(to) => Use::Udp(peer(to)),
                    Used::UdpBind(port) => Use::UdpBind(port),
                };
                let event = Event {
                    tid,
                    number: call,
                    count: 1,
                    ..Event::new_zeroed()
                };
                observer.judge(
                    &Task::in_enclave(tid, None),
                    &event,
                    Some(vec![used]),
                    Err(errno.0),
                    context,
                );
            }
            Report::Unimplemented(number) => observer.summary.note_unimplemented(number),
            Report::TaskLimit => self.refused_tasks += 1,
            Report::Notice(Notice::Missed(path)) => self.missed.note(path),
            Report::Usage(usage) => self.usage = Some(usage),
            Report::Answer | Report::Notice(_) => {}
        }
        Some(waits)
    }

    pub fn release(&self) {
        // A server that has gone waits for nothing.
        let _ = send(&self.socket, &None::<Question>);
    }
}

impl AsFd for Reports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
