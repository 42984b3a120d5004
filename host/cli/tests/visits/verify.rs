//! `vmpl verify --bundle`.

use vmpl_channel::Keys;
use vmpl_evidence::{Evidence, Nonce};

use crate::guest::*;
use crate::refusals::USUAL;
use crate::user::{Ran, User, identity};

const BYTES: &str = "c0ffee";

fn bytes() -> Nonce {
    BYTES.parse().unwrap()
}

/// What `/dev/attestation` gives, if `keys` are the guest's own.
fn signed_by(keys: &Keys, guest: &Guest) -> Evidence {
    let signature = keys.sign_for_program(&bytes().0);
    guest.evidence(&Nonce(signature)).with_statement(signature)
}

fn verify(user: &User, evidence: &Evidence, options: &str) -> Ran {
    user.write("evidence", evidence.to_json());
    user.vmpl(&format!("verify evidence --nonce {BYTES} {options}"))
}

#[track_caller]
fn assert_refused(ran: Ran, checks: &str) {
    assert_eq!(
        ran.exits(1).err(),
        format!("vmpl: evidence is refused: {checks}\n")
    );
}

#[test]
fn a_programs_evidence_is_for_its_bundle_and_its_bytes() {
    let user = User::new();
    let guest = Guest::running(&user.manifest);
    let evidence = signed_by(&guest.keys, &guest);
    for options in [USUAL, &format!("{} --root ark.pem", user.by_identity())] {
        let checks = verify(&user, &evidence, options).exits(0).out();
        for name in ["bundle", "tracing", "statement", "scope"] {
            assert!(checks.contains(&format!("\nok    {name} ")), "{checks}");
        }
    }
    assert_refused(
        user.vmpl(&format!("verify evidence --nonce c0ffef {USUAL}")),
        "statement",
    );
    user.bundle("other", |it| it.environment.push(b"A=1".into()));
    assert_refused(
        verify(&user, &evidence, "--bundle other --root ark.pem"),
        "bundle",
    );
    let unnamed = "--image share/vmpl/enclave.igvm --root ark.pem --launch-only";
    assert_refused(verify(&user, &evidence, unnamed), "nonce");
}

#[test]
fn root_cannot_pose_as_the_program() {
    let user = User::new();
    let guest = Guest::running(&user.manifest);
    let roots = guest.evidence(&bytes());
    let launch = "--image share/vmpl/enclave.igvm --root ark.pem --launch-only";
    verify(&user, &roots, launch).exits(0);
    let own_keys = Keys::new([9; 64], identity(&user.manifest), false);
    for evidence in [
        roots.clone(),
        roots.with_statement(bytes().0),
        signed_by(&own_keys, &guest),
    ] {
        assert_refused(verify(&user, &evidence, USUAL), "statement");
    }
    let from_vmpl1 = Guest::running(&user.manifest).with(VMPL, &[1]);
    assert_refused(
        verify(&user, &signed_by(&guest.keys, &from_vmpl1), USUAL),
        "vmpl",
    );
}

#[test]
fn a_debug_bundle_passes_only_if_it_is_allowed() {
    let user = User::new();
    let guest = Guest::running(&user.bundle("app.bundle", |it| it.is_debug = true));
    let evidence = signed_by(&guest.keys, &guest);
    assert_refused(verify(&user, &evidence, USUAL), "tracing");
    let checks = verify(&user, &evidence, &format!("{USUAL} --allow-debug"))
        .exits(0)
        .out();
    assert!(checks.contains("\nwarn  tracing "), "{checks}");
}

#[test]
fn every_byte_of_the_manifests_layout_counts() {
    let guest = Guest::running(&User::new().manifest);
    let evidence = guest.evidence(&bytes());
    assert_eq!(evidence.service(), Ok(guest.keys.service()));
    // The header, the entry, and the service's version and flags.
    for at in 0..56 {
        let mut changed = evidence.clone();
        changed.manifest[at] ^= 2;
        assert!(changed.service().is_err(), "{at}");
    }
    let mut longer = evidence;
    longer.manifest.push(0);
    assert!(longer.service().is_err());
}

#[test]
fn only_a_file_with_a_statement_has_version_2() {
    let guest = Guest::running(&User::new().manifest);
    for (evidence, version, other) in [
        (guest.evidence(&bytes()), 1, 2),
        (signed_by(&guest.keys, &guest), 2, 1),
    ] {
        let json = evidence.to_json();
        assert_eq!(Evidence::parse(json.as_bytes()), Ok(evidence));
        let [version, other] = [version, other].map(|it| format!("\"version\": {it}"));
        assert!(Evidence::parse(json.replace(&version, &other).as_bytes()).is_err());
    }
}
