//! `vmpl enclave run` and `serve`, as their operator meets them.

use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use vmpl_tests::{Test, Trial, trials, wait_until};

use super::{KEY, Listening, secret};
use crate::boot::assert_message;
use crate::host_shell::{read, sh};

pub fn trials() -> Vec<Trial> {
    trials![
        what_cannot_work_is_refused_before_the_boot,
        a_bundle_gets_its_directories_and_variables_and_no_more,
        secrets_arrive_past_silent_visitors_and_a_listed_signal_after_them,
        a_service_names_its_port_and_ends_as_a_process_does,
        a_guest_runs_one_bundle_and_its_sandboxes_get_no_evidence,
        an_image_with_a_policy_runs_no_bundle,
    ]
}

const SEALED: &str = "[enclave.sealed]\nrequest = '1KiB'\nreply = '1KiB'\ntime = '5s'\n\
                      quantum = '10ms'\nclients = 2\nmemory = '8MiB'";

/// Makes `NAME.bundle`, in which `sh` runs `script`. `more` follows in `[enclave]`.
#[track_caller]
fn build(t: &Test, name: &str, script: &str, more: &str) {
    let lines = format!(
        "command = ['/bin/sh', '-c', '''{script}''']\ntrusted = ['/bin/cat', '/bin/mkdir']\n{more}"
    );
    super::build(t, name, &lines);
}

fn what_cannot_work_is_refused_before_the_boot(t: &Test) {
    let out = |from| format!("untrusted = [{{ path = '/out', from = '{from}' }}]\n");
    let secret = secret(t);
    let encrypted = "encrypted = [{ path = '/data', from = 'data', key = 'key' }]";
    build(t, "plain", ":", &out("out"));
    build(t, "sealed", ":", SEALED);
    build(t, "secret", ":", &(secret.clone() + &out("out")));
    build(t, "data", ":", &(secret + encrypted));
    build(t, "away", ":", &out("../away"));
    build(t, "hooks", ":", &out(".git/hooks"));
    sh(
        t,
        "mkdir data; echo >data/plain; head -c 99 plain.bundle >cut.bundle",
    )
    .exits(0);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = format!("run secret.bundle --listen {}", taken.local_addr().unwrap());
    for (line, reason) in [
        ("run sealed.bundle", "`vmpl enclave serve sealed.bundle"),
        (
            "serve plain.bundle --listen 0",
            "`vmpl enclave run plain.bundle",
        ),
        ("serve sealed.bundle", "needs --listen"),
        ("run secret.bundle", "needs --listen"),
        ("run plain.bundle --share .:ro", "not to be changed"),
        (&taken, "Address already in use"),
        ("run plain.bundle --trace", "--debug"),
        ("run plain.bundle --log log", "--debug"),
        ("run plain.bundle --audit", "--audit would lift"),
        ("run plain.bundle --env A=1", "pass_env lacks"),
        ("run plain.bundle --guest g", "only enclave"),
        ("run plain.bundle --rootfs .", "its own files"),
        ("run plain.bundle --report plain.bundle", "the bundle"),
        ("run away.bundle", "outside the working directory"),
        ("run hooks.bundle", "git would run"),
        ("run data.bundle --listen 0", "`vmpl enclave encrypt`"),
        ("run cut.bundle", "cut short"),
        ("run app.toml", "not a bundle"),
    ] {
        // With that emulator, a boot would fail for another reason.
        let output = sh(t, &format!("vmpl enclave {line} --qemu /bin/false"));
        assert_message(output, 125, reason);
    }
    assert!(!t.dir().join("out").exists());
}

fn a_bundle_gets_its_directories_and_variables_and_no_more(t: &Test) {
    let script = r#"cat >/var/out/copy; echo "$A $B ${C-none} ${D-none}"
        mkdir /var/out/.git || echo guarded; cat model nowhere; test -e /var/out/../../etc || exit 3"#;
    let more = "pass_env = ['A', 'B', 'D']\nuntrusted = [{ path = '/var/out', from = 'new/out' }]";
    build(t, "app", script, more);
    let output = sh(
        t,
        "mkdir work; cd work; git init -q; echo >model
        echo input | A=a B=b C=c D=d vmpl enclave run ../app.bundle --env A --env B=given --report report --timeout 200",
    );
    let output = output.exits(3);
    assert_eq!(output.out(), "a given none none\nguarded\n");
    assert_eq!(read(t, "work/new/out/copy"), "input\n");
    assert!(read(t, "work/report").contains("\"status\":3"));
    let err = output.err();
    let advice = err.lines().find(|it| it.ends_with("`trusted`")).unwrap();
    assert!(
        advice.contains("model") && !advice.contains("nowhere"),
        "{err}"
    );
}

fn secrets_arrive_past_silent_visitors_and_a_listed_signal_after_them(t: &Test) {
    let script = "trap \"exit 7\" TERM; cat /run/secrets/key >/data/copy; cat /data/copy
        echo x >/dev/attestation; echo; echo ready; while :; do :; done";
    let more = "signals = ['SIGTERM']\nencrypted = [{ path = '/data', from = 'data', key = 'key' }]\n[net]";
    build(t, "app", script, &(secret(t) + more));
    let enclave = Listening::start(t, "run app.bundle");
    let _silent = Vec::from_iter((0..70).map(|_| TcpStream::connect(&enclave.address).unwrap()));
    enclave.provision();
    wait_until("the program is ready", || read(t, "out").contains("ready"));
    enclave.process.signal(Signal::TERM);
    let (out, err) = enclave.exits(7);
    assert_eq!(out, format!("{KEY}\nready\n"));
    assert!(err.contains("the secrets are in"));
    assert!(t.dir().join("data/store").exists());
}

fn a_service_names_its_port_and_ends_as_a_process_does(t: &Test) {
    build(t, "app", "read name; echo hello $name", SEALED);
    let service = Listening::start(t, "serve app.bundle --report report");
    assert_eq!(service.call("you\n").expect_success(), "hello you\n");
    service.process.signal(Signal::TERM);
    let err = service.exits(143).1;
    assert!(
        err.contains(": 2 clients at once; ") && err.contains(" shared, 8 MiB for each"),
        "{err}"
    );
    assert!(read(t, "report").contains("\"cause\":\"signal\""));
}

fn a_guest_runs_one_bundle_and_its_sandboxes_get_no_evidence(t: &Test) {
    let script = "exec 3<>/dev/attestation; echo x >&3; cat <&3 >/out/evidence";
    build(
        t,
        "app",
        script,
        "untrusted = [{ path = '/out', from = 'out' }]",
    );
    let guest = t.boot(&["--enclave"]);
    guest.sh("vmpl enclave run app.bundle").exits(0);
    assert!(read(t, "out/evidence").contains("\"statement\""));
    for line in ["enclave run app.bundle", "run --enclave true"] {
        assert_message(guest.sh(format!("vmpl {line}")), 125, "one bundle, once");
    }
    let attest = guest.sh("vmpl run vmpl attest --nonce 00 -o evidence");
    assert!(attest.exits(125).err().contains("only root can attest"));
}

fn an_image_with_a_policy_runs_no_bundle(t: &Test) {
    build(t, "app", "echo ran", "");
    t.write("image.toml", "version = 1\n[syscalls]\ndefault = 'allow'\n");
    sh(
        t,
        "vmpl image build --enclave --policy image.toml -o own.igvm",
    )
    .exits(0);
    let output = sh(
        t,
        "vmpl enclave run app.bundle --image own.igvm --timeout 200",
    );
    assert_message(output, 125, "cannot bind a bundle");
}
