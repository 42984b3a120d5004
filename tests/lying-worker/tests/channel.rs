//! A worker that has been taken over, at the other end of a real channel on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use vmpl_channel::visitor::Handshake;
use vmpl_channel::{Answer, Keys, PREFIX, Purpose, Session};
use vmpl_lying_worker::{Deaf, Tree};
use vmpl_outside::{
    Ending, HandleId, Launch, MAX_HEADER, MAX_PAYLOAD, OpenFlags, Position, Request, Target,
    ToServer,
};
use vmpl_remote::{Failure, SILENCE_LIMIT, Serving};

const FILE: HandleId = HandleId(1);

struct Job {
    tree: Tree,
    stream: TcpStream,
    session: Session,
    server: JoinHandle<Result<Ending, Failure>>,
}

fn lengths(header: usize, payload: usize) -> Vec<u8> {
    [header, payload]
        .map(|it| (it as u32).to_le_bytes())
        .concat()
}

fn message(call: Option<u64>, request: Request, payload: &[u8]) -> Vec<u8> {
    let header = postcard::to_stdvec(&ToServer { call, request }).unwrap();
    [lengths(header.len(), payload.len()), header, payload.into()].concat()
}

fn append(bytes: &[u8]) -> Vec<u8> {
    let (handle, at) = (FILE, Position::End);
    message(None, Request::Write { handle, at }, bytes)
}

impl Job {
    /// With `/work/file` open as [`FILE`].
    fn start() -> Self {
        let keys = Keys::new([1; 64], [2; 32], false);
        let (handshake, first) = Handshake::start(&keys.service(), Purpose::Job, &[3; 32], [4; 32]);
        let greeting = keys.greet(&first[PREFIX..], [5; 32]).unwrap();
        let (session, second) = greeting.answer(Answer::Admitted);
        let (theirs, _) = handshake.finish(&second[PREFIX..]).unwrap();

        let (tree, listener) = (Tree::default(), TcpListener::bind("127.0.0.1:0").unwrap());
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (launch, supervisor) = (Launch::default(), Box::new(Deaf));
        let mut serving = Serving::new(stream, theirs, launch, Vec::new(), supervisor).unwrap();
        serving.server.show(tree.view()).unwrap();
        let mut job = Self {
            tree,
            stream: listener.accept().unwrap().0,
            session,
            server: thread::spawn(move || serving.run(|_, _| ())),
        };
        let open = Request::Open {
            target: Target::Path(b"/work/file"),
            flags: OpenFlags::READ | OpenFlags::WRITE,
            mode: 0,
            ahead: 0,
        };
        job.send(&message(None, open, &[])).unwrap();
        job
    }

    fn send(&mut self, plain: &[u8]) -> std::io::Result<()> {
        self.stream.write_all(&self.session.seal(plain))
    }

    /// How the server has ended, and what the file then holds.
    fn outcome(mut self) -> (Result<Ending, String>, String) {
        // The server may have gone first. It must not find a reset in place of our last bytes.
        let _ = self.stream.shutdown(Shutdown::Write);
        let _ = self.stream.read_to_end(&mut Vec::new());
        let ending = self.server.join().unwrap().map_err(|it| it.to_string());
        let text = std::fs::read_to_string(self.tree.path("work/file"));
        (ending, text.unwrap())
    }

    fn assert_breach(mut self, reason: &str) {
        let _ = self.send(&append(b" too late"));
        let reason = format!("the enclave broke the protocol: {reason}");
        assert_eq!(self.outcome(), (Err(reason), "public".into()));
    }
}

#[test]
fn an_honest_job_runs_to_its_end() {
    let mut job = Job::start();
    job.send(&append(b" text")).unwrap();
    (job.send(&message(None, Request::End(Ending::Exited(3)), &[]))).unwrap();
    assert_eq!(job.outcome(), (Ok(Ending::Exited(3)), "public text".into()));
}

#[test]
fn an_oversized_message_is_refused_before_it_has_come() {
    for (header, payload) in [(MAX_HEADER + 1, 0), (1, MAX_PAYLOAD + 1), (!0, !0)] {
        let mut job = Job::start();
        job.send(&lengths(header, payload)).unwrap();
        job.assert_breach("its messages are garbled");
    }
}

#[test]
fn a_malformed_request_ends_the_job() {
    let mut job = Job::start();
    job.send(&[lengths(3, 0), vec![0, 200, 1]].concat())
        .unwrap();
    job.assert_breach("a request is malformed");
}

#[test]
fn a_frame_that_is_not_the_next_authentic_one_ends_the_job() {
    let garblings: [fn(&mut Session) -> Vec<u8>; 4] = [
        |session| {
            let mut frame = session.seal(&append(b" changed"));
            frame[PREFIX + 9] ^= 1;
            frame
        },
        |session| {
            session.seal(&append(b" dropped"));
            session.seal(&append(b" early"))
        },
        |_| vec![1, 0, 0],
        |_| vec![0xff; PREFIX + 0xffff],
    ];
    for garble in garblings {
        let mut job = Job::start();
        job.stream.write_all(&garble(&mut job.session)).unwrap();
        job.assert_breach("its messages are garbled");
    }
}

#[test]
fn a_close_midway_keeps_the_whole_writes_and_is_no_ending() {
    for is_within_frame in [false, true] {
        let (mut job, last) = (Job::start(), append(b" half"));
        job.send(&append(b" whole")).unwrap();
        let frame = job.session.seal(&last[..last.len() - 2]);
        let sent = &frame[..frame.len() - usize::from(is_within_frame)];
        job.stream.write_all(sent).unwrap();
        let closed = Err(Failure::Closed.to_string());
        assert_eq!(job.outcome(), (closed, "public whole".into()));
    }
}

#[test]
fn a_worker_that_floods_and_never_reads_is_held_back_and_given_up() {
    let mut job = Job::start();
    job.tree.write("work/file", &"x".repeat(MAX_PAYLOAD));
    let read = Request::Read {
        handle: FILE,
        offset: Some(0),
        len: MAX_PAYLOAD,
    };
    let reads = message(Some(1), read, &[]).repeat(3000);
    let patience = SILENCE_LIMIT + Duration::from_secs(60);
    job.stream.set_write_timeout(Some(patience)).unwrap();
    // Linux's buffers take a few MiB. The replies to one frame would be 280 MiB.
    let frames = (0..2000).take_while(|_| job.send(&reads).is_ok()).count();
    assert!(frames < 2000);
    assert!(matches!(
        job.server.join().unwrap(),
        Err(Failure::Silent(_))
    ));
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|it| it.strip_prefix("VmHWM:"));
    let kibibytes: u64 = peak
        .unwrap()
        .trim_matches([' ', '\t', 'k', 'B'])
        .parse()
        .unwrap();
    assert!(kibibytes < 64 << 10, "{kibibytes} KiB");
}
