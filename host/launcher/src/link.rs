//! The host's end of the port: threads that turn everything that can block into events.

use std::fs::File;
use std::io::{self, BufReader, PipeWriter, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use anyhow::Context;
use vmpl_files::blocking::Blocking;
use vmpl_files::destinations::Sink;
use vmpl_process::message::say;
use vmpl_process::signals::Caught;
use vmpl_wire::streams::Streams;
use vmpl_wire::{self as wire, STDIN, Sender, ToGuest, ToHost};

use super::stdio::Input;
use super::terminal::Key;
use super::version_1;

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
}

pub struct Link {
    outbox: mpsc::SyncSender<Outgoing>,
    input_gate: Arc<OnceLock<()>>,
}

pub struct Endpoints {
    pub input: File,
    pub keys: Vec<(u8, Key)>,
    pub outputs: Vec<(u8, File)>,
    pub files: Vec<Sink>,
    pub log: Option<Sink>,
    pub leftovers: PipeWriter,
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
        let (outbox, queued) = mpsc::sync_channel(1024);
        thread::spawn(move || {
            queued.iter().try_for_each(|message| match message {
                Outgoing::Current(message) => sender.send(&message),
                Outgoing::Version1(message) => sender.send(&message),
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

        thread::spawn(move || {
            let Err(error) = listen(
                port,
                &streams,
                ends.log,
                ends.leftovers,
                ends.notice,
                &notify,
            );
            notify(Event::PortFailed(error));
        });
        Ok(Self { outbox, input_gate })
    }

    /// Never blocks: a guest that has stopped reading loses the message.
    pub fn send(&self, message: ToGuest) {
        let _ = self.outbox.try_send(Outgoing::Current(message));
    }

    pub fn send_version_1(&self, message: version_1::ToGuest) {
        let _ = self.outbox.try_send(Outgoing::Version1(message));
    }

    /// Until this call, the bytes of stdin stay with the caller.
    pub fn open_input(&self) {
        self.input_gate.get_or_init(|| ());
    }
}

fn listen(
    port: UnixStream,
    streams: &Streams,
    mut log: Option<Sink>,
    leftovers: PipeWriter,
    mut notice: Option<&str>,
    notify: impl Fn(Event),
) -> io::Result<std::convert::Infallible> {
    let (mut port, mut leftovers) = (BufReader::new(port), Some(leftovers));
    loop {
        let message = match (wire::receive(&mut port)?, &mut log) {
            (ToHost::Stream(packet), _) => {
                streams.receive(packet)?;
                continue;
            }
            (ToHost::KernelLog(text), Some(log)) => {
                let _ = log.write_all(&text);
                continue;
            }
            (message, _) => message,
        };
        match &message {
            ToHost::Started => notice.take().into_iter().for_each(say),
            // The reader gives the reason if it has stopped.
            ToHost::Leftovers(bytes) => drop(leftovers.as_mut().map(|it| it.write_all(bytes))),
            ToHost::Exited(_) | ToHost::Interrupted => leftovers = None,
            _ => {}
        }
        notify(Event::Guest(message));
    }
}
