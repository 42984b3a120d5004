//! The worker's side of the gate. A key that is not listed learns nothing, and leaves no trace.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use vmpl_abi::enclave::Service;
use vmpl_channel::{Answer, Greeting, Keys, Purpose, Refusal};
use vmpl_evidence::{Gather, Timed, Visit, answer_visitor, complain, take_visitors};

use super::queue::{Client, Queue};
use super::{MAX_QUEUE, Machine, Notice, random, receive_body};
use crate::keep_alive;

/// A client that does not ask for its enclave's evidence in this time loses its turn.
pub const TURN_LIMIT: Duration = Duration::from_secs(10);
/// The close of a client's last job may still be on its way. For so long it hears nothing of jobs ahead.
const SETTLING: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

pub struct Gate {
    listed: BTreeSet<[u8; 32]>,
    /// How many may wait behind the job that runs.
    places: usize,
    machine: Machine,
    gather: Box<Gather>,
    queue: Mutex<Queue>,
    joined: Condvar,
}

/// A client that has had the evidence for its enclave. The worker is busy until this is dropped.
pub struct Turn<'a> {
    gate: &'a Gate,
    pub stream: TcpStream,
    pub key: [u8; 32],
}

/// A client that has not taken its turn.
#[derive(Debug)]
pub struct Missed {
    pub key: [u8; 32],
    pub why: String,
}

impl Gate {
    /// Takes clients from now on, for as long as this process lasts. At most [`MAX_QUEUE`] wait.
    pub fn open(
        listener: TcpListener,
        listed: BTreeSet<[u8; 32]>,
        places: u32,
        machine: Machine,
        gather: Box<Gather>,
    ) -> io::Result<Arc<Self>> {
        let gate = Arc::new(Self {
            listed,
            places: places.min(MAX_QUEUE) as usize,
            machine,
            gather,
            queue: Mutex::default(),
            joined: Condvar::new(),
        });
        let (teller, keeper) = (gate.clone(), gate.clone());
        thread::Builder::new().spawn(move || {
            loop {
                teller.await_clients().tell_positions();
                thread::sleep(TICK);
            }
        })?;
        take_visitors(listener, move |visit| keeper.receive(visit))?;
        Ok(gate)
    }

    /// Waits for a client, and gives it evidence. Call it only when the monitor vouches for a new enclave.
    pub fn next_turn(&self) -> Result<Turn<'_>, Missed> {
        let mut client = loop {
            if let Some(client) = self.await_clients().start_turn() {
                break client;
            }
        };
        let told = client.tell(&Notice::Turn(self.machine));
        let Client { stream, key, .. } = client;
        let gate = self;
        let turn = Turn { gate, stream, key };
        let mut stream = Timed::new(&turn.stream, TURN_LIMIT);
        let why = match told.and_then(|()| answer_visitor(&mut stream, &self.gather)) {
            Ok(()) => return Ok(turn),
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                let why = format!("the client did not take its turn within {TURN_LIMIT:?}");
                // A client that was only stopped finds it when it goes on.
                let _ = complain(&mut stream, &why);
                why
            }
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => "the client has gone".into(),
            Err(error) => error.to_string(),
        };
        Err(Missed { key, why })
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().expect("nothing panics under this lock")
    }

    fn await_clients(&self) -> MutexGuard<'_, Queue> {
        let queue = self.joined.wait_while(self.queue(), |it| !it.has_waiting());
        queue.expect("nothing panics under this lock")
    }

    fn receive(&self, visit: &Visit) -> io::Result<()> {
        visit.give_evidence(&*self.gather)?;
        let greeting = visit.hear(greet)?;
        let (key, stream) = (greeting.key(), visit.stream().try_clone()?);
        let answer = |answer| {
            let (session, frame) = greeting.answer(answer);
            let sent = Timed::new(&stream, Duration::ZERO).write_all(&frame);
            sent.map(|()| session)
        };
        let due = Instant::now() + SETTLING;
        match self.find_place(&key, due) {
            Ok(mut queue) => {
                keep_alive(&stream)?;
                let session = answer(Answer::Admitted)?;
                queue.join(Client {
                    stream,
                    key,
                    session,
                    due,
                });
                self.joined.notify_all();
                Ok(())
            }
            Err(refusal) => {
                answer(Answer::Refused(refusal))?;
                Err(ErrorKind::ConnectionRefused.into())
            }
        }
    }

    /// The place stays free for as long as the queue is held.
    fn find_place(&self, key: &[u8; 32], until: Instant) -> Result<MutexGuard<'_, Queue>, Refusal> {
        if !self.listed.contains(key) {
            return Err(Refusal::NotListed);
        }
        loop {
            let mut queue = self.queue();
            if queue.count() <= self.places {
                return Ok(queue);
            }
            drop(queue);
            if Instant::now() > until {
                return Err(Refusal::Busy);
            }
            thread::sleep(TICK);
        }
    }
}

/// The key serves this one handshake, so its first message is no replay.
fn greet(stream: &mut Timed) -> io::Result<Greeting> {
    let keys = Keys::new(random()?, Service::WORKER, false);
    stream.write_all(&keys.service().channel_key)?;
    let greeting = keys.greet(&receive_body(stream)?, random()?).ok();
    let greeting = greeting.filter(|it| it.purpose() == Purpose::Queue);
    greeting.ok_or(ErrorKind::InvalidData.into())
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.gate.queue().end_turn();
    }
}
