//! Linux's part: the real server, sockets that lead nowhere, and a way to lie.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{PipeReader, PipeWriter, pipe};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use vmpl_outside::errno::{EAFNOSUPPORT, EPERM, Errno};
use vmpl_outside::{
    Attach, Endpoint, Event, HandleId, Launch, News, OpenFlags, Position, Question, Reply, Report,
    Request, Target, ToServer,
};
use vmpl_server::{Access, Breach, Root, Server, Supervisor, View};

use crate::queue::{Packet, Queue};
use crate::{Relay, fence};

/// After so many waits for a reply that was dropped, the transport breaks.
const PATIENCE: u32 = 100;

/// Gets a request and the honest reply. Returns what the kernel is sent instead.
type Hook = Box<dyn FnMut(&Request, Packet) -> Vec<Packet>>;

/// A supervisor that keeps nothing and asks nothing.
pub struct Silent;

impl Supervisor for Silent {
    fn report(&mut self, _: Report, _: Vec<u8>, _: bool) -> Option<Question> {
        None
    }
}

pub struct Outside {
    pub server: Server,
    pub to_kernel: Queue,
    pub hook: Hook,
    /// The header of each request so far, as text.
    pub requests: Vec<String>,
    /// How many of them the kernel has waited for.
    pub calls: usize,
    /// The start of each payload that they have had.
    pub written: Vec<u8>,
    pub breach: Option<Breach>,
    /// Moves each write to an offset that Linux refuses.
    pub breaks_writes: bool,
    /// The other ends of descriptors 0 and 1, which are handles 1 and 2.
    pub stdin: PipeWriter,
    pub stdout: PipeReader,
    /// For a job: what lies between the kernel and all this.
    pub relay: Option<Relay>,
    from_kernel: Queue,
    to_server: Queue,
    from_server: Queue,
    root: Vec<u8>,
    /// Each has its own address.
    sockets: BTreeMap<HandleId, Endpoint>,
    vain_waits: u32,
}

impl Outside {
    pub(crate) fn new(root: &Path, launch: Launch, file: Option<std::fs::File>) -> Self {
        let (to_server, from_server) = (Queue::default(), Queue::default());
        let ((input, stdin), (stdout, output)) = (pipe().unwrap(), pipe().unwrap());
        let streams = vec![
            (0, file.map_or(input.into(), Into::into)),
            (1, output.into()),
        ];
        let (sender, receiver) = (from_server.sender(), to_server.receiver());
        Self {
            server: Server::new(sender, receiver, launch, streams, Box::new(Silent)).unwrap(),
            to_kernel: Queue::default(),
            hook: Box::new(|_, honest| vec![honest]),
            requests: Vec::new(),
            calls: 0,
            written: Vec::new(),
            breach: None,
            breaks_writes: false,
            stdin,
            stdout,
            relay: None,
            from_kernel: Queue::default(),
            to_server,
            from_server,
            root: root.canonicalize().unwrap().into_os_string().into_vec(),
            sockets: BTreeMap::new(),
            vain_waits: 0,
        }
    }

    /// Makes this the far end of `relay`. Only `/out` can change then.
    pub(crate) fn move_away(&mut self, relay: Relay) {
        let top = PathBuf::from(OsString::from_vec(std::mem::take(&mut self.root)));
        let root = |path: &str, access| Root {
            path: path.into(),
            source: top.join(&path[1..]),
            access,
        };
        let roots = vec![root("/", Access::Static), root("/out", Access::ReadWrite)];
        self.server
            .show(View {
                roots,
                ..View::default()
            })
            .unwrap();
        self.relay = Some(relay);
    }

    /// The kernel's ends of the rings.
    pub(crate) fn rings(&self) -> (Queue, Queue) {
        match &self.relay {
            Some(relay) => (relay.outwards.clone(), relay.inwards.clone()),
            None => (self.from_kernel.clone(), self.to_kernel.clone()),
        }
    }

    pub(crate) fn be_awaited(&mut self) {
        self.serve();
        if let Some(relay) = &mut self.relay {
            relay.round_trips += 1;
            relay.push(&self.to_kernel);
        }
        self.vain_waits += 1;
        if self.vain_waits > PATIENCE {
            self.rings().1.push(Packet::garbled());
        }
    }

    /// Answers what the kernel has sent.
    pub(crate) fn serve(&mut self) {
        self.relay
            .iter_mut()
            .for_each(|it| it.pull(&self.from_kernel));
        while let Some(packet) = self.from_kernel.pop() {
            let ToServer { call, request } = postcard::from_bytes(&packet.header).unwrap();
            self.requests.push(format!("{request:?}"));
            self.calls += usize::from(call.is_some());
            self.written.extend(packet.payload.iter().take(256));
            self.vain_waits = 0;
            if let Some(honest) = self.answer(call, &request, &packet.payload) {
                for packet in (self.hook)(&request, honest) {
                    self.to_kernel.push(packet);
                }
            }
        }
    }

    /// Passes on what has happened to the streams.
    pub fn send_news(&mut self) {
        self.server.collect_news(Some(Duration::ZERO));
        self.run_server();
        self.relay
            .iter_mut()
            .for_each(|it| it.push(&self.to_kernel));
    }

    fn answer(&mut self, call: Option<u64>, request: &Request, payload: &[u8]) -> Option<Packet> {
        let reply = |result| call.map(|call| Packet::reply(call, result));
        let mut request = request.clone();
        match &mut request {
            Request::Socket { is_v6, .. } => return reply(self.make_socket(*is_v6)),
            Request::Attach { handle, .. } | Request::Send { handle, .. }
                if self.sockets.contains_key(handle) =>
            {
                let handle = *handle;
                return reply(self.attach(handle, &request));
            }
            Request::Option { handle, .. } | Request::Write { handle, .. }
                if self.sockets.contains_key(handle) =>
            {
                return reply(Ok(Reply::Done));
            }
            Request::Write { at, .. } if self.breaks_writes => *at = Position::At(1 << 63),
            _ => {}
        }
        match fence::confine(&self.root, call, &request) {
            Some(packet) => self.to_server.push(packet.with(payload)),
            None => return reply(Err(EPERM)),
        }
        self.run_server()
    }

    /// Returns the reply, if there is one. Events go straight to the kernel.
    fn run_server(&mut self) -> Option<Packet> {
        self.breach = self.breach.or_else(|| self.server.serve().err());
        let mut reply = None;
        while let Some(packet) = self.from_server.pop() {
            match packet.as_reply() {
                Some(_) => reply = Some(packet),
                None => self.to_kernel.push(packet),
            }
        }
        reply
    }

    /// The server opens a directory, only so that the handle is one of its own series.
    fn make_socket(&mut self, is_v6: bool) -> Result<Reply, Errno> {
        let open = Request::Open {
            target: Target::Path(b"/"),
            flags: OpenFlags::READ,
            mode: 0,
            ahead: 0,
        };
        let opened = self.answer(Some(0), &open, &[]);
        let Some((_, Ok(Reply::Opened(handle, _)))) = opened.and_then(|it| it.as_reply()) else {
            return Err(EPERM);
        };
        let address = match is_v6 {
            true => Ipv6Addr::LOCALHOST.into(),
            false => Ipv4Addr::LOCALHOST.into(),
        };
        let own = Endpoint {
            address,
            port: 50_000,
            scope: 0,
        };
        self.sockets.insert(handle, own);
        Ok(Reply::Socket(handle))
    }

    fn attach(&mut self, handle: HandleId, request: &Request) -> Result<Reply, Errno> {
        let own = self.sockets.get_mut(&handle).unwrap();
        if let Request::Attach { action, .. } = request {
            let connected = Event::Handle(handle, News::Connected(Ok(())));
            match action {
                Attach::Bind(to) if to.address.is_ipv6() == own.address.is_ipv6() => *own = *to,
                Attach::Bind(_) => return Err(EAFNOSUPPORT),
                Attach::Shutdown => return Ok(Reply::Done),
                Attach::Connect(_) => self.to_kernel.push(Packet::event(connected)),
                _ => {}
            }
        }
        Ok(Reply::Endpoint(*own))
    }

    /// The handle of the last socket that was made.
    pub fn newest_socket(&self) -> HandleId {
        *self.sockets.keys().next_back().unwrap()
    }
}
