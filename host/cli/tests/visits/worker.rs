//! A mock worker: the real gate, before an enclave kernel that says whatever a test has it say.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use vmpl_channel::{Answer, Purpose, Session};
use vmpl_outside::*;
use vmpl_remote::gate::{Gate, Machine, Turn};

use crate::guest::{Guest, Peer, listen};
use crate::user::{Ran, User};

pub const MACHINE: Machine = Machine {
    cpus: 3,
    memory: 1 << 30,
};
pub const STDOUT: HandleId = HandleId(2);
pub const USUAL: &str = "--key owner.key --root ark.pem";

pub struct Worker {
    pub address: SocketAddr,
    pub gate: Arc<Gate>,
}

impl Worker {
    /// It lists the `user`'s key.
    pub fn start(user: &User, places: u32) -> Self {
        let ((listener, address), guest) = (listen(), Guest::worker(1));
        let gather = Box::new(move |nonce: &_| Ok(guest.evidence(nonce)));
        let listed = user.manifest.owner.into_iter().collect();
        let gate = Gate::open(listener, listed, places, MACHINE, gather).unwrap();
        Self { address, gate }
    }

    pub fn client(&self, user: &User, arguments: &str) -> Client {
        Client::start(user, &format!("--on {} {USUAL} {arguments}", self.address))
    }

    /// Admits the next client, and fetches its launch.
    pub fn next_job(&self) -> Kernel<'_> {
        let turn = self.gate.next_turn().unwrap();
        let mut peer = Peer::new(turn.stream.try_clone().unwrap());
        let greeting = Guest::worker(1).keys.greet(&peer.body(), [2; 32]).unwrap();
        assert_eq!(
            (greeting.purpose(), greeting.key()),
            (Purpose::Job, turn.key)
        );
        let mut kernel = Kernel {
            session: peer.answer(greeting, Answer::Admitted),
            peer,
            received: Vec::new(),
            events: Vec::new(),
            launch: Launch::default(),
            _turn: turn,
        };
        let mut encoded = Vec::new();
        while let part @ [_, ..] = &kernel.call(Request::Launch { version: VERSION }, &[]).1[..] {
            encoded.extend(part);
        }
        kernel.launch = postcard::from_bytes(&encoded).unwrap();
        kernel
    }
}

/// A `vmpl run` whose own files lie in its working directory.
pub struct Client {
    child: Child,
    roots: std::path::PathBuf,
}

impl Client {
    pub fn start(user: &User, arguments: &str) -> Self {
        let mut command = user.command(&format!("run {arguments}"));
        let child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        Self {
            child: child.unwrap(),
            roots: user.path("my state/vmpl/roots"),
        }
    }

    /// The next one on stderr.
    pub fn line(&mut self) -> String {
        let (mut line, stderr) = (String::new(), self.child.stderr.as_mut().unwrap());
        BufReader::with_capacity(1, stderr)
            .read_line(&mut line)
            .unwrap();
        line
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The directory in `/proc` of the one child that has a seccomp filter of its own.
    pub fn server(&self) -> String {
        let pid = self.child.id();
        let filters = |pid: &str| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            status
                .lines()
                .find(|it| it.starts_with("Seccomp_filters"))
                .map(String::from)
        };
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        let server = children
            .split_whitespace()
            .find(|it| filters(it) != filters("self"));
        format!("/proc/{}", server.unwrap())
    }

    /// It must leave no temporary file.
    pub fn finish(self) -> Ran {
        let own = format!("vmpl-{}-", self.child.id());
        let output = self.child.wait_with_output().unwrap();
        let was_killed = output.status.signal() == Some(libc::SIGKILL);
        let mut left = fs::read_dir(&self.roots).into_iter().flatten().flatten();
        assert!(was_killed || left.all(|it| !it.file_name().to_string_lossy().starts_with(&own)));
        Ran(output)
    }
}

pub struct Kernel<'a> {
    pub peer: Peer,
    session: Session,
    received: Vec<u8>,
    /// Those that came before the last reply.
    pub events: Vec<Event>,
    pub launch: Launch,
    _turn: Turn<'a>,
}

impl Kernel<'_> {
    fn send(&mut self, call: Option<u64>, request: Request, payload: &[u8]) {
        let header = postcard::to_stdvec(&ToServer { call, request }).unwrap();
        let lengths = [header.len(), payload.len()].map(|it| (it as u32).to_le_bytes());
        let message = [lengths.as_flattened(), &header, payload].concat();
        self.peer.send(&mut self.session, &message);
    }

    pub fn post(&mut self, request: Request, payload: &[u8]) {
        self.send(None, request, payload);
    }

    pub fn call(&mut self, request: Request, payload: &[u8]) -> (Result<Reply, Errno>, Vec<u8>) {
        self.send(Some(1), request, payload);
        loop {
            let lengths = self.take(8);
            let [header, payload] =
                [0, 1].map(|at| u32::from_le_bytes(lengths.as_chunks().0[at]) as usize);
            let (header, payload) = (self.take(header), self.take(payload));
            match postcard::from_bytes(&header).unwrap() {
                ToKernel::Reply { result, .. } => return (result, payload),
                ToKernel::Event(event) => self.events.push(event),
            }
        }
    }

    fn take(&mut self, len: usize) -> Vec<u8> {
        while self.received.len() < len {
            self.received
                .extend(self.session.open(&self.peer.body()).unwrap());
        }
        self.received.drain(..len).collect()
    }

    /// A relative path starts from the working directory.
    pub fn open(&mut self, path: &str, flags: OpenFlags) -> Result<(HandleId, Vec<u8>), i32> {
        let directory = std::path::Path::new(str::from_utf8(&self.launch.directory).unwrap());
        let path = directory.join(path);
        let request = Request::Open {
            target: Target::Path(path.as_os_str().as_encoded_bytes()),
            flags,
            mode: 0o644,
            ahead: 1 << 16,
        };
        match self.call(request, &[]) {
            (Ok(Reply::Opened(handle, _)), start) => Ok((handle, start)),
            (other, _) => Err(other.unwrap_err().0.into()),
        }
    }

    pub fn read(&mut self, path: &str) -> Result<String, i32> {
        Ok(String::from_utf8(self.open(path, OpenFlags::READ)?.1).unwrap())
    }

    pub fn write(&mut self, path: &str, text: &str) -> Result<(), i32> {
        let (handle, _) = self.open(path, OpenFlags::WRITE | OpenFlags::CREATE)?;
        self.write_to(handle, text);
        Ok(())
    }

    pub fn write_to(&mut self, handle: HandleId, text: &str) {
        let at = match handle {
            STDOUT => Position::Stream,
            _ => Position::End,
        };
        self.post(Request::Write { handle, at }, text.as_bytes());
    }

    /// Sends no more, and waits for the client to go.
    pub fn stall(mut self) {
        let _ = std::io::copy(&mut self.peer, &mut std::io::sink());
    }

    pub fn end(mut self, ending: Ending) {
        self.post(Request::End(ending), &[]);
        self.stall();
    }
}
