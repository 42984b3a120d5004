//! The way of the enclave kernel's reports from the server to the supervisor, and of questions back.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use vmpl_abi::device::Event;
use vmpl_outside::{MAX_HEADER, MAX_PAYLOAD, Question, Report, Used};
use zerocopy::{FromBytes, FromZeros};

use crate::log::Context;
use crate::observer::Observer;
use crate::task::Task;
use crate::uses::Use;

/// A report, its payload, and whether its thread waits for questions.
type Message<'a> = (Report<'a>, &'a [u8], bool);

fn send(socket: &OwnedFd, message: &impl serde::Serialize) -> Option<()> {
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
pub struct Reporter(OwnedFd);

impl vmpl_server::Supervisor for Reporter {
    fn report(&mut self, report: Report, payload: Vec<u8>, may_ask: bool) -> Option<Question> {
        send(&self.0, &(report, &payload[..], may_ask)).filter(|()| may_ask)?;
        postcard::from_bytes(&receive(&self.0, RecvFlags::empty())?).ok()?
    }
}

/// The supervisor's end.
pub struct Reports {
    socket: std::rc::Rc<OwnedFd>,
    /// How often `[limits] tasks` has refused one.
    pub refused_tasks: u64,
}

/// Asks the enclave kernel about the thread that is waiting.
pub struct Informant(std::rc::Rc<OwnedFd>);

impl Informant {
    pub fn ask(&self, question: Question) -> Option<Vec<u8>> {
        send(&self.0, &Some(question))?;
        let answer = receive(&self.0, RecvFlags::empty())?;
        let (_, bytes, _): Message = postcard::from_bytes(&answer).ok()?;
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
            },
            Reporter(theirs),
        ))
    }

    /// Gives `observer` one report, if there is any. Returns whether its thread waits for [`Self::release`].
    pub fn take(&mut self, observer: &mut Observer, context: Context) -> Option<bool> {
        let bytes = receive(&self.socket, RecvFlags::DONTWAIT)?;
        let (report, payload, waits): Message = postcard::from_bytes(&bytes).ok()?;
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
                    Used::Connect(port) => Use::Connect(port),
                    Used::Bind(port) => Use::Bind(port),
                    Used::Udp(port) => Use::Udp(port),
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
            Report::Answer => {}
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
