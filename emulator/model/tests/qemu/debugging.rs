//! `vmpl emulate` on an image that is not vmpl's, with the trace and with gdb.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use tempfile::TempDir;

use super::{Case, ELF, dist, image};

fn emulate(case: Case, options: &str) -> (TempDir, Command) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("guest.igvm"), image(case)).unwrap();
    let mut command = Command::new("timeout");
    command
        .arg("120")
        .arg(dist().join("bin/vmpl"))
        .args(["emulate", "guest.igvm", "--memory", "32M"])
        .args(options.split(' '))
        .current_dir(&dir)
        .stdin(Stdio::null())
        .stderr(Stdio::piped());
    (dir, command)
}

fn assert_in_order(text: &str, pieces: &[&str]) {
    pieces.iter().fold(text, |rest, piece| {
        let found = rest.split_once(piece);
        found.unwrap_or_else(|| panic!("no {piece:?} in\n{text}")).1
    });
}

#[test]
fn the_trace_follows_a_guest_from_level_to_level() {
    let (dir, mut command) = emulate(Case::UserMode, "--trace events");
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(125), "{output:?}");
    assert_in_order(
        &fs::read_to_string(dir.path().join("events")).unwrap(),
        &[
            "# snp trace, version 1\n",
            " cpu0 VMPL0 entered: VMSA GPA 0x100000, RIP 0x1",
            " cpu0 VMPL0 RMPADJUST GPA 0x101000 Small 0xf02: Success\n",
            " cpu0 VMPL0 VMGEXIT MSR 0x200000016\n",
            " cpu0 VMPL2 entered: ",
            " cpu0 VMPL2 #VC: exit code 0x72\n",
            " cpu0 VMPL0 entered: ",
            " cpu0 VMPL0 VMGEXIT MSR 0xf100\n",
        ],
    );
}

#[test]
fn gdb_starts_at_the_first_instruction_and_follows_the_levels() {
    const SCRIPT: &str = r#"
        target remote gdb.sock
        printf "start: %d %d\n", $pc == main, $vmpl
        break *fill_registers if $vmpl == 2
        continue
        printf "breakpoint: %#x %d\n", $rdi, $vmpl
        delete
        while $vmpl == 2
            set $opcode = *(unsigned *)$pc
            stepi
        end
        printf "switch: %#x %#x %d\n", $opcode, *(unsigned *)($pc - 4), $vmpl
        printf "private: %#x\n", *(unsigned *)((char *)&vmsa + 0x2e8)
        watch *(long *)&last
        continue
        printf "watchpoint: %#x %d\n", *(long *)&last, $vmpl
        delete
        detach
    "#;
    let (dir, mut command) = emulate(Case::RegisterFile, "--gdb gdb.sock");
    fs::write(dir.path().join("guest"), &*ELF).unwrap();
    fs::write(dir.path().join("script"), SCRIPT).unwrap();
    let mut emulator = command.spawn().unwrap();
    while !dir.path().join("gdb.sock").exists() && emulator.try_wait().unwrap().is_none() {
        sleep(Duration::from_millis(20));
    }
    let socket = dir.path().join("gdb.sock").metadata().unwrap();
    assert_eq!(socket.mode() & 0o777, 0o600);
    let gdb = Command::new("timeout")
        .args("120 gdb -nx -batch -ex".split(' '))
        .args(["set remotetimeout 60", "-x", "script", "guest"])
        .current_dir(&dir)
        .stderr(Stdio::inherit())
        .output();
    let end = emulator.wait_with_output().unwrap();
    assert_in_order(
        &String::from_utf8(gdb.unwrap().stdout).unwrap(),
        &[
            "start: 1 0\n",
            "breakpoint: 0x2220 2\n",
            // One level stopped at its VMGEXIT, and the other just after its own.
            "switch: 0xd9010ff3 0xd9010ff3 0\n",
            "private: 0x2220\n",
            "watchpoint: 0x100 2\n",
        ],
    );
    let end = String::from_utf8(end.stderr).unwrap();
    assert!(end.contains("reason set 15, code 0,"), "{end}");
}

/// Sends one request to the port, and prints the first byte that comes back.
const CLIENT: &str = r#"
    until exec 3<>/dev/tcp/127.0.0.1/$0; do sleep 0.05; done 2>/dev/null
    printf '+$?#3f' >&3; head -c 1 <&3
"#;

#[test]
fn the_gdb_port_serves_its_own_user_again_and_again_and_no_other() {
    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let port = free.unwrap().port().to_string();
    let (dir, mut command) = emulate(Case::RegisterFile, &format!("--gdb {port}"));
    let emulator = command.spawn().unwrap();
    let own = dir.path().metadata().unwrap().uid();
    let answer = |user| {
        let mut client = Command::new("timeout");
        client.args(["60", "bash", "-c", CLIENT, &port]);
        client.current_dir("/").uid(user).output().unwrap().stdout
    };
    assert!(!answer(own).is_empty());
    // Only root can be someone else.
    if own == 0 {
        assert_eq!(answer(65534), b"");
    }
    let gdb = Command::new("timeout")
        .args("120 gdb -nx -batch -ex".split(' '))
        .args(["set remotetimeout 60", "-ex"])
        .arg(format!("target remote 127.0.0.1:{port}"))
        .args(["-ex", "print $vmpl", "-ex", "detach"])
        .output();
    let end = String::from_utf8(emulator.wait_with_output().unwrap().stderr).unwrap();
    let transcript = String::from_utf8(gdb.unwrap().stdout).unwrap();
    assert_in_order(&transcript, &["$1 = 0\n", "detached"]);
    assert_in_order(&end, &["reason set 15, code 0,"]);
    assert_eq!(end.contains("not from your own user"), own == 0, "{end}");
    TcpListener::bind(format!("127.0.0.1:{port}")).expect("the port is free again");
}

#[test]
fn qemus_own_options_open_no_stub() {
    let (_dir, mut command) = emulate(Case::UserMode, "-- -gdb tcp:127.0.0.1:0");
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(125));
    assert!(output.stderr.ends_with(b"; use --gdb PORT\n"), "{output:?}");
}

#[test]
fn no_option_overwrites_the_image() {
    for (option, reason) in [
        ("--gdb", "guest.igvm exists, and is not a socket"),
        ("--trace", "cannot write guest.igvm: it is the image"),
    ] {
        let (dir, mut command) = emulate(Case::UserMode, &format!("{option} guest.igvm"));
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(125));
        assert_eq!(output.stderr, format!("vmpl: {reason}\n").as_bytes());
        assert!(fs::read(dir.path().join("guest.igvm")).unwrap() == image(Case::UserMode));
    }
}

#[test]
fn a_launch_that_fails_leaves_the_last_trace() {
    let (dir, mut command) = emulate(Case::UserMode, "--trace events");
    for name in ["guest.igvm", "events"] {
        fs::write(dir.path().join(name), "old").unwrap();
    }
    assert_eq!(command.output().unwrap().status.code(), Some(125));
    assert_eq!(fs::read(dir.path().join("events")).unwrap(), b"old");
}
