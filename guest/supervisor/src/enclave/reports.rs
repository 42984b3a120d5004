//! The way of the enclave kernel's reports from the server to the supervisor, and of questions back.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use vmpl_abi::device::Event;
use vmpl_outside::{Ending, Endpoint, MAX_HEADER, MAX_PAYLOAD, Notice, Question, Report, Used};
use zerocopy::{FromBytes, FromZeros};

use crate::log::Context;
use crate::observer::Observer;
use crate::task::Task;
use crate::uses::Use;

/// Of the paths that a bundle lacks, so many of the last are kept.
const MAX_MISSED: usize = 2048;

#[derive(Serialize, Deserialize)]
enum Message<'a> {
    /// With its payload, and whether its thread waits for questions.
    Report(#[serde(borrow)] Report<'a>, &'a [u8], bool),
    /// The server's own status cannot tell a signal from an exit with 128 more.
    Ended(Ending),
}

fn send(socket: &OwnedFd, message: &impl Serialize) -> Option<()> {
    let bytes = postcard::to_stdvec(message).ok()?;
    retry_on_intr(|| net::send(socket, &bytes, SendFlags::NOSIGNAL))
        .ok()
        .map(drop)
}

/// `None` if there is none, or the other side has gone.
fn receive(socket: &OwnedFd, flags: RecvFlags) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(MAX_HEADER + MAX_PAYLOAD);
    retry_on_intr(|| net::recv(socket, rustix::buffer::spare_capacity(&mut bytes), flags)).ok()?;
    Some(bytes).filter(|it| !it.is_empty())
}

/// The server's end.
#[derive(Clone)]
pub struct Reporter(Arc<OwnedFd>);

impl Reporter {
    pub fn ended(&self, ending: Ending) {
        // Without a supervisor, the sandbox is gone in any case.
        let _ = send(&self.0, &Message::Ended(ending));
    }
}

impl vmpl_server::Supervisor for Reporter {
    fn report(&mut self, report: Report, payload: Vec<u8>, may_ask: bool) -> Option<Question> {
        send(&self.0, &Message::Report(report, &payload, may_ask)).filter(|()| may_ask)?;
        postcard::from_bytes(&receive(&self.0, RecvFlags::empty())?).ok()?
    }
}

/// The supervisor's end.
pub struct Reports {
    socket: std::rc::Rc<OwnedFd>,
    /// How often `[limits] tasks` has refused one.
    pub refused_tasks: u64,
    pub ending: Option<Ending>,
    pub missed: Missed,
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
            },
            Reporter(theirs.into()),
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
        };
        let peer = |it: Endpoint| SocketAddr::new(it.address, it.port).into();
        match report {
            Report::Event => {
                let event = Event::read_from_bytes(payload).ok()?;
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
            Report::Answer | Report::Notice(_) | Report::Usage(_) => {}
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
