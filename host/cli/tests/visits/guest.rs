//! A mock guest: Linux's side, a monitor and an enclave kernel, each of which can misbehave.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use sha2::{Digest, Sha512};
use vmpl_abi::enclave::Service;
use vmpl_abi::services::WithBundle;
use vmpl_bundle::Manifest;
use vmpl_channel::*;
use vmpl_evidence::{Evidence, Nonce, answer_visitor};
use zerocopy::IntoBytes;

use crate::user::{Ran, User, digest, identity};

// Places in the verifier's file of made-up certificates.
pub const ARK: usize = 0;
const ASK: usize = 1;
const VCEK: usize = 3;

// Places in a report.
pub const VMPL: usize = 0x30;
pub const DATA: usize = 0x50;
pub const MEASUREMENT: usize = 0x90;
pub const SNP_AT_LAUNCH: usize = 0x1f6;

pub fn certificate(place: usize) -> pem::Pem {
    let file = include_bytes!("../../../verify/tests/data/made_up.pem");
    pem::parse_many(file).unwrap().remove(place)
}

pub struct Guest {
    pub manifest: Manifest,
    pub keys: Keys,
    /// The monitor's manifest.
    pub services: Vec<u8>,
    /// Changes to the report, before it is signed.
    pub patches: Vec<(usize, Vec<u8>)>,
}

impl Guest {
    pub fn running(manifest: &Manifest) -> Self {
        Self::with_keys(
            manifest,
            Keys::new([1; 64], identity(manifest), manifest.is_debug),
        )
    }

    /// The enclave of a job. Its keys follow from `seed`.
    pub fn worker(seed: u8) -> Self {
        Self::with_keys(
            &Manifest::default(),
            Keys::new([seed; 64], Service::WORKER, false),
        )
    }

    fn with_keys(manifest: &Manifest, keys: Keys) -> Self {
        Self {
            manifest: manifest.clone(),
            services: WithBundle::new(keys.service()).as_bytes().into(),
            keys,
            patches: Vec::new(),
        }
    }

    pub fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.patches.push((offset, bytes.into()));
        self
    }

    /// From a Milan that is just at the floor.
    pub fn evidence(&self, nonce: &Nonce) -> Evidence {
        let mut report = vec![0; 0x4a0];
        let mut put = |at: usize, bytes: &[u8]| report[at..][..bytes.len()].copy_from_slice(bytes);
        for (at, byte) in [(0, 5), (0x40, 0x21), (0x1f8, 6), (0x200, 6)] {
            put(at, &[byte]);
        }
        for at in [0x38, 0x180, 0x1e0, 0x1f0] {
            put(at, &[4, 0, 0, 0, 0, 0, 31, 223]);
        }
        put(0x188, &[0x19, 1, 1]);
        put(0x1a0, &[0x11; 64]);
        put(
            DATA,
            &Sha512::digest([&nonce.0[..], &self.services].concat()),
        );
        put(MEASUREMENT, &digest(true));
        self.patches.iter().for_each(|(at, bytes)| put(*at, bytes));
        let key = SigningKey::from_slice(&[7; 48]).unwrap();
        let (r, s) = Signer::<Signature>::sign(&key, &report[..0x2a0]).split_bytes();
        for (room, mut number) in report[0x2a0..].chunks_mut(72).zip([r, s]) {
            number.reverse();
            room[..48].copy_from_slice(&number);
        }
        let chain = pem::encode_many(&[VCEK, ASK].map(certificate));
        let table = [7, 7, 7, 7, 48, chain.len() as u32, 0, 0, 0, 0, 0, 0];
        Evidence {
            report,
            manifest: self.services.clone(),
            certificates: [table.as_bytes(), chain.as_bytes()].concat(),
            statement: None,
        }
    }

    pub fn attest(&self, peer: &mut Peer) {
        peer.show(|nonce| self.evidence(nonce));
    }

    /// Attests, and takes the visitor's first frame.
    pub fn greet(&self, peer: &mut Peer) -> Greeting {
        self.attest(peer);
        self.keys.greet(&peer.body(), [2; 32]).unwrap()
    }

    /// Goes as far as an honest kernel's answer.
    pub fn admit(&self, peer: &mut Peer) -> Session {
        let greeting = self.greet(peer);
        let answer = match (greeting.purpose(), self.manifest.sealed.unwrap()) {
            (Purpose::Provision, _) if Some(greeting.key()) != self.manifest.owner => {
                Answer::Refused(Refusal::NotOwner)
            }
            (Purpose::Provision, _) => Answer::Provision {
                secrets: self.manifest.secrets.clone(),
            },
            (_, it) => Answer::Sealed {
                request: it.request,
                reply: it.reply,
                time: it.time,
            },
        };
        peer.answer(greeting, answer)
    }
}

/// A visitor's connection, as the guest has it.
pub struct Peer {
    stream: TcpStream,
    /// All that it has sent.
    pub heard: Vec<u8>,
}

impl Read for Peer {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.stream.read(into)?;
        self.heard.extend(&into[..len]);
        Ok(len)
    }
}

impl Write for Peer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Peer {
    pub fn accept(listener: &TcpListener) -> Self {
        Self::new(listener.accept().unwrap().0)
    }

    pub fn new(stream: TcpStream) -> Self {
        stream
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        Self {
            stream,
            heard: Vec::new(),
        }
    }

    pub fn show(&mut self, evidence: impl FnOnce(&Nonce) -> Evidence) {
        answer_visitor(self, |nonce| Ok(evidence(nonce))).unwrap();
    }

    pub fn body(&mut self) -> Vec<u8> {
        let mut prefix = [0; PREFIX];
        self.read_exact(&mut prefix).unwrap();
        let mut body = vec![0; frame_len(prefix)];
        self.read_exact(&mut body).unwrap();
        body
    }

    pub fn answer(&mut self, greeting: Greeting, answer: Answer) -> Session {
        let (session, frame) = greeting.answer(answer);
        self.write_all(&frame).unwrap();
        session
    }

    /// It must come in full frames, but for the last.
    pub fn receive(&mut self, session: &mut Session, len: usize) -> Vec<u8> {
        let mut whole = Vec::new();
        while whole.len() < len {
            let plain = session.open(&self.body()).unwrap();
            assert_eq!(plain.len(), MAX_PLAIN.min(len - whole.len()));
            whole.extend(plain);
        }
        whole
    }

    pub fn send(&mut self, session: &mut Session, plain: &[u8]) {
        for part in plain.chunks(MAX_PLAIN) {
            self.write_all(&session.seal(part)).unwrap();
        }
    }

    /// Waits for the visitor to go, and checks that it sends not one byte more.
    #[track_caller]
    pub fn expect_silence(&mut self) {
        let before = self.heard.len();
        if let Err(error) = self.read_to_end(&mut Vec::new()) {
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        }
        assert_eq!(self.heard[before..], [0u8; 0]);
    }
}

pub fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Runs `vmpl enclave COMMAND ADDRESS`, while `serve` has the listener.
pub fn with_listener<T: Send>(
    user: &User,
    command: &str,
    serve: impl FnOnce(&TcpListener) -> T + Send,
) -> (Ran, T) {
    let (listener, address) = listen();
    thread::scope(|scope| {
        let guest = scope.spawn(|| serve(&listener));
        let ran = user.vmpl(&format!("enclave {command} {address}"));
        // Or the guest would wait for ever for a visitor that never came.
        rustix::net::shutdown(&listener, rustix::net::Shutdown::Both).unwrap();
        let served = guest.join().unwrap_or_else(|_| panic!("{}", ran.err()));
        (ran, served)
    })
}

/// After `serve`, the visitor must send nothing more.
pub fn visit<T: Send>(
    user: &User,
    command: &str,
    serve: impl FnOnce(&mut Peer) -> T + Send,
) -> (Ran, T) {
    with_listener(user, command, |listener| {
        let mut peer = Peer::accept(listener);
        let served = serve(&mut peer);
        peer.expect_silence();
        served
    })
}

/// The command must fail before it connects.
#[track_caller]
pub fn fails_locally(user: &User, command: &str, reason: &str) {
    let (ran, connected) = with_listener(user, command, |listener| listener.accept().is_ok());
    ran.fails(reason);
    assert!(!connected);
}
