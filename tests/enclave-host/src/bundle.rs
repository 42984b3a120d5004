//! Makes a bundle, and plays its owner or a client.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use enclave_kernel::Next;
use vmpl_bundle::{CHUNK, Entry, HASHES_PER_PAGE, Kind, Manifest};
use vmpl_channel::visitor::{Handshake, encode_lengths};
use vmpl_channel::{Answer, MAX_PLAIN, PREFIX, Purpose, Receipt, Session, frame_len, public_key};
use vmpl_crypto::sha256;
use vmpl_outside::BUNDLE_PATH;

use crate::elf::Program;
use crate::{Enclave, Setup};

/// By default it has only `/program`, and allows all.
pub struct Bundle {
    pub manifest: Manifest,
    files: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
}

impl Default for Bundle {
    fn default() -> Self {
        let mut manifest = Manifest {
            program: b"/program".into(),
            arguments: vec![b"bundled".into()],
            owner: Some(public_key(&Self::OWNER)),
            ..Manifest::default()
        };
        manifest.rules.filter = Setup::default().launch.policy.filter;
        let files = BTreeMap::new();
        Self { manifest, files }.file("/program", &Program::default().file())
    }
}

impl Bundle {
    pub const OWNER: [u8; 32] = [7; 32];

    pub fn file(mut self, path: &str, contents: &[u8]) -> Self {
        let directories = path.match_indices('/').skip(1).map(|it| &path[..it.0]);
        self.files.extend(directories.map(|it| (it.into(), None)));
        self.files.insert(path.into(), Some(contents.into()));
        self
    }

    pub fn setup(&self) -> Setup {
        let entry = |(path, contents): (&Vec<u8>, &Option<Vec<u8>>)| Entry {
            path: path.clone(),
            kind: contents
                .as_ref()
                .map_or(Kind::Directory { is_whole: false }, |it| Kind::File {
                    size: it.len() as u64,
                    is_executable: true,
                    modified: 0,
                }),
        };
        let contents = self.files.values().flatten();
        let chunks = contents.clone().flat_map(|it| it.chunks(CHUNK as usize));
        let table = Vec::from_iter(chunks.map(sha256));
        let pages = table.chunks(HASHES_PER_PAGE as usize);
        let manifest = Manifest {
            files: self.files.iter().map(entry).collect(),
            table: pages.map(|it| sha256(it.as_flattened())).collect(),
            ..self.manifest.clone()
        };
        let head = manifest.encode().unwrap();
        let mut whole = [&head, table.as_flattened()].concat();
        whole.extend(contents.flatten());
        let mut setup = Setup::default().file(BUNDLE_PATH, &whole);
        setup.launch.bundle = Some(head);
        for path in manifest.mounts() {
            std::fs::create_dir_all(setup.host_path(str::from_utf8(path).unwrap())).unwrap();
        }
        setup
    }
}

/// The far end of a connection, on loopback.
pub struct Visitor {
    pub stream: TcpStream,
    /// All that it has sent.
    pub sent: Vec<u8>,
    unread: Vec<u8>,
    handshake: Option<Handshake>,
    session: Option<Session>,
}

impl Enclave {
    /// Lets the kernel hear the news, unless a carrier is lent.
    pub fn poll(&mut self) {
        self.outside().send_news();
        if !self.is_over() && !matches!(self.next, Next::Lend(..)) {
            self.tick();
        }
    }

    pub fn connect(&mut self) -> Visitor {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_nonblocking(true).unwrap();
        let accepted = listener.accept().unwrap().0;
        self.outside().server.introduce(accepted.into());
        Visitor {
            stream,
            sent: Vec::new(),
            unread: Vec::new(),
            handshake: None,
            session: None,
        }
    }

    /// Connects, and sends the first message.
    pub fn visit(&mut self, purpose: Purpose, key: [u8; 32]) -> Visitor {
        let (mut visitor, service) = (self.connect(), self.machine.service.get().unwrap());
        let random = std::array::from_fn(|_| fastrand::u8(..));
        let (handshake, frame) = Handshake::start(&service, purpose, &key, random);
        visitor.handshake = Some(handshake);
        visitor.write(self, &frame);
        visitor
    }

    /// As the owner. Also returns all that was sent.
    pub fn provision(&mut self, secrets: &[&[u8]]) -> (Receipt, Vec<u8>) {
        let mut owner = self.visit(Purpose::Provision, Bundle::OWNER);
        assert!(matches!(owner.answer(self), Some(Answer::Provision { .. })));
        owner.send(self, &encode_lengths(secrets.iter().map(|it| it.len())));
        owner.send(self, &secrets.concat());
        let receipt = Receipt::decode(&owner.receive(self).unwrap()).unwrap();
        (receipt, owner.sent)
    }
}

impl Visitor {
    pub fn write(&mut self, enclave: &mut Enclave, mut bytes: &[u8]) {
        self.sent.extend(bytes);
        while !bytes.is_empty() {
            match self.stream.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => bytes = &bytes[written.unwrap()..],
            }
            enclave.poll();
        }
    }

    /// Whether the kernel has closed the connection.
    pub fn is_closed(&mut self, enclave: &mut Enclave) -> bool {
        enclave.poll();
        drop(enclave.outside());
        let read = self.stream.read_to_end(&mut self.unread);
        !read.is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
    }

    fn frame(&mut self, enclave: &mut Enclave) -> Option<Vec<u8>> {
        self.is_closed(enclave);
        let len = frame_len(*self.unread.first_chunk()?);
        let body = self.unread.get(PREFIX..PREFIX + len)?.to_vec();
        self.unread.drain(..PREFIX + len);
        Some(body)
    }

    /// `None` if it has not come.
    pub fn answer(&mut self, enclave: &mut Enclave) -> Option<Answer> {
        let body = self.frame(enclave)?;
        let (session, answer) = self.handshake.take().unwrap().finish(&body).unwrap();
        self.session = Some(session);
        Some(answer)
    }

    pub fn send(&mut self, enclave: &mut Enclave, plain: &[u8]) {
        for part in plain.chunks(MAX_PLAIN) {
            let frame = self.session.as_mut().unwrap().seal(part);
            self.write(enclave, &frame);
        }
    }

    pub fn receive(&mut self, enclave: &mut Enclave) -> Option<Vec<u8>> {
        let body = self.frame(enclave)?;
        Some(self.session.as_mut().unwrap().open(&body).unwrap())
    }
}
