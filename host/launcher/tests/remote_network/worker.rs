//! Speaks the outside protocol to a server, with none of a kernel's checks.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use clap::{Args, FromArgMatches};
use rustix::io::{Errno, Result};
use vmpl_launcher::Options;
use vmpl_launcher::remote::network::{self, Kept, Started};
use vmpl_outside::ring::{self, Reader, Writer};
use vmpl_outside::{
    Ancillary, Attach, Endpoint, Event, HandleId, Launch, News, Position, Protocol, Question,
    Receiver, Reply, Report, Request, Sender, ToKernel, ToServer,
};
use vmpl_policy::Policy;
use vmpl_server::{Server, Supervisor};
use vmpl_shared::Bytes;

pub fn start(arguments: &str, net: Option<&str>, is_enforced: bool) -> anyhow::Result<Started> {
    let command = Options::augment_args(clap::Command::new("run").no_binary_name(true));
    let options =
        Options::from_arg_matches(&command.get_matches_from(arguments.split_whitespace()))?;
    let net = net.map(|it| format!("[net]\n{it}")).unwrap_or_default();
    let policy = Policy::parse(&format!("version = 1\n{net}"), "test").unwrap();
    network::start(&options, &policy, is_enforced)
}

struct Deaf;

impl Supervisor for Deaf {
    fn report(&mut self, _: Report, _: Vec<u8>, _: bool) -> Option<Question> {
        None
    }
}

pub struct Worker {
    server: Server,
    requests: Writer<'static>,
    answers: Reader<'static>,
    pub news: Vec<(HandleId, News, Vec<u8>)>,
    pub kept: Kept,
}

pub fn endpoint(it: SocketAddr) -> Endpoint {
    Endpoint {
        address: it.ip(),
        port: it.port(),
        scope: 0,
    }
}

pub fn address(it: Endpoint) -> SocketAddr {
    SocketAddr::new(it.address, it.port)
}

pub fn errno(it: vmpl_outside::Errno) -> Errno {
    Errno::from_raw_os_error(it.0.into())
}

impl Worker {
    pub fn with(arguments: &str) -> Self {
        Self::of(start(arguments, None, true).unwrap())
    }

    pub fn of(started: Started) -> Self {
        let [there, back] = [(); 2].map(|()| Bytes::from_mut(vec![0; ring::SIZE].leak()));
        let (sender, receiver) = (Box::new(Writer::new(back)), Box::new(Reader::new(there)));
        let server = Server::new(
            sender,
            receiver,
            Launch::default(),
            Vec::new(),
            Box::new(Deaf),
        );
        let mut server = server.unwrap();
        server.use_network(started.network);
        Self {
            server,
            requests: Writer::new(there),
            answers: Reader::new(back),
            news: Vec::new(),
            kept: started.kept,
        }
    }

    /// Returns the advice.
    pub fn finish(mut self) -> Vec<String> {
        self.server.finish().unwrap();
        self.kept.finish()
    }

    fn post(&mut self, call: Option<u64>, request: Request, payload: &[u8]) {
        self.requests
            .reserve(payload.len())
            .unwrap()
            .unwrap()
            .write(payload);
        let header = postcard::to_stdvec(&ToServer { call, request }).unwrap();
        self.requests.send(&header, payload.len());
    }

    /// Lets the server work once, and returns its reply, if it has made one.
    fn turn(&mut self, wait: Duration) -> Option<Result<(Reply, Vec<u8>)>> {
        self.server.collect_news(Some(wait));
        self.server.serve().unwrap();
        let mut reply = None;
        while let Some(message) = self.answers.peek().unwrap() {
            let payload = message.payload.to_vec();
            match postcard::from_bytes(&message.header.to_vec()).unwrap() {
                ToKernel::Reply { result, .. } => {
                    reply = Some(result.map(|it| (it, payload)).map_err(errno))
                }
                ToKernel::Event(Event::Handle(id, news)) => self.news.push((id, news, payload)),
                ToKernel::Event(_) => {}
            }
            self.answers.consume();
        }
        reply
    }

    pub fn call(&mut self, request: Request, payload: &[u8]) -> Result<(Reply, Vec<u8>)> {
        self.post(Some(1), request, payload);
        loop {
            if let Some(reply) = self.turn(Duration::ZERO) {
                return reply;
            }
        }
    }

    pub fn try_socket(&mut self, is_v6: bool, protocol: Protocol) -> Result<HandleId> {
        match self.call(Request::Socket { is_v6, protocol }, &[])?.0 {
            Reply::Socket(handle) => Ok(handle),
            other => panic!("{other:?}"),
        }
    }

    pub fn socket(&mut self, is_v6: bool, protocol: Protocol) -> HandleId {
        self.try_socket(is_v6, protocol).unwrap()
    }

    fn ask_address(&mut self, request: Request, payload: &[u8]) -> Result<SocketAddr> {
        match self.call(request, payload)?.0 {
            Reply::Endpoint(own) => Ok(address(own)),
            other => panic!("{other:?}"),
        }
    }

    /// Returns the socket's own address, as the next few do.
    pub fn attach(&mut self, handle: HandleId, action: Attach) -> Result<SocketAddr> {
        self.ask_address(Request::Attach { handle, action }, &[])
    }

    pub fn bind(&mut self, handle: HandleId, to: SocketAddr) -> Result<SocketAddr> {
        self.attach(handle, Attach::Bind(endpoint(to)))
    }

    /// For TCP.
    pub fn connect(&mut self, handle: HandleId, to: SocketAddr) -> Result<SocketAddr> {
        let own = self.attach(handle, Attach::Connect(endpoint(to)))?;
        match self.next(handle).0 {
            News::Connected(result) => result.map(|()| own).map_err(errno),
            other => panic!("{other:?}"),
        }
    }

    pub fn send_with(
        &mut self,
        handle: HandleId,
        to: Option<SocketAddr>,
        ancillary: Vec<Ancillary>,
        text: &str,
    ) -> Result<SocketAddr> {
        let to = to.map(endpoint);
        self.ask_address(
            Request::Send {
                handle,
                to,
                ancillary,
            },
            text.as_bytes(),
        )
    }

    pub fn send(&mut self, handle: HandleId, to: SocketAddr, text: &str) -> Result<SocketAddr> {
        self.send_with(handle, Some(to), Vec::new(), text)
    }

    pub fn dial(&mut self, to: SocketAddr) -> Result<HandleId> {
        let handle = self.socket(to.is_ipv6(), Protocol::Tcp);
        self.connect(handle, to).map(|_| handle)
    }

    /// Sends from a new socket.
    pub fn throw(&mut self, to: SocketAddr) -> Result<HandleId> {
        let handle = self.socket(to.is_ipv6(), Protocol::Udp);
        self.send(handle, to, "thrown").map(|_| handle)
    }

    pub fn listen(&mut self, on: SocketAddr) -> Result<HandleId> {
        let handle = self.socket(on.is_ipv6(), Protocol::Tcp);
        self.bind(handle, on)?;
        self.attach(handle, Attach::Listen(u32::MAX))
            .map(|_| handle)
    }

    pub fn accept(&mut self, listener: HandleId) -> (HandleId, SocketAddr) {
        match self.next(listener).0 {
            News::Accepted { handle, peer, .. } => (handle, address(peer)),
            other => panic!("{other:?}"),
        }
    }

    pub fn receive(&mut self, handle: HandleId) -> (String, SocketAddr) {
        match self.next(handle) {
            (News::Datagram(from, _), text) => (text, address(from)),
            other => panic!("{other:?}"),
        }
    }

    pub fn write(&mut self, handle: HandleId, bytes: &[u8]) {
        self.post(
            None,
            Request::Write {
                handle,
                at: Position::Stream,
            },
            bytes,
        );
        self.turn(Duration::ZERO);
    }

    pub fn close(&mut self, handle: HandleId) {
        self.call(
            Request::Close {
                handle,
                reset: false,
            },
            &[],
        )
        .unwrap();
    }

    /// Sets it if there is a `value`.
    pub fn option(
        &mut self,
        handle: HandleId,
        level: i32,
        name: i32,
        value: &[u8],
    ) -> Result<Vec<u8>> {
        let (level, name, set) = (
            level.cast_unsigned(),
            name.cast_unsigned(),
            !value.is_empty(),
        );
        Ok(self
            .call(
                Request::Option {
                    handle,
                    level,
                    name,
                    set,
                },
                value,
            )?
            .1)
    }

    fn next_within(&mut self, handle: HandleId, limit: Duration) -> Option<(News, String)> {
        let start = Instant::now();
        while start.elapsed() < limit {
            if let Some(index) = self.news.iter().position(|it| it.0 == handle) {
                let (_, news, payload) = self.news.remove(index);
                return Some((news, String::from_utf8_lossy(&payload).into()));
            }
            self.turn(Duration::from_millis(5));
        }
        None
    }

    #[track_caller]
    pub fn next(&mut self, handle: HandleId) -> (News, String) {
        self.next_within(handle, Duration::from_secs(10))
            .expect("no news")
    }

    #[track_caller]
    pub fn hears_nothing(&mut self, handle: HandleId) {
        assert_eq!(self.next_within(handle, Duration::from_millis(100)), None);
    }
}
