//! `vmpl run --on`, up to its turn: what it refuses, and how it waits.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use vmpl_abi::services::EMPTY;
use vmpl_outside::Ending;
use zerocopy::IntoBytes;

use crate::guest::{Guest, MEASUREMENT, Peer, listen, visit};
use crate::user::{User, digest};
use crate::worker::{Client, MACHINE, USUAL, Worker};

const PREAMBLE: usize = 76;

#[test]
fn what_cannot_run_is_refused_before_connecting() {
    let (user, (listener, address)) = (User::new(), listen());
    user.write("bad.toml", "version = 1\n[files]\nread = ['/etc/shadow']");
    user.write("code.toml", "version = 1\n[code]\nexecute_only = 'strict'");
    user.write("log", "the last run's");
    let run = |rest: &str| Client::start(&user, &format!("--on {address} {rest}")).finish();
    for (options, reason) in [
        ("--cpus 2", "--cpus cannot be used with --on"),
        ("--kvm", "--kvm cannot"),
        ("--rootfs .", "--rootfs cannot"),
        ("--share .:scratch", ":scratch cannot"),
        ("--level 3", "--level cannot"),
        ("--probe /bin/true:main", "--probe cannot"),
        ("--guest work", "--guest"),
        ("--keep-fd 77", "not open"),
        ("-p code.toml", "no execute-only code"),
        (
            "-p bad.toml --log log",
            "\"/etc/shadow\" in [files] does not exist",
        ),
        ("--image share/vmpl/vmpl.igvm", "which runs no worker"),
        ("--log owner.key", "it is the key"),
        (
            "--report ark.pem",
            "it is what the worker is checked against",
        ),
    ] {
        run(&format!("{USUAL} {options} -- true")).fails(reason);
    }
    run("-- true").fails("--key");
    run("--key secret --log log -- true").fails("cannot use secret as");
    run(&format!("{USUAL} -- no-such-program")).exits(127);
    run(&format!("{USUAL} -- ./secret")).exits(126);
    for option in ["--root ark.pem", "--key owner.key", "--wait 1"] {
        user.vmpl(&format!("run {option} -- true")).fails("--on");
    }
    listener.set_nonblocking(true).unwrap();
    listener.accept().unwrap_err();
    assert_eq!(fs::read(user.path("log")).unwrap(), b"the last run's");
}

#[test]
fn what_is_no_trusted_worker_gets_only_a_nonce() {
    let user = User::new();
    let plain = Guest {
        services: EMPTY.as_bytes().into(),
        ..Guest::worker(1)
    };
    let stock = Guest::worker(1).with(MEASUREMENT, &digest(false));
    for (guest, options, reason) in [
        (
            Guest::running(&user.manifest),
            USUAL,
            "no worker: it runs the bundle",
        ),
        (plain, USUAL, "it is no worker"),
        (stock, USUAL, "the stock image"),
        (Guest::worker(1), "--key owner.key", "AMD's roots"),
    ] {
        let (listener, address) = listen();
        let client = Client::start(&user, &format!("--on {address} {options} -- true"));
        let mut peer = Peer::accept(&listener);
        guest.attest(&mut peer);
        peer.expect_silence();
        assert_eq!(peer.heard.len(), PREAMBLE);
        client.finish().fails(reason);
    }
}

#[test]
fn the_enclave_of_the_job_is_attested_too() {
    let (user, (listener, address)) = (User::new(), listen());
    let first = std::sync::OnceLock::new();
    let replay =
        move |nonce: &_| Ok(Guest::worker(1).evidence(first.get_or_init(|| Clone::clone(nonce))));
    let listed = user.manifest.owner.into_iter().collect();
    let gate =
        vmpl_remote::gate::Gate::open(listener, listed, 0, MACHINE, Box::new(replay)).unwrap();
    let client = Client::start(&user, &format!("--on {address} {USUAL} -- true"));
    Peer::new(gate.next_turn().unwrap().stream.try_clone().unwrap()).expect_silence();
    client.finish().fails("it is replayed");
}

#[test]
fn a_caller_that_meets_a_worker_is_told() {
    let user = User::new();
    let command = "call --bundle app.bundle --root ark.pem";
    let (ran, ()) = visit(&user, command, |peer| Guest::worker(1).attest(peer));
    ran.fails("it is a worker, for `vmpl run --on`");
}

#[test]
fn a_key_that_is_not_listed_is_shown() {
    let user = User::new();
    let (worker, public) = (
        Worker::start(&user, 0),
        user.vmpl("enclave keygen -o other.key").out(),
    );
    let arguments = format!(
        "--on {} --key other.key --root ark.pem -- true",
        worker.address
    );
    let line = Client::start(&user, &arguments)
        .finish()
        .fails("does not list this key");
    assert!(line.ends_with(&public), "{line}");
}

#[test]
fn a_client_says_where_it_is_in_the_queue_and_can_leave_it() {
    let user = User::new();
    user.write("brief.toml", "version = 1\n[limits]\nwall_time = '3s'");
    let worker = Worker::start(&user, 2);
    let (running, kernel) = (worker.client(&user, "-- true"), worker.next_job());
    let mut first = worker.client(&user, "-- true");
    assert!(first.line().ends_with(": 1 job is ahead\n"));
    let mut second = worker.client(&user, "-p brief.toml -- true");
    assert!(second.line().ends_with(": 2 jobs are ahead\n"));
    worker
        .client(&user, "-- true")
        .finish()
        .fails("its queue is full");

    first.signal(Signal::INT);
    assert_eq!(first.finish().0.status.signal(), Some(libc::SIGINT));
    assert!(second.line().ends_with(": 1 job is ahead\n"));
    let impatient = worker
        .client(&user, "--timeout 3 -- true")
        .finish()
        .exits(124);
    assert!(
        impatient
            .err()
            .ends_with("before the worker took the job\n")
    );

    // The policy's time starts with the job.
    kernel.end(Ending::Exited(7));
    worker.next_job().end(Ending::Exited(0));
    running.finish().exits(7);
    assert!(!second.finish().exits(0).err().contains("ahead"));
}
