//! What both `provision` and `call` refuse. Each mock checks that nothing follows the step at which it stops.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use vmpl_abi::services::{EMPTY, WithBundle};
use vmpl_channel::{Answer, Keys, Refusal};
use vmpl_evidence::{Evidence, Nonce, answer_visitor};
use zerocopy::IntoBytes;

use crate::guest::*;
use crate::user::{User, digest, identity};

pub const PROVISION: &str =
    "provision --key owner.key --secret token=secret --secret db-key=secret";
const CALL: &str = "call <stdin";
pub const USUAL: &str = "--bundle app.bundle --root ark.pem";
const PREAMBLE: usize = 76;

#[track_caller]
fn refused(user: &User, options: &str, reason: &str, serve: impl Fn(&mut Peer) + Sync) -> String {
    let [_, line] = [PROVISION, CALL].map(|it| {
        visit(user, &format!("{it} {options}"), &serve)
            .0
            .fails(reason)
    });
    line
}

/// Not even a handshake may follow it.
#[track_caller]
fn evidence_refused(user: &User, reason: &str, evidence: impl Fn(&Nonce) -> Evidence + Sync) {
    refused(user, USUAL, reason, |peer| {
        peer.show(&evidence);
        assert_eq!(peer.heard.len(), PREAMBLE);
    });
}

fn turn_away(guest: &Guest, peer: &mut Peer, refusal: Refusal) {
    let greeting = guest.greet(peer);
    peer.answer(greeting, Answer::Refused(refusal));
}

#[test]
fn another_bundle() {
    let user = User::new();
    let other = Guest::running(&user.bundle("other", |it| it.arguments.push(b"-x".into())));
    evidence_refused(&user, "runs another bundle", |it| other.evidence(it));
    let options = format!("{} --root ark.pem", user.by_identity());
    refused(&user, &options, "runs another bundle", |it| {
        other.attest(it)
    });
}

#[test]
fn a_debug_bundle_unless_it_is_allowed() {
    let mut user = User::new();
    user.manifest = user.bundle("app.bundle", |it| it.is_debug = true);
    let guest = Guest::running(&user.manifest);
    for command in [PROVISION, CALL] {
        fails_locally(&user, &format!("{command} {USUAL}"), "a debug bundle");
    }
    let options = format!("{} --root ark.pem", user.by_identity());
    refused(&user, &options, "a debug bundle", |it| guest.attest(it));
    let allowed = format!("{USUAL} --allow-debug");
    refused(&user, &allowed, "busy", |it| {
        turn_away(&guest, it, Refusal::Busy)
    });
}

#[test]
fn another_image_or_no_bundle() {
    let user = User::new();
    let guest = || Guest::running(&user.manifest);
    let idle = || Guest {
        services: EMPTY.as_bytes().into(),
        ..guest()
    };
    for (guest, reason) in [
        (idle().with(MEASUREMENT, &digest(false)), "the stock image"),
        (guest().with(MEASUREMENT, &[0xab; 48]), "launched from abab"),
        (idle(), "runs no bundle"),
    ] {
        evidence_refused(&user, reason, |it| guest.evidence(it));
    }
    let stock = format!("{CALL} {USUAL} --image share/vmpl/vmpl.igvm");
    fails_locally(&user, &stock, "is a stock image");
}

#[test]
fn old_firmware_or_another_processor() {
    let user = User::new();
    let old = Guest::running(&user.manifest).with(SNP_AT_LAUNCH, &[24]);
    evidence_refused(&user, "old firmware", |it| old.evidence(it));
    let options = format!("{USUAL} --min-tcb snp=24 --product Turin");
    let line = refused(&user, &options, "not Turin", |it| old.attest(it));
    assert!(!line.contains("firmware"), "{line}");
}

#[test]
fn replayed_evidence() {
    let user = User::new();
    let guest = Guest::running(&user.manifest);
    let mut kept = None;
    visit(&user, &format!("{CALL} --bundle app.bundle"), |peer| {
        peer.show(|nonce| kept.insert(guest.evidence(nonce)).clone());
    });
    evidence_refused(&user, "replayed", |_| kept.clone().unwrap());
}

#[test]
fn a_report_or_a_manifest_that_linux_made_up() {
    let user = User::new();
    let guest = || Guest::running(&user.manifest);
    let linuxs = Keys::new([9; 64], identity(&user.manifest), false).service();
    let forged = WithBundle::new(linuxs).as_bytes().to_vec();
    let listing = |services: &[u8]| Guest {
        services: services.into(),
        ..guest()
    };

    evidence_refused(&user, "the manifest is made up", |it| Evidence {
        manifest: forged.clone(),
        ..guest().evidence(it)
    });
    evidence_refused(&user, "the report may be made up", |it| {
        let mut evidence = listing(&forged).evidence(it);
        evidence.report[0x2a0..].copy_from_slice(&guest().evidence(it).report[0x2a0..]);
        evidence
    });
    // With its own key, Linux chooses all of a report's data.
    evidence_refused(&user, "for VMPL1", |it| {
        listing(&forged).with(VMPL, &[1]).evidence(it)
    });
    evidence_refused(&user, "a bare report", |it| {
        listing(&[]).with(DATA, &it.0).evidence(it)
    });
    // What a monitor that takes a long nonce would sign.
    let posing = [&forged[..128], EMPTY.as_bytes()].concat();
    evidence_refused(&user, "not one that the monitor writes", |it| {
        listing(&posing).evidence(it)
    });
    // A statement does not stand in for the visitor's nonce.
    evidence_refused(&user, "replayed", |it| {
        let signature = guest().keys.sign_for_program(&it.0);
        guest()
            .evidence(&Nonce(signature))
            .with_statement(signature)
    });
}

#[test]
fn a_replayed_handshake_or_a_man_in_the_middle() {
    let user = User::new();
    let guest = Guest::running(&user.manifest);
    let answer = |peer: &mut Peer| guest.greet(peer).answer(Answer::Refused(Refusal::Busy)).1;
    let (ran, kept) = visit(&user, &format!("{PROVISION} {USUAL}"), |peer| {
        let frame = answer(peer);
        peer.write_all(&frame).map(|()| frame).unwrap()
    });
    ran.fails("busy");
    refused(&user, USUAL, "replayed", |peer| {
        guest.greet(peer);
        peer.write_all(&kept).unwrap();
    });
    refused(&user, USUAL, "man in the middle", |peer| {
        let mut frame = answer(peer);
        frame[2..34].copy_from_slice(&vmpl_channel::public_key(&[9; 32]));
        peer.write_all(&frame).unwrap();
    });
    // He can pass the true evidence on, and then cannot read the greeting.
    let (ran, ()) = with_listener(&user, &format!("{PROVISION} {USUAL}"), |listener| {
        let (mut peer, his) = (
            Peer::accept(listener),
            Keys::new([9; 64], identity(&user.manifest), false),
        );
        guest.attest(&mut peer);
        assert!(his.greet(&peer.body(), [9; 32]).is_err());
    });
    ran.fails("man in the middle");
}

#[test]
fn the_enclaves_own_refusals() {
    let user = User::new();
    let guest = Guest::running(&user.manifest);
    for (refusal, reason) in [
        (Refusal::HasSecrets, "has its secrets already"),
        (Refusal::AwaitsSecrets, "awaits its secrets"),
        (Refusal::NotSealed, "not a sealed service"),
    ] {
        refused(&user, USUAL, reason, |it| turn_away(&guest, it, refusal));
    }
}

#[test]
fn the_emulator_with_the_options_that_accept_it() {
    let user = User::new();
    let guest = Guest::running(&user.manifest);
    let line = refused(&user, "--bundle app.bundle", "AMD's roots", |it| {
        guest.attest(it)
    });
    assert!(!line.contains("emulated"), "{line}");

    user.write(
        "my state/vmpl/test-chip/ark.pem",
        pem::encode(&certificate(ARK)),
    );
    let debug = Guest::running(&user.bundle("debug", |it| it.is_debug = true));
    for (guest, count) in [(guest, 1), (debug.with(SNP_AT_LAUNCH, &[24]), 3)] {
        let named = format!("--identity {}", hex::encode(identity(&guest.manifest)));
        let line = refused(&user, &named, "is emulated", |it| guest.attest(it));
        let (_, options) = line.trim().split_once("To accept that, add").unwrap();
        assert_eq!(options.matches(" --").count(), count, "{line}");
        refused(&user, &format!("{named}{options}"), "busy", |it| {
            turn_away(&guest, it, Refusal::Busy)
        });
    }
}

#[test]
fn a_peer_that_gives_no_evidence() {
    let user = User::new();
    refused(&user, USUAL, r"(unverified): no\u001b[2J\u000a", |peer| {
        answer_visitor(peer, |_| Err(format!("no\x1b[2J\n{}", "é".repeat(999)))).unwrap_err();
    });
    for (answer, reason) in [
        (&b"HTTP/1.1 400 Bad Request\r\n"[..], "another protocol"),
        (b"vmplchan\0\0\0\0\xff\xff\xff\xff", "too large"),
        (b"vmplchan\x01\0\0\0\0\x10\0\0", "too large"),
        (b"vmplchan\0\0\0\0\x01\0\0\0{", "damaged"),
    ] {
        refused(&user, USUAL, reason, |peer| {
            peer.read_exact(&mut [0; PREAMBLE]).unwrap();
            peer.write_all(answer).unwrap();
        });
    }
}

#[test]
fn a_silent_peer_is_given_up() {
    let (user, start) = (User::new(), Instant::now());
    let guest = Guest::running(&user.manifest);
    let (ran, ()) = visit(&user, &format!("{CALL} {USUAL} --wait 1s"), |peer| {
        peer.read_exact(&mut [0; PREAMBLE]).unwrap();
    });
    ran.fails("gave no evidence in 1s (timed out)");
    let options = format!("{USUAL} --timeout 200ms");
    refused(&user, &options, "not turned to us in 200ms", |it| {
        drop(guest.greet(it))
    });
    assert!(start.elapsed() < Duration::from_secs(50));
}

#[test]
fn a_guest_that_is_booting_is_waited_for() {
    let user = User::new();
    let guest = Guest::running(&user.manifest);
    let (ran, ()) = with_listener(&user, &format!("{CALL} {USUAL}"), |listener| {
        (0..3).for_each(|_| drop(Peer::accept(listener)));
        turn_away(&guest, &mut Peer::accept(listener), Refusal::Busy);
    });
    let errors = ran.exits(125).err();
    let lines = Vec::from_iter(errors.lines());
    assert!(
        matches!(lines[..], [first, last] if first.contains("waiting up to 60s") && last.contains("busy")),
        "{errors}"
    );
}
