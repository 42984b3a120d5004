//! `vmpl enclave provision`.

use vmpl_channel::{MAX_SECRET, Receipt, secret_lengths};

use crate::guest::*;
use crate::refusals::{PROVISION, USUAL};
use crate::user::{Ran, SECRET, User};

/// Returns the secrets as they have arrived.
fn provision(user: &User, command: &str, receipt: &Receipt) -> (Ran, Vec<Vec<u8>>) {
    visit(user, command, |peer| {
        let mut session = Guest::running(&user.manifest).admit(peer);
        let lengths = secret_lengths(&session.open(&peer.body()).unwrap(), 2).unwrap();
        let mut all = peer.receive(&mut session, lengths.iter().sum());
        assert!(!peer.heard.windows(8).any(|it| it == &SECRET[..8]));
        peer.send(&mut session, &receipt.encode());
        Vec::from_iter(lengths.iter().map(|&len| all.drain(..len).collect()))
    })
}

#[test]
fn secrets_arrive_whole_and_in_the_bundles_order() {
    let user = User::new();
    let large = Vec::from_iter((0..MAX_SECRET).map(|n| (n % 251) as u8));
    for (token, key) in [(SECRET, &large[..]), (b"", b"")] {
        user.write("token", token);
        user.write("a=b", key);
        for named in ["--bundle app.bundle", &user.by_identity()] {
            let command = format!(
                "provision {named} --root ark.pem --key owner.key --secret db-key=a=b --secret token=token"
            );
            let (ran, secrets) = provision(&user, &command, &Receipt::Accepted);
            assert_eq!(ran.exits(0).err(), "");
            assert!(secrets == [token, key]);
        }
    }
}

#[test]
fn a_key_that_does_not_suit_its_directory_is_named() {
    let user = User::new();
    for (receipt, reason) in [
        (Receipt::WrongKey("db-key".into()), "db-key is not the key"),
        (Receipt::ShortKey("db-key".into()), "16 bytes or more"),
    ] {
        provision(&user, &format!("{PROVISION} {USUAL}"), &receipt)
            .0
            .fails(reason);
    }
}

#[test]
fn another_key_or_other_secrets_are_refused_here_or_by_the_answer() {
    let user = User::new();
    user.vmpl("enclave keygen -o other.key").exits(0);
    let guest = Guest::running(&user.manifest);
    for (command, reason) in [
        (PROVISION.replace("owner", "other"), "the bundle's owner"),
        (
            PROVISION.replace(" --secret token=secret", ""),
            "token is missing",
        ),
        (
            format!("{PROVISION} --secret more=secret"),
            "no secret more",
        ),
    ] {
        fails_locally(&user, &format!("{command} {USUAL}"), reason);
        let command = format!("{command} {} --root ark.pem", user.by_identity());
        visit(&user, &command, |peer| guest.admit(peer))
            .0
            .fails(reason);
    }
}

#[test]
fn bad_input_is_refused_before_any_connection() {
    let user = User::new();
    user.bundle("bare.bundle", |it| it.secrets.clear());
    for (options, reason) in [
        ("--bundle app.bundle --secret token=secret", "given twice"),
        (
            "--bundle app.bundle --secret more=/dev/zero",
            "more than 1 MiB",
        ),
        ("--bundle app.bundle --secret more=missing", "from missing"),
        ("--bundle app.bundle --secret more", "NAME=FILE"),
        ("--bundle bare.bundle", "wants no secrets"),
        ("--bundle secret", "not a bundle"),
        ("--identity abc", "64 hex digits"),
        ("", "--bundle"),
    ] {
        fails_locally(&user, &format!("{PROVISION} {options}"), reason);
    }
    user.vmpl(&format!("enclave {PROVISION} {USUAL} 7000"))
        .fails("as ADDR:PORT");
}
