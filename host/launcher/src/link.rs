//! The host's end of the port: threads that turn everything that can block into events.

use std::fs::File;
use std::io::{self, BufReader, PipeWriter, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use vmpl_files::blocking::Blocking;
use vmpl_files::destinations::Sink;
use vmpl_process::message::say;
use vmpl_process::signals::Caught;
use vmpl_wire::streams::Streams;
use vmpl_wire::{self as wire, STDIN, Sender, ToGuest, ToHost};

use super::channels::Opener;
use super::stdio::Input;
use super::terminal::Key;
use super::version_1;

const FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// Bounded, so that a guest which floods us only stalls itself.
pub type Events = mpsc::SyncSender<Event>;

pub enum Event {
    Guest(ToHost),
    /// The port closed, or carried something that breaks the protocol.
    PortFailed(io::Error),
    DaemonEnded,
    /// The command's stdout, stderr or terminal.
    OutputEnded(io::Result<()>),
    /// One of the job's files.
    FileEnded(anyhow::Result<()>),
    InputFailed(io::Error),
    Signal(Caught),
    Key(Key),
}

enum Outgoing {
    Current(ToGuest),
    Version1(version_1::ToGuest),
    /// Its drop says that all before it has been written.
    Mark(mpsc::Sender<()>),
}

pub struct Link {
    outbox: mpsc::SyncSender<Outgoing>,
    input_gate: Arc<OnceLock<()>>,
    pub opener: Opener,
    /// How many streams lead to the caller.
    pub outputs: usize,
}

pub struct Endpoints {
    pub input: File,
    pub keys: Vec<(u8, Key)>,
    pub outputs: Vec<(u8, File)>,
    pub files: Vec<Sink>,
    pub log: Option<Sink>,
    pub leftovers: Option<PipeWriter>,
    pub changes: Option<PipeWriter>,
    /// It is said once the command has started, and before any of its output.
    pub notice: Option<&'static str>,
}

impl Link {
    pub fn start(port: UnixStream, ends: Endpoints, events: &Events) -> io::Result<Self> {
        // Sending fails only when the port has closed, and the reader reports that.
        let sender = Sender::new(port.try_clone()?);
        let mut streams = Streams::new({
            let sender = sender.clone();
            move |packet| drop(sender.send(&ToGuest::Stream(packet)))
        });
        let (opener, outputs) = (
            Opener::new(sender.clone()),
            ends.outputs.len() + ends.files.len(),
        );
        let (outbox, queued) = mpsc::sync_channel(1024);
        thread::spawn(move || {
            queued.iter().try_for_each(|message| match message {
                Outgoing::Current(message) => sender.send(&message),
                Outgoing::Version1(message) => sender.send(&message),
                Outgoing::Mark(_mark) => Ok(()),
            })
        });

        let notify = {
            let events = events.clone();
            move |event| drop(events.send(event))
        };
        for (id, file) in ends.outputs {
            let notify = notify.clone();
            let done = move |result: io::Result<_>| notify(Event::OutputEnded(result.map(drop)));
            streams.add_sink(id, Blocking(file), done);
        }
        for (file, id) in ends.files.into_iter().zip(wire::FIRST_OUTPUT..) {
            let (notify, name) = (notify.clone(), file.name());
            streams.add_sink(id, file, move |result| {
                let context = || format!("cannot write {}", name.display());
                notify(Event::FileEnded(result.map(drop).with_context(context)));
            });
        }
        let input_gate = Arc::new(OnceLock::new());
        let input = Input {
            file: ends.input,
            gate: Arc::clone(&input_gate),
            keys: ends.keys,
            notify: notify.clone(),
        };
        streams.add_source(STDIN, input);

        let listener = Listener {
            streams,
            opener: opener.clone(),
            log: ends.log,
            leftovers: ends.leftovers,
            changes: ends.changes,
            notice: ends.notice,
        };
        thread::spawn(move || {
            let Err(error) = listener.listen(port, &notify);
            notify(Event::PortFailed(error));
        });
        Ok(Self {
            outbox,
            input_gate,
            opener,
            outputs,
        })
    }

    /// Never blocks: a guest that has stopped reading loses the message.
    pub fn send(&self, message: ToGuest) {
        let _ = self.outbox.try_send(Outgoing::Current(message));
    }

    pub fn send_version_1(&self, message: version_1::ToGuest) {
        let _ = self.outbox.try_send(Outgoing::Version1(message));
    }

    /// Waits a moment, until all that was sent has left this process.
    pub fn flush(&self) {
        let (mark, passed) = mpsc::channel();
        let _ = self.outbox.try_send(Outgoing::Mark(mark));
        let _ = passed.recv_timeout(FLUSH_LIMIT);
    }

    /// Until this call, the bytes of stdin stay with the caller.
    pub fn open_input(&self) {
        self.input_gate.get_or_init(|| ());
    }
}

struct Listener {
    streams: Streams,
    opener: Opener,
    log: Option<Sink>,
    leftovers: Option<PipeWriter>,
    changes: Option<PipeWriter>,
    notice: Option<&'static str>,
}

impl Listener {
    fn listen(
        mut self,
        port: UnixStream,
        notify: impl Fn(Event),
    ) -> io::Result<std::convert::Infallible> {
        let mut port = BufReader::with_capacity(4 * wire::CHUNK, port);
        // The reader gives the reason if it has stopped.
        let keep = |to: &mut Option<PipeWriter>, bytes: &[u8]| {
            drop(to.as_mut().map(|it| it.write_all(bytes)))
        };
        loop {
            match (wire::receive(&mut port)?, &mut self.log) {
                (ToHost::Stream(packet), _) => self.streams.receive(packet)?,
                (ToHost::Channel(id, traffic), _) => self.opener.receive(id, traffic)?,
                (ToHost::KernelLog(text), Some(log)) => _ = log.write_all(&text),
                (message, _) => {
                    match &message {
                        ToHost::Started => self.notice.take().into_iter().for_each(say),
                        ToHost::Leftovers(bytes) => keep(&mut self.leftovers, bytes),
                        ToHost::Changes(bytes) => keep(&mut self.changes, bytes),
                        ToHost::Exited(_) | ToHost::Interrupted => {
                            (self.leftovers, self.changes) = (None, None)
                        }
                        _ => {}
                    }
                    notify(Event::Guest(message));
                }
            }
        }
    }
}
