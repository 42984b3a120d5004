//! Both sides of the channel, with somebody in between.

use vmpl_abi::enclave::Service;
use vmpl_channel::visitor::{Handshake, Reply, encode_lengths, is_from_program};
use vmpl_channel::*;
use zerocopy::IntoBytes;

const OWNER: [u8; 32] = [3; 32];
const BUSY: Answer = Answer::Refused(Refusal::Busy);

fn keys() -> Keys {
    Keys::new(std::array::from_fn(|n| n as u8), [2; 32], false)
}

fn body(frame: &[u8]) -> &[u8] {
    let (prefix, body) = frame.split_first_chunk().unwrap();
    assert_eq!(frame_len(*prefix), body.len());
    body
}

fn start(service: &Service, random: u8) -> (Handshake, Vec<u8>) {
    Handshake::start(service, Purpose::Provision, &OWNER, [random; 32])
}

/// The visitor's and the kernel's, and the two frames that have made them.
fn sessions(answer: Answer) -> (Session, Session, [Vec<u8>; 2]) {
    let (handshake, first) = start(&keys().service(), 4);
    let greeting = keys().greet(body(&first), [5; 32]).unwrap();
    assert_eq!(
        (greeting.purpose(), greeting.key()),
        (Purpose::Provision, public_key(&OWNER))
    );
    let (kernel, second) = greeting.answer(answer.clone());
    let (visitor, heard) = handshake.finish(body(&second)).unwrap();
    assert_eq!(heard, answer);
    (visitor, kernel, [first, second])
}

#[test]
fn the_largest_messages_fit_their_frames() {
    let secrets = vec!["x".repeat(255); 64];
    let (mut visitor, mut kernel, _) = sessions(Answer::Provision { secrets });
    for plain in [vec![], vec![7; MAX_PLAIN]] {
        let frame = visitor.seal(&plain);
        assert_eq!(frame.len(), MAX_FRAME - MAX_PLAIN + plain.len());
        assert_eq!(kernel.open(body(&frame)).unwrap(), plain);
        assert_eq!(visitor.open(body(&kernel.seal(&plain))).unwrap(), plain);
    }
}

#[test]
fn a_changed_or_cut_handshake_is_broken() {
    let (_, _, [first, second]) = sessions(BUSY);
    let spoil = |body: &[u8]| {
        let flipped = |at: usize| [&body[..at], &[body[at] ^ 1], &body[at + 1..]].concat();
        let places = (0..body.len()).step_by(16);
        let spoiled = places.flat_map(|at| [flipped(at), body[..at].to_vec()]);
        Vec::from_iter(spoiled.chain([[body, &[0]].concat(), vec![9; MAX_FRAME - PREFIX]]))
    };
    let keys = keys();
    for spoiled in spoil(body(&first)) {
        assert!(keys.greet(&spoiled, [5; 32]).is_err());
    }
    for spoiled in spoil(body(&second)) {
        assert!(start(&keys.service(), 4).0.finish(&spoiled).is_err());
    }
}

#[test]
fn a_greeting_is_for_one_key_and_one_identity() {
    let (_, first) = start(&keys().service(), 4);
    let same_keys = std::array::from_fn(|n| n as u8);
    for other in [
        Keys::new([9; 64], [2; 32], false),
        Keys::new(same_keys, [9; 32], false),
    ] {
        assert!(other.greet(body(&first), [5; 32]).is_err());
    }
}

#[test]
fn a_replay_gains_nothing_in_either_direction() {
    let (mut visitor, _, [first, second]) = sessions(BUSY);
    let secret = visitor.seal(b"secret");
    let (mut again, _) = keys().greet(body(&first), [6; 32]).unwrap().answer(BUSY);
    assert_eq!(again.open(body(&secret)), Err(Broken));
    assert!(start(&keys().service(), 7).0.finish(body(&second)).is_err());
}

#[test]
fn a_frame_opens_once_in_its_order_and_on_the_other_side() {
    let (mut visitor, mut kernel, _) = sessions(BUSY);
    let [one, two] = [b"one", b"two"].map(|it| visitor.seal(it));
    assert_eq!(visitor.open(body(&one)), Err(Broken));
    assert_eq!(kernel.open(body(&two)), Err(Broken));
    assert_eq!(kernel.open(&[]), Err(Broken));
    assert_eq!(kernel.open(body(&one)).unwrap(), b"one");
    assert_eq!(kernel.open(body(&one)), Err(Broken));
}

#[test]
fn a_statement_is_for_one_key_one_identity_and_its_data() {
    let (service, signature) = (keys().service(), keys().sign_for_program(&[1; 64]));
    assert!(is_from_program(&service, &[1; 64], &signature));
    assert!(!is_from_program(&service, &[2; 64], &signature));
    let renamed = Service {
        identity: [9; 32],
        ..service
    };
    for other in [
        renamed,
        Keys::new([9; 64], service.identity, false).service(),
    ] {
        assert!(!is_from_program(&other, &[1; 64], &signature));
    }
}

#[test]
fn lengths_are_as_many_as_the_secrets_and_within_the_limit() {
    let plain = encode_lengths([0, MAX_SECRET]);
    assert_eq!(secret_lengths(&plain, 2), Ok(vec![0, MAX_SECRET]));
    for (plain, count) in [
        (&plain[..], 1),
        (&plain, 3),
        (&plain[..7], 1),
        (&encode_lengths([MAX_SECRET + 1]), 1),
    ] {
        assert_eq!(secret_lengths(plain, count), Err(Broken));
    }
}

#[test]
fn a_replys_streams_may_meet_but_not_overlap() {
    let parse = |stdout, stderr| {
        let header = ReplyHeader {
            stdout,
            stderr,
            ..ReplyHeader::default()
        };
        Reply::parse(&[header.as_bytes(), b"abcde"].concat()).map(|it| [it.stdout, it.stderr])
    };
    assert_eq!(parse(2, 3), Ok([b"ab".into(), b"edc".into()]));
    for (stdout, stderr) in [(3, 3), (6, 0), (1, u32::MAX)] {
        assert_eq!(parse(stdout, stderr), Err(Broken));
    }
}

/// Deployed bundles and visitors must go on understanding each other. Python's `noiseprotocol` and
/// `cryptography` give the same bytes.
#[test]
fn version_1_stays_as_it_is() {
    let answer = Answer::Sealed {
        request: 1 << 20,
        reply: 1 << 16,
        time: 2_000_000_000,
    };
    let (_, mut kernel, [first, second]) = sessions(answer);
    let receipt = kernel.seal(&Receipt::ShortKey("k".into()).encode());
    // The end of each depends on all that it carries.
    let ends = [
        first,
        second,
        receipt,
        keys().sign_for_program(&[1; 64]).into(),
    ];
    let ends = ends.map(|it| (it.len(), u32::from_be_bytes(*it.last_chunk().unwrap())));
    assert_eq!(
        ends,
        [
            (99, 0xe6fd_e367),
            (62, 0xf591_329d),
            (21, 0x53b7_f2bf),
            (64, 0x6944_c807)
        ]
    );
}
