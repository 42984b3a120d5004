//! `vmpl guest` and `vmpl run --guest`.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::{Value, json};
use vmpl_tests::{Test, Trial, amount, trials, wait_until};

use crate::boot::assert_message;
use crate::host_shell::{Staying, bash, read, sh};
use crate::processes::{Pty, Running, descendants, is_alive};

pub fn trials() -> Vec<Trial> {
    trials![
        runs_share_a_guest_and_nothing_else,
        enclaves_run_in_a_guest_whose_death_is_reported,
        bad_usage_starts_nothing;
        long:
        what_an_earlier_run_or_the_host_has_changed_is_noticed,
        only_the_user_who_started_a_guest_reaches_it,
        a_guest_ends_with_its_time_its_socket_or_its_process,
        a_run_that_fills_the_memory_is_the_only_one_to_hear_of_it,
    ]
}

fn listed(t: &Test) -> Value {
    let listing: Value =
        serde_json::from_str(&sh(t, "vmpl guest list --json").expect_success()).unwrap();
    assert_eq!(listing["version"], 1);
    listing["guests"].clone()
}

fn daemon(t: &Test) -> u32 {
    listed(t)[0]["pid"].as_u64().unwrap() as u32
}

fn kill(pid: u32) {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL).unwrap();
}

/// Starts a run that does `first`, locks the file `name`, and waits. Its stderr is `name.err`.
fn linger(t: &Test, name: &str, options: &str, first: &str) -> Running {
    let script = format!("{first}; exec 9>{name}; flock 9; echo >&9; exec sleep 1000");
    let line = format!("exec vmpl run --guest g {options} -- sh -ec '{script}' 2>{name}.err");
    let mut command = bash(t, &line);
    command.stdin(Stdio::null());
    let running = Running::start(command);
    let path = t.dir().join(name);
    wait_until("the run is under way", || {
        path.metadata().is_ok_and(|it| it.len() > 0)
    });
    running
}

fn runs_share_a_guest_and_nothing_else(t: &Test) {
    let start = "git init -q; mkdir -p way/nested; prlimit --fsize=$((1 << 36)) vmpl guest start g --env A=guest --env B=guest --share way/nested";
    let g = Staying::start(t, start);
    let guests = listed(t);
    let shown = ["name", "state", "cpus", "directory"].map(|key| guests[0][key].clone());
    assert_eq!(json!(shown), json!(["g", "running", 2, t.dir()]));
    assert!(sh(t, "vmpl guest list").out().contains("\ng     running  "));
    assert_message(sh(t, "vmpl guest start g"), 125, "is running already");
    assert_message(
        sh(t, "cd ..; vmpl run --guest g true"),
        125,
        "does not share",
    );
    assert_message(g.run("--enclave", "true"), 125, "start it with --enclave");
    assert_message(
        sh(t, "vmpl run --guest g no-such-program"),
        127,
        "not found",
    );

    let script = "mkdir sub; cd sub; echo in | vmpl run --guest g --env B=run -- \
                  sh -c 'cat; echo $A $B ${PWD##*/} >&2; exit 7'";
    let output = sh(t, script).exits(7);
    assert_eq!([output.out(), output.err()], ["in\n", "guest run sub\n"]);
    // Some of these run out while the sandbox is being set up.
    for limit in ["2ms", "10ms", "30ms", "0.2"] {
        assert_message(
            g.run(&format!("--timeout {limit}"), "sleep 1000"),
            124,
            "time limit",
        );
    }

    one_run_sees_nothing_of_another(t, &g);
    the_hosts_files_are_current_and_protected(t, &g);
    a_terminal_is_the_runs_own(t, &g);
    many_run_at_once(t);
    a_lost_write_fails_only_its_run(t, &g);

    let mut cut_off = linger(t, "last", "", "true");
    no_run_redirects_a_later_ones_mount(t, &g);
    let daemon = daemon(t);
    let processes = [vec![daemon], descendants(daemon)].concat();
    assert_message(
        sh(t, "vmpl guest stop g"),
        125,
        "it was stopped, and the file server failed",
    );
    assert_eq!(cut_off.code(), Some(125));
    assert!(read(t, "last.err").contains("guest g has ended: it was stopped"));
    wait_until("its processes are gone", || {
        !processes.iter().any(|&it| is_alive(it))
    });
    assert_eq!(listed(t), json!([]));
}

fn what_an_earlier_run_or_the_host_has_changed_is_noticed(t: &Test) {
    // The test's own directory may lie in a work tree, where no run can start a repository.
    let place = tempfile::tempdir().unwrap();
    let enter = format!("cd {}; mkdir -p app; cd app", place.path().display());
    let _g = Staying::start(t, &format!("{enter}; vmpl guest start g"));
    let run = |act: &str| sh(t, &format!("{enter}; vmpl run --guest g -- {act}"));
    run("git init -q").exits(0);
    for act in ["touch .git/hooks/pre-commit", "mkdir -p sub/.git"] {
        let output = run(act).exits(1);
        assert!(output.err().contains("Read-only"), "{output:?}");
    }
    fs::rename(place.path().join("app"), place.path().join("old")).unwrap();
    assert_message(run("true"), 125, "moved or replaced");
}

fn one_run_sees_nothing_of_another(t: &Test, g: &Staying) {
    const PLACES: &str = "/tmp/.a /var/tmp/.a /dev/shm/.a /dev/mqueue/a ~/.a";
    t.write("limit.toml", "version = 1\nlimits.tasks = 8\n");
    let first = format!("touch {PLACES}; readlink /proc/self/ns/* >spaces");
    let other = linger(t, "other", "-p limit.toml", &first);
    let script = format!(
        "for place in {PLACES}; do test ! -e $place; done
        cat /proc/[0-9]*/comm | grep -c sleep || :
        readlink /proc/self/ns/* | grep -vFf spaces | cut -d: -f1 | xargs
        for i in 1 2 3 4 5 6 7 8; do sleep 1000 & done"
    );
    let output = g.run("-p limit.toml", &script);
    assert_eq!(
        output.out(),
        "0\ncgroup ipc mnt net pid pid\n",
        "{output:?}"
    );
    assert!(output.err().contains("limit of 8 tasks"), "{output:?}");

    // Its client is killed, and so the run ends and its lock is free.
    sh(t, "flock -n other true").exits(1);
    drop(other);
    sh(t, "flock other true").exits(0);
}

fn the_hosts_files_are_current_and_protected(t: &Test, g: &Staying) {
    // One run keeps the guest's cache fresh, so that the other would find the old size there.
    t.write("file", "old");
    let _looker = linger(
        t,
        "looker",
        "",
        "(while :; do test -e new -o -s file; sleep 0.1; done &)",
    );
    t.write("file", "longer");
    t.write("new", "");
    assert_eq!(g.run("", "stat -c %s file new").expect_success(), "6\n0\n");

    t.write("p.toml", "version = 1\n");
    let script = "for path in p.toml log report .git/config state/vmpl/guests/x free; do
        (echo forged >$path) 2>/dev/null && echo $path; done; mv p.toml q.toml";
    let output = g.run("-p p.toml --log log --report report", script);
    assert_eq!(output.exits(1).out(), "free\n");
    assert_eq!(read(t, "free"), "forged\n");
    assert!(read(t, "report").starts_with('{') && !read(t, "log").contains("\nforged"));
}

fn a_terminal_is_the_runs_own(t: &Test, g: &Staying) {
    let script = r#"trap : INT; export XDG_STATE_HOME=$PWD/state; unset XDG_RUNTIME_DIR
        "$0" run --guest g sh -c 'stty size; tty; exec cat'; echo "stopped $?"; read -r _
        fg >/dev/null; echo "ended $?"; read -r _"#;
    let mut shell = Command::new("sh");
    shell.args(["-mc", script]).arg(t.dist().join("bin/vmpl"));
    let mut pty = Pty::open();
    pty.resize(31, 97);
    let _shell = pty.start(shell.current_dir(t.dir()));
    pty.expect("31 97\r\n/dev/pts/0\r\n");
    wait_until("the terminal is raw", || pty.is_raw());
    pty.press("\x1a");
    pty.expect("stopped 148");
    assert_eq!(g.run("", "ls /dev/pts").expect_success(), "ptmx\n");
    pty.press("\r");
    wait_until("the terminal is raw again", || pty.is_raw());
    pty.press("again\r");
    pty.expect("again\r\nagain\r\n");
    pty.press("\x03");
    pty.expect("ended 130");
}

/// None can end before all have started.
fn many_run_at_once(t: &Test) {
    let count = amount(50, 120);
    let script = format!(
        "mkdir many; mkfifo gate; exec 3<>gate
        for i in $(seq {count}); do
            vmpl run --guest g -- sh -c \": >many/$i; read _; echo $i\" <gate 3>&- &
        done
        until [ $(ls many | wc -l) = {count} -o $(jobs -r | wc -l) != {count} ]; do sleep 0.1; done
        ls many | wc -l >most; exec 3>&-; wait"
    );
    let output = sh(t, &script);
    assert_eq!([output.err(), read(t, "most")], ["", &format!("{count}\n")]);
    let mut answers = Vec::<u32>::from_iter(output.out().lines().map(|it| it.parse().unwrap()));
    answers.sort();
    assert_eq!(answers, Vec::from_iter(1..=count));
}

/// The link leads to the same directory, so the host sees no change. The guest takes no run after this.
fn no_run_redirects_a_later_ones_mount(t: &Test, g: &Staying) {
    g.run(
        "",
        "mv way aside; mkdir way; ln -s ../aside/nested way/nested",
    )
    .exits(0);
    // The next run may have its mounts already.
    g.run("", "true");
    let nested = t.dir().join("way/nested");
    assert_message(
        g.run("", "true"),
        125,
        &format!("cannot mount {}", nested.display()),
    );
}

/// The guest was started with a limit on the size of files.
fn a_lost_write_fails_only_its_run(t: &Test, g: &Staying) {
    let big = fs::File::create(t.dir().join("big")).unwrap();
    big.set_len(1 << 37).unwrap();
    let script = r#"python3 -Sc 'import mmap, os
m = mmap.mmap(os.open("big", os.O_RDWR), 1, offset=1 << 36); m[0] = 1; os._exit(0)'"#;
    assert_message(g.run("", script), 125, "/big\" was lost: File too large");
    g.run("", "true").exits(0);
}

fn enclaves_run_in_a_guest_whose_death_is_reported(t: &Test) {
    let g = Staying::start(
        t,
        "echo old >file; vmpl guest start g --enclave --share .:scratch",
    );
    for options in ["--enclave --changes one", "--changes two"] {
        let script = "cat file; echo new >file; test ! -e /tmp/a; : >/tmp/a";
        assert_eq!(g.run(options, script).expect_success(), "old\n");
    }
    let files = ["file", "one/file", "two/file"].map(|name| read(t, name));
    assert_eq!(files, ["old\n", "new\n", "new\n"]);
    let output = g.run("--changes three", "truncate -s 1T hole").exits(125);
    assert!(
        output.err().contains("hole: the changes are larger"),
        "{output:?}"
    );
    crate::publish::an_enclave_serves(t);

    let is_emulator = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it.starts_with("qemu"))
    };
    let daemon = daemon(t);
    kill(descendants(daemon).into_iter().find(is_emulator).unwrap());
    wait_until("its process has ended", || !is_alive(daemon));
    let guests = listed(t);
    assert_eq!(guests[0]["state"], "ended");
    assert!(
        guests[0]["cause"]
            .as_str()
            .unwrap()
            .starts_with("QEMU was killed"),
        "{guests}"
    );
    assert_eq!(sh(t, "ls state/vmpl/guests").expect_success(), "");
}

fn bad_usage_starts_nothing(t: &Test) {
    for (line, part) in [
        ("guest start ../g", "expected a letter or digit"),
        ("guest start g --share missing", "cannot share missing"),
        ("guest start g --changes out", "--changes is for one run"),
        ("guest start g --machine no-such-key=1", "no-such-key"),
        (
            "guest start g --share state/vmpl/guests",
            "vmpl keeps its own files there",
        ),
        ("guest stop g", "there is no guest g"),
        ("run --guest g true", "there is no guest g"),
        ("run --guest g --net true", "--net describes a whole guest"),
        (
            "run --guest g --share . true",
            "--share describes a whole guest",
        ),
        ("run", "CMD"),
    ] {
        assert_message(sh(t, &format!("vmpl {line}")), 125, part);
    }
    assert_eq!(listed(t), json!([]));
    let registry = t.dir().join("state/vmpl/guests").metadata().unwrap();
    assert_eq!(registry.mode() & 0o777, 0o700);
}

/// It takes root to be two users.
fn only_the_user_who_started_a_guest_reaches_it(t: &Test) {
    const USER: u32 = 54321;
    if !geteuid().is_root() {
        return;
    }
    // The checkout may be closed to that user.
    let place = tempfile::tempdir().unwrap();
    fs::set_permissions(&place, PermissionsExt::from_mode(0o755)).unwrap();
    let (top, dist) = (place.path().display(), t.dist().display());
    sh(t, &format!("cp -r {dist} {top}/dist; mkdir {top}/work")).exits(0);
    let work = place.path().join("work");
    chown(&work, Some(USER), None).unwrap();
    let as_user = |script: &str| {
        let mut command = bash(t, &format!("PATH={top}/dist/bin:$PATH; {script}"));
        command
            .env("XDG_RUNTIME_DIR", &work)
            .env_remove("XDG_CACHE_HOME");
        t.run(command.current_dir(&work).uid(USER).gid(USER), b"")
            .expect_success()
    };
    as_user("vmpl guest start g --timeout 300");

    // Root passes the directory's mode, and is still refused.
    let ask = r#"import socket; s = socket.socket(socket.AF_UNIX); s.connect("vmpl/guests/g/socket")
try: s.send(b"a"); print(len(s.recv(99)) > 0)
except ConnectionError: print(False)"#;
    let ask = format!("cd {top}/work; python3 -c '{ask}'");
    assert_eq!([sh(t, &ask).out(), as_user(&ask)], ["False\n", "True\n"]);
    let script = "echo 'version = 1\nlimits.memory = \"64MiB\"' >p.toml
        vmpl run --guest g -p p.toml -- sh -c 'id -u; cat /proc/self/oom_score_adj'; vmpl guest stop g";
    assert_eq!(as_user(script), format!("{USER}\n0\n"));
}

fn a_guest_ends_with_its_time_its_socket_or_its_process(t: &Test) {
    let ends = |act: &dyn Fn(u32), line: &str, cause: &str| {
        let daemon = daemon(t);
        let processes = [vec![daemon], descendants(daemon)].concat();
        act(daemon);
        wait_until("its processes are gone", || {
            !processes.iter().any(|&it| is_alive(it))
        });
        assert_message(sh(t, line), 125, cause);
        assert_eq!(listed(t), json!([]));
    };
    sh(t, "vmpl guest start g --timeout 5").exits(0);
    ends(&|_| (), "vmpl run --guest g true", "reached its time limit");
    let _guest = Staying::start(t, "vmpl guest start g");
    ends(&kill, "vmpl guest stop g", "its process was killed");
    let _guest = Staying::start(t, "vmpl guest start g");
    let remove = |_| drop(sh(t, "rm state/vmpl/guests/g/socket"));
    ends(&remove, "vmpl guest stop g", "its socket was removed");
}

fn a_run_that_fills_the_memory_is_the_only_one_to_hear_of_it(t: &Test) {
    let g = Staying::start(t, "vmpl guest start g --memory 256M");
    let mut bystander = linger(t, "bystander", "", "true");
    assert_message(
        g.run("", "exec tail /dev/zero"),
        137,
        "the guest ran out of memory",
    );
    bystander.signal(Signal::TERM);
    assert_eq!(bystander.code(), Some(143));
    assert!(!read(t, "bystander.err").contains("memory"));
    assert_eq!(g.run("", "true").exits(0).err(), "");
    sh(t, "vmpl guest stop g").exits(0);
}
