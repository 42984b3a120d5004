//! `vmpl run --enclave` is `vmpl run`: its streams, terminal, signals, statuses, policy and reports.

use vmpl_tests::{Link, Test, Trial, trials};

use super::{ALLOW_ALL, Background, RUN, sh};

pub fn trials() -> Vec<Trial> {
    trials![
        python_prints_a_digest_from_the_host,
        streams_and_statuses_are_the_programs,
        signals_reach_the_program,
        the_program_has_the_terminal,
        the_policy_is_enforced_and_summed_up,
        an_unimplemented_call_gets_enosys_and_is_named,
        a_trace_shows_calls_and_their_results,
        tmp_is_private_and_the_directory_shared,
        a_mapped_file_is_not_shared_with_an_outsider,
        threads_run_on_every_vcpu,
        the_doctor_tries_an_enclave,
        what_cannot_be_had_is_refused_with_the_reason,
    ]
}

fn python_prints_a_digest_from_the_host(t: &Test) {
    let code = r#"import hashlib; print(hashlib.sha256(b"abc").hexdigest())"#;
    assert_eq!(
        t.vmpl(["run", "--enclave", "--", "python3", "-c", code])
            .expect_success(),
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad\n"
    );
}

fn streams_and_statuses_are_the_programs(t: &Test) {
    let output = sh(
        t,
        format!("seq 100000 | {RUN} -- sh -c 'tac | tail -1; echo aside >&2; exit 7'"),
    )
    .exits(7);
    assert_eq!((&*output.out(), &*output.err()), ("1\n", "aside\n"));
    assert_eq!(
        sh(t, format!("{RUN} -- yes | head -1")).expect_success(),
        "y\n"
    );
    assert_eq!(
        sh(t, format!("seq 2 | {{ {RUN} -- sh -c 'read line'; cat; }}")).expect_success(),
        "2\n"
    );
    t.write("text", "");
    for (command, status) in [
        ("sh -c 'kill -SEGV $$'", 139),
        ("absent", 127),
        ("./text", 126),
    ] {
        sh(t, format!("{RUN} -- {command}")).exits(status);
    }
    let lost = sh(t, format!("{RUN} -- sh -c 'echo text' >/dev/full")).exits(125);
    assert!(lost.err().contains("No space left on device"), "{lost:?}");
}

fn signals_reach_the_program(t: &Test) {
    let start = |script: &str| {
        Background::start(
            t,
            &format!("{RUN} -- sh -c '{script}; echo; while :; do sleep 0.1; done'"),
        )
    };
    assert_eq!(start("trap \"exit 9\" TERM").end("kill $supervisor").0, 9);
    assert_eq!(start(":").end("kill -HUP $supervisor").0, 129);
}

fn the_program_has_the_terminal(t: &Test) {
    t.write(
        "drive.py",
        r#"
import os, pty, termios
pid, terminal = pty.fork()
if pid == 0:
    termios.tcsetwinsize(0, (11, 77))
    script = "trap 'exit 5' INT; stty size; stty -echo; echo ask; read word; echo got $word; while :; do sleep 0.1; done"
    os.execvp("vmpl", ["vmpl", "run", "--enclave", "--", "sh", "-c", script])
seen = b""
for prompt, answer in (b"ask\r\n", b"unseen\n"), (b"got unseen\r\n", b"\x03"):
    while not seen.endswith(prompt):
        seen += os.read(terminal, 100)
    os.write(terminal, answer)
print(seen.decode().split(), os.waitstatus_to_exitcode(os.wait()[1]))
"#,
    );
    assert_eq!(
        sh(t, "python3 drive.py").expect_success(),
        "['11', '77', 'ask', 'got', 'unseen'] 5\n"
    );
}

fn the_policy_is_enforced_and_summed_up(t: &Test) {
    t.write("open", "open\n");
    t.write("shut", "shut\n");
    t.write(
        "p.toml",
        "version = 1\n[files]\nexec = ['/usr']\nread = ['open', '/etc']\n[net]\nconnect = ['tcp:1']\n\
        [syscalls]\nallow = ['@system-service']\n\
        [[syscalls.rule]]\nnames = ['uname']\naction = 'deny'\nerrno = 'EROFS'\n\
        [[syscalls.rule]]\nnames = ['sync']\naction = 'kill'\n",
    );
    let script = "cat open shut; : </dev/tcp/127.0.0.1/2; /usr/bin/uname; exit 3";
    let output = sh(t, format!("{RUN} -p p.toml -- bash -c '{script}'")).exits(3);
    assert_eq!(output.out(), "open\n");
    let summary = String::from_iter(
        output
            .err()
            .lines()
            .skip_while(|it| !it.starts_with("vmpl:")),
    );
    for part in ["shut", "uname", "port 2"] {
        assert!(summary.contains(part), "no {part:?} in {output:?}");
    }
    assert!(output.err().contains("Read-only file system"), "{output:?}");
    sh(t, format!("{RUN} -p p.toml -- sync")).exits(159);
}

fn an_unimplemented_call_gets_enosys_and_is_named(t: &Test) {
    t.write("all.toml", ALLOW_ALL);
    let output = sh(t, format!("{RUN} -p all.toml -- ipcmk -Q")).exits(1);
    assert!(
        output.err().contains("Function not implemented"),
        "{output:?}"
    );
    assert!(
        output
            .err()
            .lines()
            .any(|it| it.contains("vmpl") && it.contains("msgget")),
        "{output:?}"
    );
}

fn a_trace_shows_calls_and_their_results(t: &Test) {
    t.write("file", "text");
    let trace = sh(t, format!("{RUN} --trace -- cat file absent"))
        .exits(1)
        .err();
    for parts in [["\"file\"", "= 3"], ["\"absent\"", "ENOENT"]] {
        assert!(
            trace
                .lines()
                .any(|line| line.contains("openat") && parts.iter().all(|it| line.contains(it))),
            "{trace}"
        );
    }
}

fn tmp_is_private_and_the_directory_shared(t: &Test) {
    let script = format!(
        "echo outside >/tmp/theirs; cp /bin/echo /tmp/echo
        {RUN} -- sh -c 'cat /tmp/theirs; echo inside | tee /tmp/ours /dev/shm/ours ours'
        cat /tmp/ours /dev/shm/ours ours; cd /; {RUN} -- /tmp/echo ran; rm /tmp/theirs /tmp/echo"
    );
    assert_eq!(sh(t, script).expect_success(), "inside\ninside\nran\n");
}

/// SQLite's write-ahead log has such a file.
fn a_mapped_file_is_not_shared_with_an_outsider(t: &Test) {
    t.write(
        "use.py",
        "import sqlite3, sys
db = sqlite3.connect('/run/shared.db', timeout=0, isolation_level=None)
db.executescript('PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS t(n); INSERT INTO t VALUES (1)')
print(*db.execute('SELECT count(*) FROM t').fetchone(), flush=True)
sys.stdin.readline()",
    );
    let enclosed = format!("{RUN} -- python3 use.py");
    for (first, second) in [
        (&*enclosed, "python3 use.py"),
        ("python3 use.py", &enclosed),
    ] {
        let holder = Background::start(t, first);
        let refused = sh(t, second).exits(1);
        assert!(
            refused.err().contains("sqlite3.OperationalError"),
            "{refused:?}"
        );
        assert_eq!(holder.end("echo >$d/in").0, 0);
    }
    assert_eq!(
        sh(t, "python3 use.py; rm /run/shared.db").expect_success(),
        "3\n"
    );
}

fn threads_run_on_every_vcpu(t: &Test) {
    t.compile("enclosed", Link::Dynamic);
    sh(t, format!("{RUN} -- ./enclosed threads_use_both_cpus")).expect_success();
}

fn what_cannot_be_had_is_refused_with_the_reason(t: &Test) {
    t.write("code.toml", "version = 1\n[code]\nexecute_only = 'auto'\n");
    for (output, reason) in [
        (sh(t, "vmpl run --level 2 -- true"), "enclave"),
        (
            sh(t, format!("{RUN} -p code.toml -- true")),
            "no execute-only code",
        ),
        (t.sh(format!("{RUN} -- true")), "vmpl boot --enclave"),
    ] {
        let output = output.exits(125);
        assert!(output.err().contains(reason), "{output:?}");
    }
    assert_eq!(
        sh(t, "vmpl run -- echo a sandbox").expect_success(),
        "a sandbox\n"
    );
}

fn the_doctor_tries_an_enclave(t: &Test) {
    let report = sh(t, "vmpl doctor").expect_success();
    assert!(report.contains("a program ran in an enclave"), "{report}");
}
