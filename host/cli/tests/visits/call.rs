//! `vmpl enclave call`.

use std::io::Write;

use vmpl_channel::{Answer, REQUEST_HEADER, ReplyHeader, Session, ending};
use zerocopy::IntoBytes;

use crate::guest::*;
use crate::refusals::USUAL;
use crate::user::{REPLY, REQUEST, Ran, User};

/// Returns the request, and how much the caller has sent.
fn call(
    user: &User,
    reply: impl FnOnce(&mut Peer, &mut Session) + Send,
) -> (Ran, (Vec<u8>, usize)) {
    visit(user, &format!("call <stdin {USUAL}"), |peer| {
        let mut session = Guest::running(&user.manifest).admit(peer);
        let request = peer.receive(&mut session, REQUEST_HEADER + REQUEST as usize);
        reply(peer, &mut session);
        (request, peer.heard.len())
    })
}

fn reply(ending: u32, status: u32) -> Vec<u8> {
    let header = ReplyHeader {
        ending,
        status,
        stdout: 4,
        stderr: 4,
    };
    let padding = vec![b'-'; REPLY as usize - 8];
    [header.as_bytes(), b"\xffout", &padding, b"\nrre"].concat()
}

#[test]
fn every_request_has_the_same_size() {
    let user = User::new();
    let sizes = [0, 5, REQUEST].map(|len| {
        let input = vec![b'x'; len as usize];
        user.write("stdin", &input);
        let (ran, (request, size)) =
            call(&user, |peer, it| peer.send(it, &reply(ending::EXITED, 0)));
        ran.exits(0);
        let padding = vec![0; (REQUEST - len) as usize];
        assert!(request == [&len.to_le_bytes()[..], &input, &padding].concat());
        size
    });
    assert_eq!(sizes, [sizes[0]; 3]);
}

#[test]
fn each_ending_has_its_status_and_its_message() {
    let user = User::new();
    for (ending, status, exit, how) in [
        (ending::EXITED, 3, 3, None),
        (ending::SIGNALED, 11, 139, Some("signal 11")),
        (ending::OVER_TIME, 0, 124, Some("over its time of 1ms")),
        (ending::OUT_OF_MEMORY, 0, 137, Some("out of memory")),
        (ending::KILLED_BY_POLICY, 0, 159, Some("its policy")),
        (ending::REPLY_TOO_LARGE, 0, 125, Some("the 70000 bytes")),
        (ending::REQUEST_TOO_LARGE, 0, 125, Some("too large")),
        (ending::FAILED, 0, 125, Some("could not serve")),
        (ending::EXITED, 256, 125, Some("could not serve")),
    ] {
        let ran = call(&user, |peer, it| peer.send(it, &reply(ending, status)))
            .0
            .exits(exit);
        assert_eq!(ran.0.stdout, b"\xffout");
        let ours = ran.err().strip_prefix("err\n").unwrap().to_owned();
        assert!(
            how.map_or(ours.is_empty(), |it| ours.contains(it)),
            "{ours}"
        );
    }
}

#[test]
fn a_request_over_the_size_is_not_sent() {
    let user = User::new();
    let reason = "at most 100000 bytes";
    fails_locally(&user, &format!("call </dev/zero {USUAL}"), reason);
    user.write("stdin", vec![0; REQUEST as usize + 1]);
    let command = format!("call <stdin {} --root ark.pem", user.by_identity());
    visit(&user, &command, |peer| {
        Guest::running(&user.manifest).admit(peer)
    })
    .0
    .fails(reason);
}

#[test]
fn only_a_service_is_called() {
    let user = User::new();
    user.bundle("plain.bundle", |it| it.sealed = None);
    fails_locally(&user, "call --bundle plain.bundle", "not a sealed service");
    let (ran, _) = visit(&user, &format!("call {USUAL}"), |peer| {
        let greeting = Guest::running(&user.manifest).greet(peer);
        peer.answer(
            greeting,
            Answer::Sealed {
                request: u32::MAX,
                reply: 0,
                time: 1_000_000,
            },
        )
    });
    ran.fails("no service gives");
}

#[test]
fn nothing_is_printed_of_a_changed_or_cut_reply() {
    let user = User::new();
    let whole = reply(ending::EXITED, 0);
    let (first, last) = whole.split_at(vmpl_channel::MAX_PLAIN);
    let (ran, _) = call(&user, |peer, session| {
        peer.send(session, first);
        let mut frame = session.seal(last);
        frame[9] ^= 1;
        peer.write_all(&frame).unwrap();
    });
    ran.fails("man in the middle");
    let (ran, ()) = with_listener(&user, &format!("call {USUAL}"), |listener| {
        let mut peer = Peer::accept(listener);
        let mut session = Guest::running(&user.manifest).admit(&mut peer);
        peer.receive(&mut session, REQUEST_HEADER + REQUEST as usize);
        peer.send(&mut session, first);
    });
    ran.fails("gave no reply: it closed the connection");
}
