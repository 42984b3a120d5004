//! The daemon's threads that join its clients to the guest, and tell it what they hear.

use std::convert::Infallible;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use vmpl_files::destinations::Sink;
use vmpl_wire::channels::Target;
use vmpl_wire::{self as wire, Sender, ToHost};

use super::losses::Losses;
use super::protocol::{self, ASK, Admission, News, RUN, STOP, STOPPED};
use crate::boot::Setting;
use crate::channels::{Opener, Slots};
use crate::network::Relay;

const MAX_RUNS: usize = 256;
/// After an error such as a lack of descriptors, which would only come again at once.
const PAUSE: Duration = Duration::from_millis(50);

pub enum Event {
    Guest(ToHost),
    /// The port has closed, or a file server has ended.
    MachineStopped,
    /// With the cause.
    End(String),
    CallerLeft,
}

pub struct Switchboard {
    setting: Setting,
    pub opener: Opener,
    slots: Slots,
    losses: Mutex<Losses>,
    relay: Relay,
    is_up: OnceLock<()>,
    events: SyncSender<Event>,
}

impl Switchboard {
    /// Starts to hear the guest at `port`, and the clients at `socket`. Runs wait for [`Switchboard::open`].
    pub fn start(
        setting: &Setting,
        (port, sender): (UnixStream, Sender),
        socket: UnixListener,
        (losses, relay): (Losses, Relay),
        log: Option<Sink>,
        events: SyncSender<Event>,
    ) -> Arc<Self> {
        let board = Arc::new(Self {
            setting: setting.clone(),
            opener: Opener::new(sender),
            slots: Slots::new(MAX_RUNS),
            losses: Mutex::new(losses),
            relay,
            is_up: OnceLock::new(),
            events,
        });
        let [for_guest, for_clients] = [(); 2].map(|()| Arc::clone(&board));
        thread::spawn(move || for_guest.hear_guest(port, log));
        thread::spawn(move || for_clients.hear_clients(&socket));
        board
    }

    pub fn open(&self) {
        self.is_up.get_or_init(|| ());
    }

    fn hear_guest(&self, port: UnixStream, mut log: Option<Sink>) {
        let mut port = BufReader::new(port);
        let mut listen = || -> io::Result<Infallible> {
            loop {
                match (wire::receive(&mut port)?, &mut log) {
                    (ToHost::Channel(id, traffic), _) => self.opener.receive(id, traffic)?,
                    (ToHost::KernelLog(text), Some(log)) => _ = log.write_all(&text),
                    (message, _) => _ = self.events.send(Event::Guest(message)),
                }
            }
        };
        let Err(error) = listen();
        let _ = self.events.send(match error.kind() {
            io::ErrorKind::InvalidData => Event::End(format!("the guest sent {error}")),
            _ => Event::MachineStopped,
        });
    }

    fn hear_clients(self: Arc<Self>, socket: &UnixListener) {
        for client in socket.incoming() {
            let board = Arc::clone(&self);
            match client {
                // The client reports a connection that fails.
                Ok(client) => _ = thread::spawn(move || board.answer(client)),
                Err(_) => thread::sleep(PAUSE),
            }
        }
    }

    fn answer(&self, mut client: UnixStream) -> io::Result<()> {
        protocol::peer(&client)?;
        let (mut request, answer) = ([0], Sender::new(client.try_clone()?));
        client.read_exact(&mut request)?;
        let look = || {
            self.losses
                .lock()
                .expect("nothing panics under this lock")
                .look()
        };
        match request {
            [RUN] => {
                self.is_up.wait();
                let Some(slot) = self.slots.try_take() else {
                    return answer
                        .send(&Admission::Refused(format!("has {MAX_RUNS} runs already")));
                };
                answer.send(&Admission::Granted(
                    Box::new(self.setting.clone()),
                    look().0,
                ))?;
                self.opener.open(Target::Run, client, slot);
            }
            [ASK] => {
                let ((losses, last_loss), advice) = (look(), self.relay.take_advice());
                answer.send(&News {
                    losses,
                    last_loss,
                    advice,
                })?;
            }
            [STOP] => _ = self.events.send(Event::End(STOPPED.into())),
            _ => {}
        }
        Ok(())
    }
}
