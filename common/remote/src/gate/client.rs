//! The client's side of the gate. Nothing that it hears is believed further than its range.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::RangeInclusive;
use std::time::Duration;

use vmpl_abi::enclave::Service;
use vmpl_abi::monitor::MAX_VCPUS;
use vmpl_channel::visitor::Handshake;
use vmpl_channel::{Answer, Broken, Purpose, Refusal};
use vmpl_evidence::Timed;

use super::{MAX_QUEUE, Machine, NOTICE_INTERVAL, Notice, random, receive_body};
use crate::SILENCE_LIMIT;

/// How long a worker may say that no job is ahead, and still not give the turn.
const START_LIMIT: Duration = Duration::from_secs(120);
const MEMORY: RangeInclusive<u64> = 1 << 20..=1 << 52;

#[derive(Debug, thiserror::Error)]
pub enum GateError {
    #[error("the worker does not list this key")]
    NotListed,
    #[error("the worker is busy, and has no place in its queue")]
    Busy,
    #[error("nothing has come for {SILENCE_LIMIT:?}: the link is down, or the worker has stalled")]
    Silent,
    #[error(
        "the worker has no job ahead of this one, but has started no enclave in {START_LIMIT:?}"
    )]
    NeverReady,
    #[error("the worker closed the connection")]
    Closed,
    #[error("the connection was lost: {0}")]
    Lost(io::Error),
    #[error("the worker's gate sent a message that is not authentic, or is malformed")]
    Broken,
    /// The error of the caller's `on_wait`.
    #[error(transparent)]
    Abandoned(io::Error),
}

impl From<io::Error> for GateError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // Linux's own has a number, and comes from keep-alive.
            ErrorKind::TimedOut if error.raw_os_error().is_none() => Self::Silent,
            ErrorKind::UnexpectedEof => Self::Closed,
            ErrorKind::InvalidData => Self::Broken,
            _ => Self::Lost(error),
        }
    }
}

impl From<Broken> for GateError {
    fn from(_: Broken) -> Self {
        Self::Broken
    }
}

/// Call it after the first preamble, with the secret half of the client's `key`. The second must follow at once.
///
/// `on_wait` hears about once a second how many jobs are ahead, and only if there are any.
pub fn wait_for_turn(
    stream: &mut TcpStream,
    key: &[u8; 32],
    mut on_wait: impl FnMut(u32) -> io::Result<()>,
) -> Result<Machine, GateError> {
    let step = || Timed::new(stream, SILENCE_LIMIT);
    let mut gate = Service {
        version: Service::VERSION,
        flags: 0,
        identity: Service::WORKER,
        signing_key: [0; 32],
        channel_key: [0; 32],
    };
    step().read_exact(&mut gate.channel_key)?;
    let (handshake, frame) = Handshake::start(&gate, Purpose::Queue, key, random()?);
    step().write_all(&frame)?;
    let mut session = match handshake.finish(&receive_body(&mut step())?)? {
        (session, Answer::Admitted) => session,
        (_, Answer::Refused(Refusal::NotListed)) => return Err(GateError::NotListed),
        (_, Answer::Refused(Refusal::Busy)) => return Err(GateError::Busy),
        _ => return Err(GateError::Broken),
    };
    let mut starting = Duration::ZERO;
    while starting < START_LIMIT {
        let plain = session.open(&receive_body(&mut step())?)?;
        match postcard::take_from_bytes(&plain) {
            Ok((Notice::Waiting { ahead: 0 }, [])) => starting += NOTICE_INTERVAL,
            Ok((Notice::Waiting { ahead }, [])) if ahead <= MAX_QUEUE => {
                starting = Duration::ZERO;
                on_wait(ahead).map_err(GateError::Abandoned)?;
            }
            Ok((Notice::Turn(machine), [])) if is_possible(machine) => return Ok(machine),
            _ => return Err(GateError::Broken),
        }
    }
    Err(GateError::NeverReady)
}

fn is_possible(Machine { cpus, memory }: Machine) -> bool {
    (1..=MAX_VCPUS as u32).contains(&cpus) && MEMORY.contains(&memory)
}
