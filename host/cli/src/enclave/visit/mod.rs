//! What `provision`, `call` and `run --on` share: reach a guest, attest it, and only then shake hands with its enclave.

mod link;
mod refusal;
mod worker;

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use vmpl_bundle::Manifest;
use vmpl_channel::visitor::Handshake;
use vmpl_channel::{Answer, Purpose};
use vmpl_evidence::{Unanswered, ask_for_evidence};
use vmpl_policy::parse_duration;
use vmpl_process::message::say;
use vmpl_verify::{Nonce, Origin, Service};

use crate::trust::{Expected, Trust};
use link::Link;

pub use link::Channel;
pub use refusal::by_enclave;

/// That of `--wait`.
pub const USUAL_WAIT: &str = "60s";
const PAUSE: Duration = Duration::from_millis(200);
/// How long one try may take. A guest's first report takes seconds, however little of `--wait` is left.
const SHORTEST_TRY: Duration = Duration::from_secs(5);
const LONGEST_TRY: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[group(id = "visit")]
#[command(mut_group("program", |group| group.required(true)))]
pub struct Args {
    /// Where the enclave listens
    #[arg(value_name = "ADDR:PORT")]
    address: String,

    #[command(flatten)]
    trust: Trust,

    /// How long to keep trying a guest that may still be booting
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = USUAL_WAIT)]
    wait: Duration,

    /// How long an attested enclave may take to turn to us
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10m")]
    timeout: Duration,
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let len = getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot get random bytes")?;
    ensure!(len == N, "cannot get random bytes");
    Ok(bytes)
}

/// One that has sent nothing yet.
pub struct Visit {
    /// As the user wrote it.
    pub address: String,
    /// That of `--bundle`.
    pub manifest: Option<Manifest>,
    pub timeout: Duration,
    wait: Duration,
    peers: Vec<SocketAddr>,
    expected: Expected,
}

impl Visit {
    pub fn prepare(args: Args) -> Result<Self> {
        let peers = args.address.to_socket_addrs();
        let peers = peers.with_context(|| format!("cannot use {} as ADDR:PORT", args.address))?;
        let (expected, named) = args.trust.read(Nonce(random()?), Origin::Linux)?;
        let is_debug = named.manifest.as_ref().is_some_and(|it| it.is_debug);
        ensure!(
            !is_debug || expected.bundle.is_some_and(|it| it.allow_debug),
            "--bundle names a debug bundle, whose memory Linux may read; --allow-debug accepts that"
        );
        Ok(Self {
            address: args.address,
            manifest: named.manifest,
            timeout: args.timeout,
            wait: args.wait,
            peers: peers.collect(),
            expected,
        })
    }

    /// Only the attested enclave can read what goes into the channel. `key` is the one that we show it.
    pub fn open(&self, purpose: Purpose, key: &[u8; 32]) -> Result<(Channel, Answer)> {
        let (link, evidence) = self.get_evidence()?;
        let (service, _) = self.examine(&evidence)?;
        self.shake_hands(link, &service, purpose, key)
    }

    /// Also returns whether the machine is emulated.
    fn examine(&self, evidence: &[u8]) -> Result<(Service, bool)> {
        let verdict = self.expected.examine(evidence);
        let Some(service) = verdict.service else {
            let why = refusal::by_checks(&verdict, &self.expected, evidence);
            bail!("{} is refused: {why}", self.address);
        };
        Ok((service, verdict.claims_emulation))
    }

    fn shake_hands(
        &self,
        mut link: Link,
        service: &Service,
        purpose: Purpose,
        key: &[u8; 32],
    ) -> Result<(Channel, Answer)> {
        let address = &self.address;
        let (handshake, frame) = Handshake::start(service, purpose, key, random()?);
        link.allow(self.timeout);
        let body = link.send_frame(&frame).and_then(|()| link.receive_body());
        let body = body.map_err(|error| match error.kind() {
            ErrorKind::TimedOut if purpose == Purpose::Job => {
                anyhow!("{address} has not answered the handshake in {:?}", self.timeout)
            }
            ErrorKind::TimedOut => anyhow!(
                "{address} has not turned to us in {:?}; --timeout sets another limit",
                self.timeout
            ),
            _ => anyhow!(
                "{address} gave no answer to the handshake ({error}): the enclave has ended, or a man in \
                 the middle has changed a message"
            ),
        })?;
        let Ok((session, answer)) = handshake.finish(&body) else {
            bail!(
                "{address} is refused: the handshake is not the attested enclave's: it is replayed, or \
                 from a man in the middle"
            );
        };
        Ok((Channel::new(link, session), answer))
    }

    fn get_evidence(&self) -> Result<(Link, Vec<u8>)> {
        let (address, end) = (&self.address, Instant::now() + self.wait);
        let mut has_said = false;
        loop {
            let left = end.saturating_duration_since(Instant::now());
            let error: io::Error = match self.ask(left.clamp(SHORTEST_TRY, LONGEST_TRY)) {
                Ok(answered) => return Ok(answered),
                // A published port accepts, and then closes, until the guest listens.
                Err(Unanswered::Io(error)) => error,
                Err(other) => return Err(self.explain(other)),
            };
            if Instant::now() + PAUSE >= end {
                bail!(
                    "{address} gave no evidence in {:?} ({error}); --wait sets another limit",
                    self.wait
                );
            }
            if !std::mem::replace(&mut has_said, true) {
                say(format_args!("waiting up to {:?} for {address}", self.wait));
            }
            thread::sleep(PAUSE);
        }
    }

    fn explain(&self, unanswered: Unanswered) -> anyhow::Error {
        let address = &self.address;
        let wanted = match self.expected.bundle.is_some_and(|it| it.is_worker()) {
            true => "a worker",
            false => "an enclave",
        };
        match unanswered {
            Unanswered::Io(error) => anyhow!("{address} gave no evidence ({error})"),
            Unanswered::Stranger => {
                anyhow!("{address} is not where {wanted} listens: it speaks another protocol")
            }
            Unanswered::TooLong(len) => {
                anyhow!("{address} is refused: its answer of {len} bytes is too large")
            }
            Unanswered::Complaint(text) => {
                anyhow!("{address} gave no evidence, and says (unverified): {text}")
            }
        }
    }

    fn ask(&self, limit: Duration) -> Result<(Link, Vec<u8>), Unanswered> {
        let mut link = Link::connect(&self.peers, limit)?;
        let evidence = ask_for_evidence(&mut link, &self.expected.launch.nonce)?;
        Ok((link, evidence))
    }
}
