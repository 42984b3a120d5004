//! `vmpl boot`: what the guest sees, and that a command in it behaves as a local one.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use rustix::process::{self, Pid, Signal};
pub use vmpl_tests::EMULATED;
use vmpl_tests::{Counters, Output, Test, Trial, amount, trials, wait_until};

use crate::processes::{Pty, Running, descendants, is_alive};

pub fn trials() -> Vec<Trial> {
    trials![
        the_guest_has_what_programs_need_and_no_more,
        streams_environment_and_status_are_the_commands_own,
        shares_hold_against_root_and_writes_arrive,
        a_terminal_works_as_a_local_one,
        two_guests_end_by_signal_and_leave_nothing,
        a_pipeline_keeps_the_terminal_and_ctrl_c_ends_a_hung_guest,
        a_program_that_cannot_start_is_explained,
        a_panic_is_one_message,
        a_bad_image_is_one_message,
        bad_usage_is_one_message;
        long:
        the_time_limit_ends_a_command_and_restores_the_terminal,
        a_file_that_is_no_program_is_explained,
        a_caller_need_not_be_root,
    ]
}

fn boot_sh(t: &Test, options: &[&str], script: &str) -> Command {
    let mut command = t.vmpl_command();
    command.arg("boot").args(options);
    command.args(["--", "sh", "-ec", script]);
    command
}

/// Without the line that comes when the command starts.
#[track_caller]
pub fn after_start(mut output: Output) -> Output {
    assert!(output.err().starts_with(EMULATED), "{output:?}");
    output.stderr.drain(..EMULATED.len());
    output
}

#[track_caller]
pub fn assert_message(output: Output, status: i32, part: &str) {
    let output = output.exits(status);
    let text = output.err();
    let is_one_line = text.starts_with("vmpl: ") && text.lines().count() == 1;
    let is_right = is_one_line && text.contains(part) && output.stdout.is_empty();
    assert!(is_right, "expected one line with {part:?}: {output:?}");
}

fn the_guest_has_what_programs_need_and_no_more(t: &Test) {
    let sh = |script: &str| t.sh(script).expect_success();
    assert_eq!(sh("id -un; nproc; ls /sys/class/net"), "root\n2\nlo\n");
    assert_eq!(
        sh("stat -fc %T /tmp /proc /sys /sys/fs/cgroup /dev/pts /dev/shm /dev/mqueue"),
        "tmpfs\nproc\nsysfs\ncgroup2fs\ndevpts\ntmpfs\nmqueue\n"
    );
    assert_eq!(sh("stat -c %a /dev/vmpl"), "666\n");
    assert_eq!(sh("command -v vmpl"), "/run/vmpl/bin/vmpl\n");
    assert!(
        sh("LD_PRELOAD=libvmpl.so LD_TRACE_LOADED_OBJECTS=1 /bin/true").contains("/run/vmpl/lib/")
    );
    // awk is reached through /etc/alternatives.
    assert_eq!(sh("awk 'BEGIN { print 6 * 7 }'"), "42\n");
    sh(r#"python3 -c 'import socket as s
server = s.create_server(("localhost", 0))
s.create_connection(server.getsockname())'"#);

    let outside = tempfile::NamedTempFile::new().unwrap();
    for path in [outside.path(), t.dist(), Path::new("/etc/shadow")] {
        t.sh(format!("test -e '{}'", path.display())).exits(1);
    }
    let refused = t.sh("touch /etc/new").exits(1);
    assert!(refused.err().contains("Read-only"), "{refused:?}");
}

fn streams_environment_and_status_are_the_commands_own(t: &Test) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    thread::spawn(move || server.accept().unwrap().0.write_all(b"from the host\n"));
    let script = format!(
        r#"tee /dev/stderr
        echo "$LC_PAPER,$PASSED,$SET,${{SECRET-unset}},$(nproc)" > seen
        bash -c 'cat < /dev/tcp/10.0.2.2/{port}' >> seen
        echo '<4>a late line' > /dev/kmsg
        sleep 1000 &
        exit 7"#
    );
    let options = format!(
        "--net-open {port} --cpus 1 --env PASSED --env SET=a=b --counters a,b.json --console log"
    );
    let mut command = boot_sh(t, &options.split(' ').collect::<Vec<_>>(), &script);
    command.envs([("LC_PAPER", "C"), ("PASSED", "yes"), ("SECRET", "leaked")]);
    let input: Vec<u8> = (0..=255)
        .chain([0])
        .cycle()
        .take(amount(1, 3) << 20)
        .collect();
    let output = t.run(&mut command, &input).exits(7);
    assert!(output.stdout == input && output.stderr == [EMULATED.as_bytes(), &input].concat());

    let read = |name| fs::read_to_string(t.dir().join(name)).unwrap();
    assert_eq!(read("seen"), "C,yes,a=b,unset,1\nfrom the host\n");
    let log = read("log");
    assert!(log.contains("Linux version") && log.contains("a late line"));
    assert!(Counters::read(t.dir().join("a,b.json")).entries[1] > 0);
}

/// Tries every way that root has to write to `inner` and to `$OUTER`.
const BREAK_READ_ONLY: &str = r#"
    refused() { touch "$1/new" 2>&1 | grep -c 'Read-only file system'; }
    for directory in "$OUTER" inner; do
        mount -o remount,rw "$directory"
        refused "$directory"
    done
    umount inner
    refused inner
    "#;

fn shares_hold_against_root_and_writes_arrive(t: &Test) {
    let [outer, writable] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fs::write(outer.path().join("given"), "given\n").unwrap();
    fs::create_dir(t.dir().join("inner")).unwrap();
    fs::create_dir_all(t.dir().join("deep/hooks")).unwrap();
    t.write(
        "mapper.py",
        "import ctypes, os, time\n\
         mmap = ctypes.CDLL(None).mmap\n\
         mmap.restype = ctypes.c_void_p\n\
         fd = os.open('mapped', os.O_RDWR | os.O_CREAT)\n\
         os.ftruncate(fd, 1 << 23)\n\
         address = mmap(None, 1 << 23, 3, 1, fd, 0)\n\
         os.close(fd)\n\
         ctypes.memset(address, 1, 1 << 23)\n\
         print('dirty', flush=True)\n\
         time.sleep(1000)\n",
    );
    let (outer_name, writable_name) = (outer.path().display(), writable.path().display());
    let script = format!(
        r#"OUTER={outer_name}
        {BREAK_READ_ONLY}
        mv deep moved 2>&1 | grep -c Read-only
        mount -o remount,rw /usr
        python3 -c 'import os; os.open("/usr/bin/env", os.O_WRONLY)' 2>&1 | grep -c Read-only
        cp "$OUTER/given" {writable_name}/copy
        (python3 mapper.py &) | head -n 1"#
    );
    let shares = [
        &format!("--share={outer_name}:ro"),
        &format!("--share={writable_name}"),
        "--share=inner:ro",
        "--share=deep/hooks:ro",
    ];
    let output = t.run(&mut boot_sh(t, &shares, &script), b"");
    assert_eq!(output.expect_success(), "1\n1\n1\n1\n1\ndirty\n");
    assert_eq!(fs::read(writable.path().join("copy")).unwrap(), b"given\n");
    assert!(fs::read(t.dir().join("mapped")).unwrap() == vec![1; 1 << 23]);
}

fn a_caller_need_not_be_root(t: &Test) {
    let is_root = process::geteuid().is_root();
    let uid = if is_root {
        54321
    } else {
        process::geteuid().as_raw()
    };
    // The checkout may be closed to that user, and the copy shows that the dist can move.
    let place = tempfile::tempdir().unwrap();
    fs::set_permissions(&place, PermissionsExt::from_mode(0o755)).unwrap();
    let path = |name| place.path().join(name);
    t.run(
        Command::new("cp").arg("-r").arg(t.dist()).arg(path("dist")),
        b"",
    )
    .expect_success();
    for name in ["work", "work/inner", "outer"] {
        fs::create_dir(path(name)).unwrap();
        chown(path(name), Some(uid), None).unwrap();
    }

    let script = format!(
        "OUTER=../outer {BREAK_READ_ONLY}
        id -u; stat -c %u /usr/bin/env
        mkdir made; echo text > made/file; chown 0:0 made/file"
    );
    let mut command = Command::new(path("dist/bin/vmpl"));
    command.args(["boot", "--share=../outer:ro", "--share=inner:ro"]);
    command
        .args(["sh", "-ec", &script])
        .current_dir(path("work"));
    if is_root {
        command.uid(uid).gid(uid);
    }
    let output = t.run(&mut command, b"");
    assert_eq!(output.err(), EMULATED);
    assert_eq!(output.expect_success(), "1\n1\n1\n0\n0\n");
    assert_eq!(path("work/made/file").metadata().unwrap().uid(), uid);
}

fn a_terminal_works_as_a_local_one(t: &Test) {
    t.write(
        "guest.sh",
        r#"test -t 0 -a -t 1 -a -t 2 && stty size > /dev/tty
        read -r line; echo "read $line"
        until [ "$(stty size)" = "50 132" ]; do sleep 0.1; done; echo resized
        read -r line; echo "read $line"
        exec cat"#,
    );
    // A shell with job control, for Ctrl-Z to return to. It must outlive a job that Ctrl-C ends.
    let script = r#"trap : INT; "$0" boot sh guest.sh; echo "stopped $?"; read -r _
        fg > /dev/null; echo "ended $?"; read -r _"#;
    let mut shell = Command::new("sh");
    shell.args(["-mc", script]).arg(t.dist().join("bin/vmpl"));
    let mut pty = Pty::open();
    pty.resize(31, 97);
    let _shell = pty.start(shell.current_dir(t.dir()));

    assert_eq!(pty.expect("31 97\r").trim(), EMULATED.trim());
    wait_until("the terminal is raw", || pty.is_raw());
    pty.press("onx\x7fe\r");
    pty.expect("read one\r\n");
    pty.resize(50, 132);
    pty.expect("resized\r\n");

    pty.press("\x1a");
    pty.expect("stopped 148");
    assert!(!pty.is_raw());
    pty.press("\r");
    wait_until("the terminal is raw again", || pty.is_raw());
    pty.press("two\r");
    pty.expect("two\r\nread two\r\n");

    pty.press("\x03");
    pty.expect("ended 130");
    assert!(!pty.is_raw());
}

fn the_time_limit_ends_a_command_and_restores_the_terminal(t: &Test) {
    let mut pty = Pty::open();
    let script = "trap '' TERM; echo running; sleep 1000";
    let mut vmpl = pty.start(&boot_sh(t, &["--timeout", "3s"], script));
    pty.expect("running");
    assert_eq!(vmpl.code(), Some(124));
    pty.expect("vmpl: the time limit was reached\r\n");
    assert!(!pty.is_raw());
}

fn two_guests_end_by_signal_and_leave_nothing(t: &Test) {
    let temporary = t.dir().join("tmp");
    fs::create_dir(&temporary).unwrap();
    let start = |script, output: OwnedFd| {
        let mut command = boot_sh(t, &[], script);
        command.env("TMPDIR", &temporary).stdin(Stdio::null());
        command.stdout(output.try_clone().unwrap()).stderr(output);
        Running::start(command)
    };
    let log = File::create(t.dir().join("log")).unwrap();
    let script = "for n in $(seq 200); do echo $n; echo $n >&2; done; touch first; sleep 1000";
    let mut killed = start(script, log.into());
    // Nobody reads this guest's output: it must stall, and yet take signals.
    let (unread, writer) = std::io::pipe().unwrap();
    let script = r#"(yes || echo $? > broken) &
        trap 'touch hangup' HUP; touch second
        while :; do sleep 0.1; done"#;
    let mut signaled = start(script, writer.into());
    let wait_for = |name| wait_until(name, || t.dir().join(name).exists());
    let read = |name| fs::read_to_string(t.dir().join(name)).unwrap_or_default();
    wait_for("first");
    wait_for("second");
    let in_order: String = (1..=200).map(|n| format!("{n}\n{n}\n")).collect();
    wait_until("stdout and stderr arrive in order", || {
        read("log").strip_prefix(EMULATED) == Some(&in_order)
    });

    let helpers = descendants(killed.0.id());
    assert!(helpers.len() >= 3, "an emulator and two file servers");
    killed.signal(Signal::KILL);
    assert_eq!(killed.code(), None);
    wait_until("the helpers end", || !helpers.iter().copied().any(is_alive));

    let helpers = descendants(signaled.0.id());
    signaled.signal(Signal::HUP);
    wait_for("hangup");
    assert_eq!(read("broken"), "");
    drop(unread);
    wait_until("yes gets SIGPIPE", || read("broken") == "141\n");
    signaled.signal(Signal::TERM);
    assert_eq!(signaled.code(), Some(143));
    assert!(!helpers.into_iter().any(is_alive));
    assert_eq!(fs::read_dir(temporary).unwrap().count(), 0);
}

fn a_pipeline_keeps_the_terminal_and_ctrl_c_ends_a_hung_guest(t: &Test) {
    let script = "test -t 0 -a ! -t 1 -a -t 2; cat; echo ended >&2; sleep 1000";
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec "$0" boot -- sh -ec "$1" > typed"#]);
    shell.arg(t.dist().join("bin/vmpl")).arg(script);
    let mut pty = Pty::open();
    let mut vmpl = pty.start(shell.current_dir(t.dir()));
    pty.press("a line\r\x04");
    let shown = format!("a line\r\n{}\r\n", EMULATED.trim());
    assert_eq!(pty.expect("ended\r\n"), shown, "echoed once");
    assert!(!pty.is_raw());
    let typed = || fs::read(t.dir().join("typed")).unwrap();
    wait_until("the line comes back", || typed() == b"a line\n");

    let helpers = descendants(vmpl.0.id());
    let name = |pid: &u32| fs::read(format!("/proc/{pid}/comm")).unwrap();
    let emulator = helpers.iter().find(|pid| name(pid).starts_with(b"qemu"));
    let emulator = Pid::from_raw(emulator.unwrap().cast_signed()).unwrap();
    process::kill_process(emulator, Signal::STOP).unwrap();
    pty.press("\x03");
    t.idly(|| pty.expect("vmpl: the guest has stopped answering"));
    assert_eq!(vmpl.code(), Some(125));
    assert!(!helpers.into_iter().any(is_alive));
}

fn a_program_that_cannot_start_is_explained(t: &Test) {
    let outside = t.dist().join("bin/vmpl");
    let output = t.run(t.vmpl_command().arg("boot").arg(outside), b"");
    assert_message(output, 127, "--share");
}

fn a_file_that_is_no_program_is_explained(t: &Test) {
    t.write("data", "not executable");
    assert_message(t.vmpl(["boot", "./data"]), 126, "Permission denied");
}

fn a_panic_is_one_message(t: &Test) {
    let mut command = boot_sh(t, &[], "echo c > /proc/sysrq-trigger");
    assert_message(
        after_start(t.run(&mut command, b"")),
        125,
        "panicked: sysrq",
    );
}

fn a_bad_image_is_one_message(t: &Test) {
    let original = |name| fs::read(t.dist().join("share/vmpl").join(name)).unwrap();
    let damaged = |name| {
        let mut bytes = original(name);
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        bytes
    };
    let boot = || t.vmpl(["boot", "--image", "copy.igvm", "touch", "ran"]);
    assert_message(boot(), 125, "cannot read the image copy.igvm");

    let image = original("vmpl.igvm");
    for bytes in [&[][..], &image[..image.len() / 2], &damaged("vmpl.igvm")] {
        t.write("copy.igvm", bytes);
        assert_message(boot(), 125, "copy.igvm");
    }

    t.write("copy.igvm", image);
    for (what, name) in [("kernel", "vmlinuz"), ("initrd", "initrd")] {
        t.write(name, damaged(name));
        let option = format!("--{what}={name}");
        let output = t.vmpl(["boot", "--image=copy.igvm", &option, "touch", "ran"]);
        assert_message(
            output,
            125,
            &format!("the guest: the {what} is not the one"),
        );
    }
    assert!(!t.dir().join("ran").exists());

    let dist = t.dir().join("dist");
    t.run(Command::new("cp").arg("-r").arg(t.dist()).arg(&dist), b"")
        .expect_success();
    fs::remove_file(dist.join("share/vmpl/vmlinuz")).unwrap();
    let mut moved = Command::new(dist.join("bin/vmpl"));
    let output = t.run(moved.args(["boot", "true"]).current_dir(t.dir()), b"");
    assert_message(output, 125, "cannot read the kernel");
}

fn bad_usage_is_one_message(t: &Test) {
    for (option, part) in [
        ("--cpus=0", "--cpus"),
        ("--memory=lots", "--memory"),
        ("--share=missing", "cannot share missing"),
        ("--counters=missing/file", "cannot write missing/file"),
        ("--machine=no-such-key=1", "no-such-key"),
    ] {
        assert_message(t.vmpl(["boot", option, "true"]), 125, part);
    }
    for directory in ["/", "/usr/bin"] {
        let output = t.run(boot_sh(t, &[], "true").current_dir(directory), b"");
        assert_message(output, 125, "working directory");
    }
}
