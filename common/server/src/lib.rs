//! The server of the [outside protocol](vmpl_outside): it does an enclave's I/O, over any transport.
//!
//! It does not trust the enclave. It acts with the rights of its own process, so whoever starts it must
//! first have Linux confine that to the policy's `[files]` and `[net]`, or else give it a [`View`], which it
//! enforces itself, within the [`limits`]. It never waits for a peer, so one slow socket holds up no other.

mod attributes;
mod channel;
mod files;
mod handles;
pub mod limits;
mod locks;
mod names;
mod network;
mod places;
#[expect(
    unsafe_code,
    reason = "has Linux copy straight to and from the transport"
)]
mod raw;
mod sockets;
mod terminal;
mod view;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use vmpl_outside::{
    Ending, Event, Garbled, Launch, MAX_HEADER, MAX_PAYLOAD, Question, Receiver, Reply, Report,
    Request, Sender, Time, ToKernel, ToServer, VERSION,
};
use vmpl_shared::Bytes;

use handles::Handles;
pub use network::{Aim, MAX_SOCKETS, Network, Route};
pub use sockets::new_socket;
pub use view::{Access, Keyboard, Root, View};

/// How often the enclave's date is put right.
const DATE_INTERVAL: Duration = Duration::from_secs(1);

/// The enclave has done what no honest kernel would.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("the enclave broke the protocol: {0}")]
pub struct Breach(&'static str);

impl From<Garbled> for Breach {
    fn from(_: Garbled) -> Self {
        Self("its messages are garbled")
    }
}

/// Whoever keeps the summary, the log and the trace.
pub trait Supervisor: Send {
    /// With `may_ask`, the thread waits, and the result is what to ask about it next.
    fn report(&mut self, report: Report, payload: Vec<u8>, may_ask: bool) -> Option<Question>;

    /// The file of evidence for a statement that a bundle's kernel has signed.
    fn attest(&mut self, _signature: [u8; 64]) -> io::Result<Vec<u8>> {
        Err(Errno::OPNOTSUPP.into())
    }
}

/// A reply, and the length of its payload.
type Answer = rustix::io::Result<(Reply, usize)>;

fn done<T>(result: rustix::io::Result<T>) -> Answer {
    result.map(|_| (Reply::Done, 0))
}

fn errno(errno: Errno) -> vmpl_outside::Errno {
    vmpl_outside::Errno(errno.raw_os_error().unsigned_abs() as u16)
}

fn now() -> Time {
    let now = clock_gettime(ClockId::Realtime);
    Time {
        seconds: now.tv_sec,
        nanoseconds: now.tv_nsec.unsigned_abs() as u32,
    }
}

/// What only a worker could harm us with. `unread` events wait for it.
fn check_worker(request: &Request, unread: usize) -> Result<(), Breach> {
    const STOPS: [i32; 4] = [libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
    match *request {
        _ if unread > limits::MAX_EVENTS => Err(Breach("it keeps asking, and reads nothing")),
        Request::Suspend(signal) if !STOPS.contains(&signal.into()) => {
            Err(Breach("it has stopped for a signal that stops nothing"))
        }
        Request::Report(Report::Notice(_)) => Err(Breach("it speaks of a bundle, and has none")),
        _ => Ok(()),
    }
}

/// The way to the kernel.
struct Outbox {
    sender: Box<dyn Sender + Send>,
    header: Box<[u8]>,
    has_sent: bool,
    /// A reply or a request waits for room.
    is_behind: bool,
    /// An event that has let [`Event::Changed`] go first, and its payload. Nothing else may overtake it.
    held: Option<(Event, Vec<u8>)>,
}

impl Outbox {
    fn send(&mut self, message: &ToKernel, len: usize) {
        let header = postcard::to_slice(message, &mut self.header).expect("every header fits");
        self.sender.send(header, len);
        self.has_sent = true;
    }

    /// Returns whether nothing is held any more.
    fn send_held(&mut self) -> Result<bool, Breach> {
        if let Some((event, payload)) = self.held.take() {
            match self
                .sender
                .reserve(payload.len())?
                .map(|it| it.write(&payload))
            {
                Some(()) => self.send(&ToKernel::Event(event), payload.len()),
                None => self.held = Some((event, payload)),
            }
        }
        Ok(self.held.is_none())
    }
}

pub struct Server {
    receiver: Box<dyn Receiver + Send>,
    outbox: Outbox,
    header: Vec<u8>,
    obeyed: u64,
    state: State,
}

/// All but the transport, which is in use while a request is obeyed.
struct State {
    launch: Launch,
    /// What is left to send of the launch, once it has been asked for.
    encoded_launch: Option<VecDeque<u8>>,
    handles: Handles,
    supervisor: Box<dyn Supervisor>,
    date_sent: Instant,
    suspension: Option<u8>,
    ending: Option<Ending>,
}

impl Server {
    /// The program inherits `streams`, each under its number.
    pub fn new(
        sender: Box<dyn Sender + Send>,
        receiver: Box<dyn Receiver + Send>,
        mut launch: Launch,
        streams: Vec<(RawFd, OwnedFd)>,
        supervisor: Box<dyn Supervisor>,
    ) -> io::Result<Self> {
        let mut handles = Handles::new()?;
        launch.streams = handles.inherit(streams)?;
        Ok(Self {
            receiver,
            outbox: Outbox {
                sender,
                header: vec![0; MAX_HEADER].into(),
                has_sent: false,
                is_behind: false,
                held: None,
            },
            header: Vec::new(),
            obeyed: 0,
            state: State {
                launch,
                encoded_launch: None,
                handles,
                supervisor,
                date_sent: Instant::now(),
                suspension: None,
                ending: None,
            },
        })
    }

    /// Has the program's path `inside` lead to the real path `outside`. From the first call on, no other
    /// path leads anywhere.
    pub fn mount(&mut self, inside: &[u8], outside: &[u8]) {
        self.state.handles.places.add(inside, outside);
    }

    /// Opens the roots of `view`, so it comes before the process is confined. From then on no other path
    /// leads anywhere, and there are no sockets without [`Self::use_network`]. It needs `/proc` afterwards too.
    pub fn show(&mut self, view: View) -> io::Result<()> {
        let (handles, namespace) = (&mut self.state.handles, view::Namespace::new(&view)?);
        if let Some(watcher) = namespace.watcher.fd() {
            handles.watch_files(watcher)?;
        }
        handles.namespace = Some(namespace.into());
        if let network::Sockets::Plain = handles.sockets {
            handles.sockets = network::Sockets::Refused;
        }
        Ok(())
    }

    /// Whether something has been refused for [`View::disk`].
    pub fn is_over_disk(&self) -> bool {
        let namespace = self.state.handles.namespace.as_ref();
        namespace.is_some_and(|it| it.disk.is_over)
    }

    /// From now on, `network` decides what sockets may do.
    pub fn use_network(&mut self, network: Box<dyn Network>) {
        self.state.handles.sockets = network::Sockets::Guarded(network, Default::default());
    }

    /// Queues an [`Event::Visitor`] for the next [`Self::serve`].
    pub fn introduce(&mut self, connection: OwnedFd) {
        self.state.handles.visitors.push_back(connection);
    }

    /// Obeys the requests that have come, and sends what news there is room for. Returns whether the
    /// kernel has been sent anything.
    pub fn serve(&mut self) -> Result<bool, Breach> {
        let (outbox, state) = (&mut self.outbox, &mut self.state);
        while let Some(message) = self.receiver.peek()? {
            self.header.clear();
            message.header.append_to(&mut self.header);
            let ToServer { call, request } =
                postcard::from_bytes(&self.header).map_err(|_| Breach("a request is malformed"))?;
            let room = match call {
                Some(_) if !outbox.send_held()? => None,
                Some(_) => outbox.sender.reserve(MAX_PAYLOAD)?,
                None => Some(message.payload.part(..0)),
            };
            let Some(room) = room else {
                outbox.sender.flush()?;
                outbox.is_behind = true;
                return Ok(true);
            };
            if let Some(namespace) = &mut state.handles.namespace {
                check_worker(&request, state.handles.events.len())?;
                namespace.watcher.begin();
            }
            let answer = state.obey(request, message.payload, room, call.is_some())?;
            if let Some(call) = call {
                let len = answer.as_ref().map_or(0, |it| it.1);
                outbox.send(
                    &ToKernel::Reply {
                        call,
                        result: answer.map(|it| it.0).map_err(errno),
                        has_changed: state.handles.take_change(),
                    },
                    len,
                );
            } else if let Some(namespace) = &mut state.handles.namespace {
                namespace.watcher.drain();
            }
            self.receiver.consume();
            self.obeyed += 1;
        }
        state.handles.send_news(outbox)?;
        outbox.is_behind = !outbox.sender.flush()? || outbox.held.is_some();
        Ok(std::mem::take(&mut outbox.has_sent))
    }

    /// How much has been read from and written to a bundle and its stores.
    pub fn bulk_bytes(&self) -> u64 {
        self.state.handles.bulk_bytes
    }

    /// How many requests, so far.
    pub fn obeyed(&self) -> u64 {
        self.obeyed
    }

    /// Readable when [`Self::collect_news`] would find any.
    pub fn news(&self) -> BorrowedFd<'_> {
        self.state.handles.epoll.as_fd()
    }

    /// Whether there is news that there has been no room for.
    pub fn has_backlog(&self) -> bool {
        self.state.handles.has_backlog()
    }

    /// Whether [`Self::serve`] has more to do once there is room, even if nothing else comes.
    pub fn has_work(&self) -> bool {
        self.outbox.is_behind || self.has_backlog()
    }

    /// Notes what has happened to sockets and streams, for the next [`Self::serve`].
    pub fn collect_news(&mut self, timeout: Option<Duration>) -> bool {
        let has_other = self.state.handles.collect_news(timeout);
        if self.state.date_sent.elapsed() >= DATE_INTERVAL {
            self.state.date_sent = Instant::now();
            self.tell(Event::Date(now()));
        }
        has_other
    }

    /// Has [`Self::collect_news`] return `true` while `other` is readable.
    pub fn also_watch(&self, other: BorrowedFd) -> io::Result<()> {
        Ok(self.state.handles.also_watch(other)?)
    }

    /// Queues `event` for the next [`Self::serve`].
    pub fn tell(&mut self, event: Event) {
        self.state.handles.events.push_back(event);
    }

    /// The signal for which the program has stopped, once.
    pub fn take_suspension(&mut self) -> Option<u8> {
        self.state.suspension.take()
    }

    pub fn ending(&self) -> Option<Ending> {
        self.state.ending
    }

    /// Waits until all that the program wrote has left. The error is that of a write of whose failure
    /// it never heard.
    pub fn finish(&mut self) -> io::Result<()> {
        Ok(self.state.handles.finish()?)
    }
}

impl State {
    fn obey(
        &mut self,
        request: Request,
        payload: &Bytes,
        room: &Bytes,
        is_call: bool,
    ) -> Result<Answer, Breach> {
        let handles = &mut self.handles;
        Ok(match request {
            _ if self.ending.is_some() => return Err(Breach("a request came after the end")),
            Request::Launch { version: VERSION } => self.launch(room),
            Request::Launch { .. } => {
                return Err(Breach("its kernel is from another version of vmpl"));
            }
            Request::Lookup {
                path,
                known,
                siblings,
            } => handles.look_up(path, known, siblings, room),
            Request::Open {
                target,
                flags,
                mode,
                ahead,
            } => handles.open(target, flags, mode, room.part(..ahead.min(room.len()))),
            Request::Close { handle, reset } => done(handles.close(handle, reset)),
            Request::Read {
                handle,
                offset,
                len,
            } => handles.read(handle, offset, room.part(..len.min(room.len()))),
            Request::Write { handle, at } => done(Ok(handles.write(handle, at, payload)?)),
            Request::Flush { handle, durability } => handles.flush(handle, durability),
            Request::Stat(target) => handles.stat(target),
            Request::Change(target, change) => handles.change(target, change),
            Request::Make { path, node } => handles.make(path, node),
            Request::Remove { path, is_directory } => done(handles.unlink(path, is_directory)),
            Request::Rename { from, to, mode } => done(handles.rename(from, to, mode)),
            Request::List { handle, restart } => handles.list(handle, restart, room),
            Request::Access { target, rights } => done(handles.access(target, rights)),
            Request::Space(target) => handles.space(target),
            Request::Lock { handle, action } => handles.lock(handle, action),
            Request::Seek {
                handle,
                offset,
                whence,
            } => handles.seek(handle, offset, whence),
            Request::Terminal { handle, action } => handles.terminal(handle, action, payload, room),
            Request::Watch(handle) => done(handles.watch(handle)),
            Request::AwaitWriter(handle) => done(handles.await_writer(handle)),
            Request::Socket { is_v6, protocol } => handles.socket(is_v6, protocol),
            Request::Attach { handle, action } => handles.attach(handle, action),
            Request::Option {
                handle,
                level,
                name,
                set,
            } => handles.option(handle, (level, name), set.then_some(payload), room),
            Request::Send {
                handle,
                to,
                ancillary,
            } => handles.send_datagram(handle, to, &ancillary, payload),
            Request::Consumed { handle, amount } => done(handles.reopen_window(handle, amount)),
            Request::Poll => done(Ok(handles.collect_news(Some(Duration::ZERO)))),
            Request::Report(report) => {
                let question = self.supervisor.report(report, payload.to_vec(), is_call);
                Ok((question.map_or(Reply::Done, Reply::Question), 0))
            }
            Request::Suspend(signal) => done(Ok(self.suspension.replace(signal))),
            Request::Attest => self.attest(payload, room),
            Request::End(ending) => done(Ok(self.ending.replace(ending))),
        })
    }

    fn attest(&mut self, payload: &Bytes, room: &Bytes) -> Answer {
        let signature = payload.to_vec().try_into().map_err(|_| Errno::INVAL)?;
        let file = self.supervisor.attest(signature);
        let file = file.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        (file.len() <= room.len())
            .then(|| room.write(&file))
            .ok_or(Errno::MSGSIZE)?;
        Ok((Reply::Done, file.len()))
    }

    fn launch(&mut self, room: &Bytes) -> Answer {
        let encoded = self.encoded_launch.get_or_insert_with(|| {
            let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
            (self.launch.date, self.launch.uptime) = (now(), uptime.as_nanos() as u64);
            postcard::to_stdvec(&std::mem::take(&mut self.launch))
                .expect("it is plain data")
                .into()
        });
        let part = Vec::from_iter(encoded.drain(..encoded.len().min(room.len())));
        room.write(&part);
        Ok((Reply::Done, part.len()))
    }
}
