//! `vmpl-test-witness BUNDLE PORT` is the server of a sealed service, and prints all that the kernel tells it:
//! each request with its length, and before a write, for how long the kernel has not come back early.
//!
//! The directory `out` is the program's `/app/out`.

use std::io::{self, stderr};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, fs};

use vmpl_abi::enclave::{EXIT_CALL, EXIT_IDLE, EXIT_TICK};
use vmpl_bundle::Head;
use vmpl_device::Device;
use vmpl_outside::ring::{Reader, Writer};
use vmpl_outside::{BUNDLE_PATH, Garbled, Message, Question, Receiver, Report, Request, ToServer};
use vmpl_server::{Server, Supervisor};

struct Nobody;

impl Supervisor for Nobody {
    fn report(&mut self, _: Report, _: Vec<u8>, _: bool) -> Option<Question> {
        None
    }
}

struct Tap {
    ring: Reader<'static>,
    /// When the kernel last came back for any reason but the end of a slice.
    busy_since: Arc<Mutex<Instant>>,
}

impl Receiver for Tap {
    fn peek(&mut self) -> Result<Option<Message<'_>>, Garbled> {
        self.ring.peek()
    }

    fn consume(&mut self) {
        let message = self.ring.peek().unwrap().unwrap();
        let header = message.header.to_vec();
        let ToServer { request, .. } = postcard::from_bytes(&header).unwrap();
        if let Request::Write { .. } = request {
            let busy = self.busy_since.lock().unwrap().elapsed();
            println!("busy {}", busy.as_millis());
        }
        println!("{request:?} {}", message.payload.len());
        self.ring.consume();
    }
}

fn main() -> io::Result<()> {
    let [_, path, port] = Vec::from_iter(env::args()).try_into().unwrap();
    let (mut head, here) = (fs::read(&path)?, env::current_dir()?);
    head.truncate(Head::len_from(&head).unwrap());
    let mut launch = vmpl_enclave::describe_process()?;
    launch.bundle = Some(head);

    let enclave = Device::open().unwrap().open_enclave().unwrap().start()?;
    let busy_since = Arc::new(Mutex::new(Instant::now()));
    let receiver = Box::new(Tap {
        ring: Reader::new(enclave.rings[0]),
        busy_since: busy_since.clone(),
    });
    let sender = Box::new(Writer::new(enclave.rings[1]));
    let streams = vec![(2, stderr().as_fd().try_clone_to_owned()?)];
    let mut server = Server::new(sender, receiver, launch, streams, Box::new(Nobody))?;
    for (inside, outside) in [(BUNDLE_PATH, &path[..]), ("/app/out", "out")] {
        server.mount(inside.as_bytes(), here.join(outside).as_os_str().as_bytes());
    }
    let listener = TcpListener::bind(format!("0.0.0.0:{port}"))?;
    server.also_watch(listener.as_fd())?;

    loop {
        let outcome = enclave.carry(0, server.news())?;
        assert!([EXIT_TICK, EXIT_CALL, EXIT_IDLE].contains(&outcome.exit));
        let has_sent = server.serve().unwrap();
        let waits = outcome.exit == EXIT_IDLE && !has_sent;
        let timeout = Duration::from_nanos(if waits { outcome.value } else { 0 });
        if server.collect_news(Some(timeout.min(Duration::from_secs(1)))) {
            let mut visitor = listener.accept()?.0;
            let gather = |nonce: &_| Ok(vmpl_attest::gather(nonce).unwrap());
            vmpl_evidence::answer_visitor(&mut visitor, gather)?;
            server.introduce(visitor.into());
        }
        server.serve().unwrap();
        if outcome.exit != EXIT_TICK {
            *busy_since.lock().unwrap() = Instant::now();
        }
    }
}
