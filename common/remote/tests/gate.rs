//! Both sides of the gate, over loopback, with evidence that names the nonce it was asked for.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use vmpl_abi::enclave::Service;
use vmpl_channel::visitor::Handshake;
use vmpl_channel::{Answer, Keys, PREFIX, Purpose, frame_len, public_key};
use vmpl_evidence::{Evidence, MAX_VISITS, Nonce, REPORT_SIZE, Unanswered, ask_for_evidence};
use vmpl_remote::SILENCE_LIMIT;
use vmpl_remote::gate::{Gate, GateError, Machine, TURN_LIMIT, Turn, wait_for_turn};

const MACHINE: Machine = Machine {
    cpus: 3,
    memory: 1 << 30,
};
/// The secret keys of which every byte is one of these are listed.
const LISTED: [u8; 3] = [1, 2, 3];
const STRANGER: u8 = 9;
const PATIENCE: Duration = Duration::from_secs(8);

struct Worker {
    gate: Arc<Gate>,
    address: SocketAddr,
}

struct Client {
    /// Dropping it makes the client give up.
    positions: mpsc::Receiver<u32>,
    outcome: JoinHandle<Result<TcpStream, GateError>>,
}

fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn attest(stream: &mut TcpStream, nonce: u8) -> Result<(), Unanswered> {
    let file = ask_for_evidence(stream, &Nonce([nonce; 64]))?;
    assert_eq!(Evidence::parse(&file).unwrap().report[0], nonce);
    Ok(())
}

fn read_body(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut prefix = [0; PREFIX];
    stream.read_exact(&mut prefix)?;
    let mut body = vec![0; frame_len(prefix)];
    stream.read_exact(&mut body).map(|()| body)
}

/// The client's first message, for the key that the gate sends.
fn greeting(stream: &mut TcpStream, key: u8) -> (Handshake, Vec<u8>) {
    let mut gate = Keys::new([0; 64], Service::WORKER, false).service();
    stream.read_exact(&mut gate.channel_key).unwrap();
    Handshake::start(&gate, Purpose::Queue, &[key; 32], [5; 32])
}

impl Worker {
    fn new(places: u32) -> Self {
        let (listener, address) = listen();
        let listed = LISTED.map(|it| public_key(&[it; 32])).into();
        let gather = Box::new(|nonce: &Nonce| Evidence::parse(&[nonce.0[0]; REPORT_SIZE]));
        let gate = Gate::open(listener, listed, places, MACHINE, gather).unwrap();
        Self { gate, address }
    }

    fn connect(&self) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        attest(&mut stream, 1).unwrap();
        stream
    }

    fn client(&self, key: u8) -> Client {
        let (mut stream, (tell, positions)) = (self.connect(), mpsc::channel());
        let outcome = thread::spawn(move || {
            let on_wait = |ahead| tell.send(ahead).map_err(io::Error::other);
            assert_eq!(wait_for_turn(&mut stream, &[key; 32], on_wait)?, MACHINE);
            attest(&mut stream, 2).unwrap();
            Ok(stream)
        });
        Client { positions, outcome }
    }

    /// Gives the next turn, which must be that of `key`.
    fn run(&self, client: Client, key: u8) -> (Turn<'_>, TcpStream) {
        let turn = self.gate.next_turn().unwrap();
        assert_eq!(turn.key, public_key(&[key; 32]));
        (turn, client.outcome.join().unwrap().unwrap())
    }
}

impl Client {
    fn await_position(&self, wanted: u32) {
        let positions = (0..4).map(|_| self.positions.recv_timeout(PATIENCE).unwrap());
        assert!({ positions }.any(|it| it == wanted));
    }

    fn refusal(self) -> GateError {
        let error = self.outcome.join().unwrap().unwrap_err();
        assert_eq!(self.positions.iter().count(), 0);
        error
    }
}

#[test]
fn a_turn_leaves_both_sides_at_the_first_byte_of_the_job() {
    let worker = Worker::new(0);
    let (mut turn, mut client) = worker.run(worker.client(1), 1);
    client.write_all(b"a").unwrap();
    turn.stream.write_all(b"b").unwrap();
    for (stream, expected) in [(&mut turn.stream, b"a"), (&mut client, b"b")] {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, expected);
    }
    drop(turn);
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

#[test]
fn clients_go_in_order_and_move_up_when_one_has_gone() {
    let worker = Worker::new(3);
    let running = worker.run(worker.client(1), 1);
    let [first, second, third] = LISTED.map(|key| {
        let client = worker.client(key);
        client.await_position(key.into());
        client
    });
    assert!(matches!(worker.client(1).refusal(), GateError::Busy));

    drop(first.positions);
    let gone = first.outcome.join().unwrap();
    assert!(matches!(gone, Err(GateError::Abandoned(_))));
    third.await_position(2);
    drop(running);
    let running = worker.run(second, 2);
    third.await_position(1);
    drop(running);
    worker.run(third, 3);
}

#[test]
fn a_stranger_gets_the_same_refusal_from_an_idle_worker_and_a_full_one() {
    let worker = Worker::new(0);
    let refusal = || worker.client(STRANGER).refusal();
    assert!(matches!(refusal(), GateError::NotListed));
    let _running = worker.run(worker.client(1), 1);
    assert!(matches!(worker.client(2).refusal(), GateError::Busy));
    assert!(matches!(refusal(), GateError::NotListed));

    let mut stream = worker.connect();
    let (_, frame) = greeting(&mut stream, STRANGER);
    stream.write_all(&frame).unwrap();
    read_body(&mut stream).unwrap();
    let end = stream.read(&mut [0]).unwrap_err();
    assert_eq!(end.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_job_whose_client_has_closed_is_ahead_of_none() {
    let worker = Worker::new(0);
    let (last_turn, last) = worker.run(worker.client(1), 1);
    // Its close comes late, and the next enclave takes long.
    let next = worker.client(1);
    thread::sleep(Duration::from_millis(100));
    drop(last);
    let told = next.positions.recv_timeout(Duration::from_secs(2));
    assert_eq!(told, Err(mpsc::RecvTimeoutError::Timeout));
    assert!(matches!(worker.client(2).refusal(), GateError::Busy));
    drop(last_turn);
    worker.run(next, 1);
}

#[test]
fn a_recorded_handshake_takes_no_place() {
    let worker = Worker::new(3);
    let (mut honest, mut copy) = (worker.connect(), worker.connect());
    let (handshake, frame) = greeting(&mut honest, 1);
    honest.write_all(&frame).unwrap();
    let answer = handshake.finish(&read_body(&mut honest).unwrap());
    assert_eq!(answer.unwrap().1, Answer::Admitted);

    greeting(&mut copy, 1);
    copy.write_all(&frame).unwrap();
    let end = read_body(&mut copy).unwrap_err();
    assert_eq!(end.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn strangers_that_fall_silent_at_any_step_hold_up_no_listed_key() {
    let worker = Worker::new(0);
    let start = Instant::now();
    let _mute = Vec::from_iter((0..MAX_VISITS).map(|_| TcpStream::connect(worker.address)));
    let _attesting = Vec::from_iter((0..MAX_VISITS).map(|_| worker.connect()));
    worker.run(worker.client(1), 1);
    assert!(start.elapsed() < PATIENCE);
}

#[test]
fn a_stopped_client_loses_its_turn_and_learns_why() {
    let worker = Worker::new(1);
    let mut stopped = worker.connect();
    thread::scope(|scope| {
        let start = Instant::now();
        let missed = scope.spawn(|| worker.gate.next_turn().err().unwrap());
        wait_for_turn(&mut stopped, &[1; 32], |_| Ok(())).unwrap();
        let next = worker.client(2);
        next.await_position(1);
        assert_eq!(missed.join().unwrap().key, public_key(&[1; 32]));
        assert!((TURN_LIMIT..TURN_LIMIT + PATIENCE).contains(&start.elapsed()));
        worker.run(next, 2);
    });
    let Err(Unanswered::Complaint(why)) = attest(&mut stopped, 2) else {
        panic!("there is no complaint");
    };
    assert_eq!(why, "the client did not take its turn within 10s");
}

/// How a client fares with a gate that admits it, sends `notice` if there is one, and then nothing.
fn after(notice: &[u8]) -> Result<Machine, GateError> {
    let (listener, address) = listen();
    let mut client = TcpStream::connect(address).unwrap();
    let client = thread::spawn(move || wait_for_turn(&mut client, &[1; 32], |_| Ok(())));
    let (mut stream, _) = listener.accept().unwrap();
    let keys = Keys::new([4; 64], Service::WORKER, false);
    stream.write_all(&keys.service().channel_key).unwrap();
    let greeting = keys.greet(&read_body(&mut stream).unwrap(), [6; 32]);
    let (mut session, frame) = greeting.unwrap().answer(Answer::Admitted);
    stream.write_all(&frame).unwrap();
    if !notice.is_empty() {
        stream.write_all(&session.seal(notice)).unwrap();
    }
    client.join().unwrap()
}

#[test]
fn a_client_takes_only_what_a_worker_could_say() {
    let gib = [0x80, 0x80, 0x80, 0x80, 4];
    let turn = |cpus: &[u8], rest: &[u8]| [&[1], cpus, &gib, rest].concat();
    assert_eq!(after(&turn(&[3], &[])).unwrap(), MACHINE);
    for notice in [
        turn(&[0], &[]),
        turn(&[65], &[]),
        turn(&[3], &[0]),
        vec![1, 3, 0],
        vec![0, 0x81, 1],
        vec![2],
        vec![0; 1000],
    ] {
        let outcome = after(&notice);
        assert!(matches!(outcome, Err(GateError::Broken)), "{notice:?}");
    }
}

#[test]
fn a_client_gives_up_on_a_silent_gate() {
    let start = Instant::now();
    assert!(matches!(after(&[]), Err(GateError::Silent)));
    assert!((SILENCE_LIMIT..SILENCE_LIMIT + PATIENCE).contains(&start.elapsed()));
}
