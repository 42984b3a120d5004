//! How a sealed service treats its clients. The tests play the clones; the guest's tests run real ones.

use enclave_kernel::{Progress, Turn};
use vmpl_bundle::Sealed;
use vmpl_channel::visitor::Reply;
use vmpl_channel::{Answer, Purpose, Refusal, ending};

use crate::prelude::*;

const MILLISECOND: u64 = 1_000_000;
/// A little more, since no two readings of the clock are equal.
const SLICE: u64 = MILLISECOND + 1000;
const TERMS: Sealed = Sealed {
    request: 100,
    reply: 50,
    time: 20 * MILLISECOND,
    quantum: None,
    clients: 2,
    memory: None,
};

fn loading(terms: Sealed) -> Enclave {
    let mut bundle = Bundle::default();
    bundle.manifest.sealed = Some(terms);
    bundle.setup().start()
}

fn renew(it: &mut Enclave) {
    while let Next::Lend(_, Turn::Renew) = it.next {
        it.end_turn(Progress::Renewed(1), 0);
    }
}

fn serving(terms: Sealed) -> Enclave {
    let mut it = loading(terms);
    let into = it.map(1);
    it.enter(read, &[0, into, 1]);
    renew(&mut it);
    it
}

fn client(it: &mut Enclave) -> Visitor {
    it.visit(Purpose::Sealed, [9; 32])
}

fn request(len: u32) -> Vec<u8> {
    [&len.to_le_bytes()[..], &[0; TERMS.request as usize]].concat()
}

fn ask(it: &mut Enclave, len: u32) -> Visitor {
    let mut client = client(it);
    assert!(matches!(client.answer(it), Some(Answer::Sealed { .. })));
    client.send(it, &request(len));
    client
}

/// The turns of 1 ms that a clone gets, its reply's ending, and all that the server is asked.
fn run(terms: Sealed, progress: impl Fn(usize) -> Progress) -> (usize, u32, Vec<String>) {
    let it = &mut serving(terms);
    let (mut client, mut turns) = (ask(it, 1), 0);
    while let Next::Lend(_, Turn::Run) = it.next {
        turns += 1;
        it.end_turn(progress(turns), SLICE);
    }
    let reply = client.receive(it).unwrap();
    assert_eq!(reply.len(), 16 + terms.reply as usize);
    let requests = it.outside().requests.clone();
    (turns, Reply::parse(&reply).unwrap().ending, requests)
}

fn ends_after(turns: usize, how: Progress) -> impl Fn(usize) -> Progress {
    move |it| {
        if it < turns {
            Progress::Unfinished
        } else {
            how
        }
    }
}

#[test]
fn a_clone_has_all_its_turns_and_linux_hears_the_same_whatever_becomes_of_it() {
    let (turns, how, requests) = run(TERMS, |_| Progress::Unfinished);
    assert_eq!((turns, how), (20, ending::OVER_TIME));
    for (progress, how) in [
        (Progress::OutOfMemory, ending::OUT_OF_MEMORY),
        (Progress::Failed, ending::FAILED),
    ] {
        let other = run(TERMS, ends_after(3, progress));
        assert_eq!((other.0, other.1), (20, how));
        // The sizes in one notice are those of this thread's heap.
        let plain = |all: &[String]| {
            Vec::from_iter(all.iter().filter(|it| !it.contains("Serving")).cloned())
        };
        assert_eq!(plain(&other.2), plain(&requests));
    }
}

#[test]
fn with_a_quantum_the_reply_leaves_at_its_next_multiple() {
    let terms = Sealed {
        quantum: Some(8 * MILLISECOND),
        ..TERMS
    };
    let turns = [1, 7, 9, 15, 17, 99].map(|it| run(terms, ends_after(it, Progress::Failed)).0);
    assert_eq!(turns, [8, 8, 16, 16, 20, 20]);
}

#[test]
fn clones_take_turns_and_further_clients_wait_or_are_refused() {
    let it = &mut serving(TERMS);
    let [mut first, mut second, mut third] = [(); 3].map(|()| client(it));
    let answers = [&mut first, &mut second, &mut third].map(|one| one.answer(it).is_some());
    assert_eq!(answers, [true, true, false]);
    let mut crowd = Vec::from_iter((0..64).map(|_| client(it)));
    assert_eq!(crowd[62].answer(it), None);
    assert_eq!(crowd[63].answer(it), Some(Answer::Refused(Refusal::Busy)));

    first.send(it, &request(1));
    second.send(it, &request(1));
    // One that has ended gets no fewer.
    let mut turns = [0; 2];
    while let Next::Lend(number, Turn::Run) = it.next {
        turns[number] += 1;
        it.end_turn([Progress::Failed, Progress::Unfinished][number], SLICE);
    }
    assert_eq!(turns, [10, 10]);
    assert_eq!(third.answer(it), None, "the clone is not wiped yet");
    while let Next::Lend(_, turn) = it.next {
        let progress = [Progress::Unfinished, Progress::Renewed(1)];
        it.end_turn(progress[usize::from(turn == Turn::Renew)], SLICE);
    }
    assert!(third.answer(it).is_some());
}

#[test]
fn a_client_that_goes_stalls_or_sends_too_much_loses_only_its_own_turn() {
    let it = &mut serving(Sealed {
        clients: 1,
        ..TERMS
    });
    drop(ask(it, 1));
    assert_eq!(
        it.end_turn(Progress::Unfinished, 1),
        Next::Lend(0, Turn::Renew)
    );
    renew(it);

    let mut stalling = client(it);
    assert!(stalling.answer(it).is_some());
    it.pass(31_000 * MILLISECOND.cast_signed());
    assert!(stalling.is_closed(it));

    let mut greedy = ask(it, TERMS.request + 1);
    let reply = Reply::parse(&greedy.receive(it).unwrap()).unwrap();
    assert_eq!(reply.ending, ending::REQUEST_TOO_LARGE);
    renew(it);
    let _next = ask(it, TERMS.request);
    assert_eq!(it.next, Next::Lend(0, Turn::Run));
}

#[test]
fn only_a_read_of_stdin_takes_the_snapshot() {
    let it = &mut loading(TERMS);
    let wanted = it.put(&[0, POLLIN]);
    assert_eq!(it.call(poll, &[wanted, 1, 0]), Ok(1));
    assert_eq!(it.send(1, b"banner"), Ok(6));
    it.enter(exit_group, &[3]);
    assert_eq!(it.ending(), Some(Ending::NeverRead(3)));
    assert_eq!(it.outside().written, b"");
}
