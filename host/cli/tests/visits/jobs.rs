//! `vmpl run --on`, from its turn on: what it shows a worker, and how it ends.

use std::fs;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::process::Signal;
use vmpl_outside::{Ending, Event, OpenFlags, Recipient, Report, Request, Usage};

use crate::user::User;
use crate::worker::Worker;

#[test]
fn the_program_sees_a_guest_and_neither_the_key_nor_this_machine() {
    let user = User::new();
    std::fs::hard_link(user.path("owner.key"), user.path("twin")).unwrap();
    user.write("p.toml", "version = 1\n[limits]\nmemory = '64M'");
    std::os::unix::fs::symlink("owner.key", user.path("alias")).unwrap();
    let worker = Worker::start(&user, 0);
    let client = worker.client(&user, "-p p.toml --log log --env A=b -- true");
    let mut kernel = worker.next_job();
    assert_eq!(kernel.launch.memory, 64 << 20);
    assert!(kernel.launch.environment.contains(&b"A=b".into()));
    let environment = String::from_utf8(kernel.launch.environment.join(&0)).unwrap();
    assert!(!environment.contains("XDG_STATE_HOME"));

    assert_eq!(
        kernel.read("/sys/devices/system/cpu/online").unwrap(),
        "0-2\n"
    );
    assert_eq!(kernel.read("/etc/hostname").unwrap(), "vmpl\n");
    assert!(kernel.read("/proc/meminfo").unwrap().contains(" 65536 kB"));
    for path in ["owner.key", "/etc/shadow", "/proc/1/status", "/dev/tty"] {
        assert_eq!(kernel.read(path), Err(libc::ENOENT), "{path}");
    }
    kernel.read("alias").unwrap_err();
    assert_eq!(kernel.read("twin"), Err(libc::EACCES));
    assert_eq!(kernel.write("owner.key", "changed"), Err(libc::EACCES));
    for path in [
        "ark.pem",
        "p.toml",
        "log",
        "share/vmpl/enclave.igvm",
        "/etc/new",
    ] {
        assert_eq!(kernel.write(path, "changed"), Err(libc::EROFS), "{path}");
    }
    let home = environment
        .split('\0')
        .find_map(|it| it.strip_prefix("HOME="))
        .unwrap();
    for path in [
        &format!("{home}/result"),
        &format!("{home}/.cache"),
        "/var/tmp/scrap",
        "out",
    ] {
        kernel.write(path, "made").unwrap();
    }
    kernel.end(Ending::Exited(0));
    let said = client.finish().exits(0).err();
    let (_, kept) = said
        .split_once("/result outside the shares; it is kept as ")
        .expect(&said);
    assert_eq!(fs::read(kept.trim_end()).unwrap(), b"made");
    assert_eq!(fs::read(user.path("out")).unwrap(), b"made");
}

#[test]
fn a_policy_is_resolved_by_what_the_program_sees() {
    let user = User::new();
    let lists = "read = ['/etc/mtab', '/dev/zero', '?/etc/shadow'], write = ['/var/run', '/tmp']";
    user.write("p.toml", format!("version = 1\nfiles = {{ {lists} }}"));
    let worker = Worker::start(&user, 0);
    let (client, mut kernel) = (
        worker.client(&user, "-p p.toml -- /bin/true"),
        worker.next_job(),
    );
    let grants = kernel.launch.policy.rules[0].files.iter().flatten();
    let paths = Vec::from_iter(grants.map(|it| str::from_utf8(&it.path).unwrap()));
    assert_eq!(
        paths[..4],
        ["/proc/100/mounts", "/dev/zero", "/run", "/tmp"]
    );
    // The server holds a worker to it that does not hold itself.
    assert_eq!(kernel.read("secret"), Err(libc::EACCES));
    kernel.end(Ending::Exited(0));
    client.finish().exits(0);
}

#[test]
fn the_server_is_confined_has_forgotten_the_key_and_dies_with_the_supervisor() {
    let user = User::new();
    let worker = Worker::start(&user, 0);
    let (client, kernel) = (
        worker.client(&user, "--log log -- true 9<secret"),
        worker.next_job(),
    );
    let server = client.server();
    for entry in fs::read_dir(format!("{server}/fd")).unwrap() {
        let file = entry.unwrap().path().read_link().unwrap_or_default();
        assert!(!file.ends_with("secret") && !file.ends_with("log"));
    }
    let key = fs::read_to_string(user.path("owner.key")).unwrap();
    let digits = key.split_whitespace().last().unwrap();
    let bytes = hex::decode(digits).unwrap();
    // A clamped copy differs at both ends, and a freed block at its start.
    let parts = [&bytes[1..16], &bytes[16..31], &digits.as_bytes()[32..]];
    let memory = fs::File::open(format!("{server}/mem")).unwrap();
    let maps = fs::read_to_string(format!("{server}/maps")).unwrap();
    let mut has_found_address = false;
    for line in maps.lines().filter(|it| it.contains(" rw")) {
        let mut ends = line
            .split(['-', ' '])
            .map(|it| u64::from_str_radix(it, 16).unwrap());
        let (start, end) = (ends.next().unwrap(), ends.next().unwrap());
        let mut contents = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut contents, start).unwrap();
        let has = |part: &&[u8]| contents.windows(part.len()).any(|it| it == *part);
        assert!(!parts.iter().any(has), "{line}");
        has_found_address |= has(&worker.address.to_string().as_bytes());
    }
    assert!(has_found_address);
    client.signal(Signal::KILL);
    kernel.stall();
    assert_eq!(client.finish().0.status.signal(), Some(libc::SIGKILL));
}

#[test]
fn a_signal_reaches_the_program() {
    let user = User::new();
    let worker = Worker::start(&user, 0);
    let (client, mut kernel) = (worker.client(&user, "-- true"), worker.next_job());
    client.signal(Signal::TERM);
    let (number, to) = (libc::SIGTERM as u8, Recipient::FirstProcess);
    let has_come = |_| {
        std::thread::sleep(Duration::from_millis(20));
        kernel.call(Request::Poll, &[]).0.unwrap();
        kernel.events.contains(&Event::Signal { number, to })
    };
    assert!((0..1000).any(has_come));
    kernel.end(Ending::Signaled(number));
    client.finish().exits(143);
}

#[test]
fn each_limit_ends_the_run_with_its_status() {
    let user = User::new();
    let worker = Worker::start(&user, 0);
    let usage = Usage {
        cpu_nanoseconds: 1_500_000_000,
        peak_memory: 4096,
    };
    for (limit, status, reported) in [
        ("wall_time = '1s'", 124, r#""cause":"time""#),
        (
            "cpu_time = '1s'",
            152,
            r#""cpu_seconds":1.5,"peak_memory_bytes":4096"#,
        ),
        ("disk = '1M'", 153, r#""cause":"disk""#),
    ] {
        user.write("p.toml", format!("version = 1\n[limits]\n{limit}"));
        let client = worker.client(&user, "-p p.toml --report report -- true");
        let mut kernel = worker.next_job();
        if status == 153 {
            let (handle, _) = kernel
                .open("big", OpenFlags::WRITE | OpenFlags::CREATE)
                .unwrap();
            (0..16).for_each(|_| kernel.write_to(handle, &"x".repeat(66_000)));
        } else {
            kernel.post(Request::Report(Report::Usage(usage)), &[]);
        }
        kernel.stall();
        client.finish().exits(status);
        let report = fs::read_to_string(user.path("report")).unwrap();
        assert!(report.contains(reported), "{report}");
    }
}

#[test]
fn a_key_that_is_one_of_the_streams_is_refused() {
    let user = User::new();
    let client = Worker::start(&user, 0).client(&user, "-- true <owner.key");
    assert!(
        client
            .finish()
            .exits(125)
            .err()
            .contains("the key is open as descriptor 0")
    );
}
