//! Promise 10: a secret reaches only the bundle that its owner named.
//!
//! `host/cli/tests/visits` has the refusals that need forged evidence.

use std::io::{Read, Write};
use std::net::TcpStream;

use vmpl_tests::{Test, Trial, trials};

use super::relay::{relay, replay};
use super::{KEY, Listening, ROOT, build, secret};
use crate::boot::assert_message;
use crate::host_shell::{read, sh};

pub fn trials() -> Vec<Trial> {
    trials![
        five_commands_give_a_python_script_its_secret,
        a_secret_is_sent_to_nothing_but_the_named_bundle,
        a_debug_bundle_gets_no_secret_unless_its_owner_insists,
        a_programs_evidence_passes_only_for_its_bundle_and_bytes;
        long:
        old_firmware_gets_no_secret,
    ]
}

fn five_commands_give_a_python_script_its_secret(t: &Test) {
    t.write(
        "app.py",
        "import hashlib, sqlite3\n\
         token = open('/run/secrets/token', 'rb').read()\n\
         print(hashlib.sha256(token).hexdigest(), sqlite3.connect(':memory:').execute('select 1').fetchall())",
    );
    t.write("token", "abc");
    let script = "vmpl enclave keygen -o owner.key
        vmpl enclave learn -o app.toml --secret token --timeout 200 -- python3 app.py
        vmpl enclave build app.toml -o app.bundle
        mkdir elsewhere; cp app.toml app.py elsewhere; vmpl enclave build elsewhere/app.toml -o same.bundle
        cmp app.bundle same.bundle";
    sh(t, script).exits(0);
    let enclave = Listening::start(t, "run app.bundle");
    let options = "--bundle app.bundle --key owner.key --secret token=token";
    let line = format!(
        "vmpl enclave provision {} {ROOT} {options}",
        enclave.address
    );
    sh(t, &line).expect_success();
    let (out, err) = enclave.exits(0);
    let hash = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(out, format!("{hash} [(1,)]\n"));
    assert!(!err.contains("trusted"), "{err}");
}

/// A bundle that prints its secret.
fn printer(secret: &str) -> String {
    format!(
        "command = ['cat', '/run/secrets/key']\ntrusted = ['note']\nenv = {{ A = 'a' }}\n{secret}"
    )
}

/// The client sends its nonce, and may start a handshake. The rest would be the secrets.
const PREAMBLE_AND_GREETING: usize = 200;

#[track_caller]
fn assert_refused(t: &Test, address: &str, options: &str, reason: &str) {
    let (through, recording) = relay(address, |_, _| ());
    let line = format!("vmpl enclave provision {through} --secret key=key {options}");
    assert_message(sh(t, &line), 125, reason);
    assert!(recording.join().unwrap()[0].len() < PREAMBLE_AND_GREETING);
}

fn a_secret_is_sent_to_nothing_but_the_named_bundle(t: &Test) {
    let lines = printer(&secret(t));
    t.write("note", "a");
    let identity = build(t, "app", &lines);
    build(t, "argument", &lines.replace("'cat', ", "'cat', '-u', "));
    build(t, "variable", &lines.replace("'a'", "'b'"));
    t.write("note", "b");
    build(t, "byte", &lines);
    sh(t, "vmpl enclave keygen -o other.key").exits(0);

    let enclave = Listening::start(t, "run app.bundle");
    let (at, ours) = (&enclave.address, format!("{ROOT} --key owner.key --bundle"));
    for name in ["argument", "variable", "byte"] {
        assert_refused(t, at, &format!("{ours} {name}.bundle"), &identity);
    }
    let other = format!("{ROOT} --key other.key --identity {identity}");
    assert_refused(t, at, &other, "owner");
    let stock = t.dist().join("share/vmpl/vmpl.igvm");
    let line =
        format!("vmpl enclave provision {at} --secret key=key {ours} app.bundle --image {stock:?}");
    assert_message(sh(t, &line), 125, "stock image");
    assert_refused(t, at, "--key owner.key --bundle app.bundle", "add --root");

    // The answer to a greeting comes last, and that of a refusal is the shortest.
    let provision = |at: &str| {
        sh(
            t,
            &format!("vmpl enclave provision {at} --secret key=key {ours} app.bundle"),
        )
    };
    let (through, recording) = relay(at, |_, _| ());
    sh(
        t,
        &format!("vmpl enclave provision {through} --secret key=key {other}"),
    )
    .exits(125);
    let [sent, answered] = recording.join().unwrap();
    let in_the_key = answered.len() - 40;
    let (through, recording) = relay(at, move |at, byte| *byte ^= u8::from(at == in_the_key));
    assert_message(provision(&through), 125, "in the middle");
    assert!(recording.join().unwrap()[0].len() < PREAMBLE_AND_GREETING);

    let (fake, heard) = replay(answered.clone());
    assert_message(provision(&fake), 125, "replay");
    assert!(heard.join().unwrap().len() < sent.len());
    // Nor does the enclave answer a greeting alike twice.
    let (mut again, mut second) = (TcpStream::connect(at).unwrap(), Vec::new());
    again.write_all(&sent).unwrap();
    again.read_to_end(&mut second).unwrap();
    assert_eq!(second.len(), answered.len());
    assert_ne!(second[in_the_key..], answered[in_the_key..]);

    assert_eq!(read(t, "out"), "");
    let (through, recording) = relay(at, |_, _| ());
    provision(&through).expect_success();
    let sent = &recording.join().unwrap()[0];
    assert!(sent.len() > PREAMBLE_AND_GREETING);
    assert!(!sent.windows(KEY.len()).any(|it| it == KEY.as_bytes()));
    assert_eq!(enclave.exits(0).0, KEY);
}

fn a_debug_bundle_gets_no_secret_unless_its_owner_insists(t: &Test) {
    t.write("note", "a");
    build(t, "app", &printer(&secret(t)));
    sh(t, "vmpl enclave build app.toml -o debug.bundle --debug").exits(0);
    let enclave = Listening::start(t, "run debug.bundle --trace=trace");
    let (at, ours) = (&enclave.address, format!("{ROOT} --key owner.key --bundle"));
    assert_refused(t, at, &format!("{ours} app.bundle"), "debug");
    let line = format!("vmpl enclave provision {at} --secret key=key {ours} debug.bundle");
    assert_message(sh(t, &line), 125, "--allow-debug");
    sh(t, &format!("{line} --allow-debug")).expect_success();
    enclave.exits(0);
    assert!(read(t, "trace").contains("/run/secrets/key"));
}

fn old_firmware_gets_no_secret(t: &Test) {
    t.write("note", "a");
    build(t, "app", &printer(&secret(t)));
    // The first report makes the chip.
    sh(
        t,
        "vmpl boot --timeout 200 -- vmpl attest --nonce 00 -o /dev/null",
    )
    .exits(0);
    t.write("state/vmpl/test-chip/firmware", "old");
    let enclave = Listening::start(t, "run app.bundle");
    let options = format!("{ROOT} --key owner.key --bundle app.bundle");
    assert_refused(t, &enclave.address, &options, "is below");
}

fn a_programs_evidence_passes_only_for_its_bundle_and_bytes(t: &Test) {
    let lines = "command = ['sh', '-c', 'printf ab >/dev/attestation; cat /dev/attestation']\n\
                 trusted = ['/bin/cat']\n";
    build(t, "app", lines);
    build(t, "other", &lines.replace("ab", "ac"));
    // Root can have the monitor attest the same bytes, with the bundle in its manifest.
    let script = "vmpl enclave run app.bundle >program; vmpl attest --nonce 6162 -o linux";
    t.boot(&["--enclave"]).sh(script).exits(0);
    let verify = |file, bundle, nonce| {
        let root = t.chip().join("ark.pem");
        let options = format!(
            "--bundle {bundle}.bundle --nonce {nonce} --root {}",
            root.display()
        );
        sh(t, &format!("vmpl verify {file} {options}"))
    };
    verify("program", "app", "6162").exits(0);
    assert_message_ends(verify("program", "app", "6163"), "statement");
    assert_message_ends(verify("program", "other", "6162"), "bundle");
    assert_message_ends(verify("linux", "app", "6162"), "statement");
}

#[track_caller]
fn assert_message_ends(output: vmpl_tests::Output, check: &str) {
    let err = output.exits(1).err();
    assert!(err.ends_with(&format!(" {check}\n")), "{err}");
}
