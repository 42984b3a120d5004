//! A bundle is all that its manifest says, whatever Linux offers, and only its owner gives it secrets.

use std::fs;
use std::os::unix::fs::symlink;

use vmpl_bundle::Untrusted;
use vmpl_channel::{Answer, Purpose, Receipt, Refusal};
use vmpl_outside::{BUNDLE_PATH, Disclosure, Mount, Recipient};

use crate::prelude::*;

fn whole(it: &mut Enclave, path: &str) -> Result<Vec<u8>, Errno> {
    let fd = it.open(path, O_RDONLY)?;
    it.receive(fd, 4096)
}

fn has_told(it: &Enclave, kind: &str, path: &str) -> bool {
    let notice = format!("{kind}({:?})", path.as_bytes());
    it.outside().requests.iter().any(|it| it.contains(&notice))
}

fn with_secret() -> Bundle {
    let mut bundle = Bundle::default();
    bundle.manifest.secrets = vec!["token".into()];
    bundle
}

#[test]
fn linux_chooses_only_the_variables_that_are_passed() {
    let mut bundle = Bundle::default();
    bundle.manifest.environment = vec![b"FIXED=ours".into()];
    bundle.manifest.pass_env = vec!["PROXY".into(), "SMUGGLER".into()];
    let mut setup = bundle.setup().file("/tmp/planted", b"x");
    let offered = [
        "LD_PRELOAD=x",
        "FIXED=theirs",
        "PROXY_2=x",
        "PROXY=a",
        "PROXY=b",
        "SMUGGLER=\0LD_AUDIT=x",
    ];
    setup.launch.environment = offered.map(Into::into).into();
    setup.launch.arguments.push(b"--evil".into());
    (setup.launch.uid, setup.launch.policy.disclosure) = (0, Disclosure::Everything);
    setup.launch.mounts = vec![Mount {
        path: b"/tmp".into(),
        is_directory: true,
    }];
    let it = &mut setup.start();
    let environment = whole(it, "/proc/self/environ").unwrap();
    assert_eq!(environment, b"FIXED=ours\0PROXY=a\0");
    assert_eq!(whole(it, "/proc/self/cmdline").unwrap(), b"bundled\0");
    assert_eq!(it.call(getuid, &[]), Ok(1000));
    for path in ["/tmp/planted", "/out", "/proc/cpuinfo", BUNDLE_PATH] {
        assert_eq!(it.open(path, O_RDONLY), Err(ENOENT), "{path}");
    }
    // Linux has given no descriptor 2.
    assert_eq!(it.open("/program", O_RDONLY), Ok(5));
    assert!(!it.outside().requests.iter().any(|it| it.contains("Event")));
}

#[test]
fn only_a_debug_bundle_is_traced() {
    let mut bundle = Bundle::default();
    bundle.manifest.is_debug = true;
    let mut setup = bundle.setup();
    setup.launch.policy.disclosure = Disclosure::Everything;
    let it = &mut setup.start();
    it.call(getuid, &[]).unwrap();
    assert!(it.outside().requests.iter().any(|it| it.contains("Event")));
}

#[test]
fn only_listed_signals_arrive() {
    let mut bundle = Bundle::default();
    bundle.manifest.signals = 1 << (SIGTERM - 1);
    let it = &mut bundle.setup().start();
    for (signal, ending) in [(SIGHUP, None), (SIGTERM, Some(Ending::Signaled(15)))] {
        let (number, to) = (signal as u8, Recipient::FirstProcess);
        it.outside().server.tell(Event::Signal { number, to });
        it.poll();
        assert_eq!(it.ending(), ending);
    }
}

#[test]
fn trusted_files_cannot_be_changed_by_the_program() {
    let it = &mut Bundle::default().file("/app/a", b"text").setup().start();
    assert_eq!(whole(it, "a").unwrap(), b"text");
    assert_eq!(it.open("a", O_WRONLY), Err(EACCES));
    assert_eq!(it.open("a", O_RDONLY | O_TRUNC), Err(EACCES));
    assert_eq!(it.open("b", O_WRONLY | O_CREAT), Err(EACCES));
    let path = it.text("a");
    assert_eq!(it.call(chmod, &[path, 0o777]), Err(EPERM));
    assert_eq!(it.call(unlink, &[path]), Err(EBUSY));
}

#[test]
fn a_large_file_is_checked_as_it_is_read_and_one_changed_byte_ends_the_enclave() {
    const SIZE: usize = 9 << 20;
    let model = Vec::from_iter((0..SIZE).map(|it| (it % 251) as u8));
    let bundle = Bundle::default().file("/model", &model);
    let head = bundle.setup().launch.bundle.unwrap().len();
    let (offset, contents) = (5 << 20, head + 289 * 32);
    let flip = |at: usize| move |it: &mut Vec<u8>| it[at] ^= 1;
    type Change<'a> = &'a dyn Fn(&mut Vec<u8>);
    let changes: [Change; 4] = [
        &flip(contents + offset + 9),
        // The chunk's hash, with the chunk to match.
        &|it| {
            it[contents + offset] ^= 1;
            let hash = vmpl_crypto::sha256(&it[contents + offset..][..32 << 10]);
            it[head + (offset >> 15) * 32..][..32].copy_from_slice(&hash);
        },
        &|it| it.copy_within(contents..contents + (32 << 10), contents + offset),
        &|it| it.truncate(contents + offset),
    ];
    for change in changes {
        let it = &mut bundle.setup().start();
        let (fd, into) = (it.open("/model", O_RDONLY).unwrap(), it.map(1));
        assert!(it.outside().calls < 10);
        let mut bytes = fs::read(it.host_path(BUNDLE_PATH)).unwrap();
        change(&mut bytes);
        fs::write(it.host_path(BUNDLE_PATH), bytes).unwrap();
        assert_eq!(it.call(pread64, &[fd, into, 100, 70_000]), Ok(100));
        assert_eq!(it.read(into, 100).unwrap(), model[70_000..][..100]);
        it.enter(pread64, &[fd, into, 100, offset as u64]);
        assert_eq!(it.ending(), Some(Ending::NotLoaded));
        assert!(has_told(it, "Changed", "/model"));
    }
}

#[test]
fn a_changed_small_file_is_found_before_any_secret_is_asked_for() {
    let setup = with_secret().file("/z", b"text").setup();
    let mut bytes = fs::read(setup.host_path(BUNDLE_PATH)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    let it = &setup.file(BUNDLE_PATH, &bytes).start();
    assert_eq!(it.ending(), Some(Ending::NotLoaded));
    assert!(
        !it.outside()
            .requests
            .iter()
            .any(|it| it.contains("Attested"))
    );
}

#[test]
fn a_link_of_the_outsides_stays_in_its_mount() {
    let mut bundle = with_secret();
    let untrusted = |path: &str| Untrusted {
        path: path.into(),
        from: b"x".into(),
    };
    bundle.manifest.untrusted = vec![untrusted("/out"), untrusted("/other")];
    let setup = bundle.setup().file("/out/a", b"a").file("/other/b", b"b");
    let it = &mut setup.start();
    it.provision(&[b"secret"]);
    let targets = [
        ("a", Ok(b"a".to_vec())),
        ("/out/a", Ok(b"a".to_vec())),
        ("/run/secrets/token", Err(EXDEV)),
        ("../run/secrets/token", Err(EXDEV)),
        ("/run/secrets", Err(EXDEV)),
        ("/program", Err(EXDEV)),
        ("/dev/attestation", Err(EXDEV)),
        ("/other/b", Err(EXDEV)),
        ("/other/new", Err(EXDEV)),
    ];
    for (number, (target, expected)) in targets.into_iter().enumerate() {
        let name = format!("/out/{number}");
        symlink(target, it.host_path(&name)).unwrap();
        assert_eq!(whole(it, &name), expected, "{target}");
        // Or `realpath` would lead where the kernel does not.
        let (path, into) = (it.text(&name), it.map(1));
        let text = it.call(readlink, &[path, into, 100]);
        assert_eq!(text, if target == "a" { Ok(1) } else { Err(EXDEV) });
    }
    let path = it.text("/out/a");
    assert_eq!(it.call(execve, &[path, 0, 0]), Err(EACCES));
}

#[test]
fn missed_paths_are_named_until_a_secret_is_read() {
    let it = &mut with_secret().setup().start();
    it.provision(&[b"secret"]);
    for path in ["/etc/ssl/cert.pem", "/tmp/private"] {
        assert_eq!(it.open(path, O_RDONLY), Err(ENOENT));
    }
    assert_eq!(whole(it, "/run/secrets/token").unwrap(), b"secret");
    assert_eq!(it.open("/secret", O_RDONLY), Err(ENOENT));
    let told = ["/etc/ssl/cert.pem", "/tmp/private", "/secret"].map(|p| has_told(it, "Missed", p));
    assert_eq!(told, [true, false, false]);
}

#[test]
fn the_program_starts_with_its_owners_secrets_and_gets_no_others() {
    let it = &mut with_secret().setup().start();
    let refusal = |it: &mut Enclave, purpose, key| match it.visit(purpose, key).answer(it) {
        Some(Answer::Refused(why)) => why,
        other => panic!("{other:?}"),
    };
    assert_eq!(refusal(it, Purpose::Provision, [9; 32]), Refusal::NotOwner);
    assert_eq!(refusal(it, Purpose::Sealed, [9; 32]), Refusal::NotSealed);
    assert_ne!(it.next, Next::Run);

    let secret = vec![b's'; 200_000];
    assert_eq!(it.provision(&[&secret]).0, Receipt::Accepted);
    assert_eq!(whole(it, "/run/secrets/token").unwrap(), secret[..4096]);
    let again = refusal(it, Purpose::Provision, Bundle::OWNER);
    assert_eq!(again, Refusal::HasSecrets);
}

#[test]
fn a_replayed_provisioning_starts_nothing() {
    let mut bundle = with_secret();
    bundle.manifest.encrypted = vec![crate::encrypted::data("token")];
    let it = &mut bundle.setup().start();
    let (receipt, recorded) = it.provision(&[b"short"]);
    assert_eq!(receipt, Receipt::ShortKey("token".into()));
    let before = it.outside().requests.len();
    let mut replay = it.connect();
    replay.write(it, &recorded);
    assert!(replay.is_closed(it));
    // It has had the second message, and no receipt.
    let requests = it.outside().requests.split_off(before);
    let writes = requests.iter().filter(|it| it.starts_with("Write"));
    assert_eq!(writes.count(), 1);
}

#[test]
fn silent_and_babbling_visitors_are_dropped() {
    let it = &mut with_secret().setup().start();
    let (mut silent, mut babbling) = (it.connect(), it.connect());
    babbling.write(it, b"GET / HTTP/1.1\r\n\r\n");
    assert!(babbling.is_closed(it) && !silent.is_closed(it));
    it.pass(31_000_000_000);
    assert!(silent.is_closed(it));
    let crowd = Vec::from_iter((0..100).map(|_| it.connect()));
    assert_eq!(it.provision(&[b"secret"]).0, Receipt::Accepted);
    drop(crowd);
}
