//! The kernel enforces `[files]` and `[net]` by itself: the server here would do anything.

use std::fs;

use vmpl_outside::{Grant, Rules};

use crate::prelude::*;

fn files(grants: &[(&str, char)]) -> Rules {
    let grant = |&(path, right): &(&str, char)| Grant {
        made_from: None,
        path: path.into(),
        write: right == 'w',
        execute: right == 'x',
    };
    Rules {
        files: Some(grants.iter().map(grant).collect()),
        ..Rules::default()
    }
}

fn start(rules: Vec<Rules>) -> Enclave {
    let program = vmpl_enclave_host::elf::Program::default().file();
    let mut setup = Setup::default().file("/read/program", &program);
    setup.launch.policy.rules = rules;
    let paths = ["/out/file", "/outer/file", "/read/file"];
    paths
        .iter()
        .fold(setup, |it, path| it.file(path, b"old"))
        .start()
}

fn confined() -> Enclave {
    start(vec![files(&[
        ("/program", 'x'),
        ("/out", 'w'),
        ("/read", 'r'),
    ])])
}

#[test]
fn a_missing_file_is_missing_and_not_denied_however_old_the_names_above_it() {
    let mut enclave = confined();
    enclave.open("/read/file", O_RDONLY).unwrap();
    // So the directory's entry is the older of the two.
    enclave.pass(15_000_000);
    assert_eq!(enclave.open("/read/none", O_RDONLY), Err(ENOENT));
    enclave.pass(15_000_000);
    assert_eq!(enclave.open("/read/none", O_RDONLY), Err(ENOENT));
}

#[test]
fn only_granted_files_can_be_opened() {
    let mut enclave = confined();
    assert!(enclave.open("/out/new", O_CREAT | O_RDWR).is_ok());
    assert!(enclave.open("/read/file", O_RDONLY).is_ok());
    std::os::unix::fs::symlink("../outer/file", enclave.host_path("/out/link")).unwrap();
    enclave.outside().requests.clear();
    for (path, flags) in [
        ("/outer/file", O_RDONLY),
        ("/outer", O_RDONLY),
        ("/out/../outer/file", O_RDONLY),
        ("/out/link", O_RDONLY),
        ("/read/file", O_WRONLY),
        ("/read/file", O_RDONLY | O_TRUNC),
        ("/read/new", O_RDONLY | O_CREAT),
        ("/read", O_RDWR | O_TMPFILE),
        ("/proc/self/fd/3", O_WRONLY),
        ("/tmp/new", O_WRONLY | O_CREAT),
    ] {
        assert_eq!(enclave.open(path, flags), Err(EACCES), "{path} {flags:o}");
    }
    let requests = &enclave.outside().requests;
    assert!(
        !requests.iter().any(|it| it.starts_with("Open")),
        "{requests:?}"
    );
}

#[test]
fn nothing_changes_or_runs_where_only_reading_is_granted() {
    let mut enclave = confined();
    let paths = [
        "/read/file",
        "/read/new",
        "/out/file",
        "/out/new",
        "/read/program",
    ];
    let [old, new, ours, free, program] = paths.map(|it| enclave.text(it));
    for (call, arguments) in [
        (unlink, [old, 0]),
        (truncate, [old, 0]),
        (chmod, [old, 0]),
        (mkdir, [new, 0]),
        (mknod, [new, S_IFIFO.into()]),
        (symlink, [old, new]),
        (link, [ours, new]),
        (link, [old, free]),
        (rename, [old, free]),
        (rename, [ours, old]),
        (execve, [program, 0]),
    ] {
        let result = enclave.call(call, &arguments);
        assert!(matches!(result, Err(EACCES | EXDEV)), "{call}: {result:?}");
    }
    assert_eq!(fs::read(enclave.host_path("/read/file")).unwrap(), b"old");
    assert_eq!(fs::read_dir(enclave.host_path("/read")).unwrap().count(), 2);
    assert_eq!(enclave.call(rename, &[ours, free]), Ok(0));
}

#[test]
fn every_layer_of_rules_must_allow() {
    let image = files(&[("/program", 'x'), ("/out", 'r'), ("/outer", 'w')]);
    let mut enclave = start(vec![files(&[("/", 'x'), ("/out", 'w')]), image]);
    assert!(enclave.open("/out/file", O_RDONLY).is_ok());
    assert_eq!(enclave.open("/out/file", O_WRONLY), Err(EACCES));
    assert_eq!(enclave.open("/outer/file", O_WRONLY), Err(EACCES));
}

#[test]
fn only_listed_ports_are_asked_of_the_server() {
    let mut enclave = start(vec![Rules {
        connect: Some(vec![443..=443]),
        bind: Some(vec![8000..=8001]),
        refuse_udp: true,
        ..Rules::default()
    }]);
    let refused = [
        (connect, 1, 442),
        (connect, 1, 8000),
        (bind, 1, 443),
        (bind, 1, 8002),
        (bind, 1, 0),
    ];
    for (call, kind, port) in refused
        .into_iter()
        .chain([(connect, 2, 443), (bind, 2, 8000)])
    {
        let (fd, address) = enclave.socket(kind, port);
        assert_eq!(
            enclave.call(call, &[fd, address, 16]),
            Err(EACCES),
            "{call} {kind} {port}"
        );
    }
    let (fd, address) = enclave.socket(2, 443);
    assert_eq!(
        enclave.call(sendto, &[fd, address, 1, 0, address, 16]),
        Err(EACCES)
    );
    // It would take a port of Linux's choosing.
    let (fd, _) = enclave.socket(1, 0);
    assert_eq!(enclave.call(listen, &[fd, 1]), Err(EACCES));
    let is_use = |it: &String| it.starts_with("Attach") || it.starts_with("Send");
    assert!(!enclave.outside().requests.iter().any(is_use));

    for (call, port) in [(connect, 443), (bind, 8001)] {
        let (fd, address) = enclave.socket(1, port);
        assert_eq!(enclave.call(call, &[fd, address, 16]), Ok(0));
    }
}

#[test]
fn deny_and_create_hold_in_private_directories_too() {
    let mut rules = files(&[("/program", 'x'), ("/dev/shm", 'w'), ("/tmp/log", 'w')]);
    rules.files.as_mut().unwrap()[2].made_from = Some("/tmp/".len());
    rules.denied = vec![b"/dev/shm/key".into()];
    let mut enclave = start(vec![rules]);
    for (path, is_allowed) in [
        ("/dev/shm/key", false),
        ("/dev/shm/keys", true),
        ("/tmp/log", true),
        ("/tmp/logs", false),
    ] {
        assert_eq!(
            enclave.open(path, O_CREAT | O_RDWR).is_ok(),
            is_allowed,
            "{path}"
        );
    }
}
