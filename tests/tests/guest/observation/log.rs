//! `--log`, `--audit` and the summary: what the policy stopped, or would have.

use serde_json::{Value, json};
use vmpl_tests::{Link, Test, Trial, trials};

use crate::auto_code::json_lines;
use crate::policy::{DENY, KILL, write_rule};

pub fn trials() -> Vec<Trial> {
    trials![
        arguments_are_decoded_though_the_program_has_closed_stderr,
        a_path_can_forge_no_line_and_drive_no_terminal,
        a_flood_fills_no_disk_and_hides_nothing_new,
        denied_calls_cost_almost_no_switches,
        an_audit_stops_nothing_but_guards,
        files_and_ports_are_named_with_remedies_that_work,
    ]
}

/// Sets `$name` to a file name that clears the screen, and starts a line of the log or the summary.
pub const HOSTILE: &str = r#"name=$(printf 'a"\n{"event":"end"}\nvmpl: b\033[2J\302\233\r')"#;
pub const HOSTILE_NAME: &str = "a\"\n{\"event\":\"end\"}\nvmpl: b\u{1b}[2J\u{9b}\r";

/// Asserts that `text` shows the hostile name, and that it does no harm there.
#[track_caller]
pub fn assert_harmless(text: &str) {
    assert!(text.contains("[2J"), "{text}");
    assert!(
        !text.contains(|c: char| c.is_control() && c != '\n'),
        "{text:?}"
    );
    assert!(
        !text.contains("\nvmpl: b") && !text.contains("\n{\"event"),
        "{text}"
    );
}

/// The lines of the file `log` for one kind of event.
pub fn events(t: &Test, kind: &str) -> Vec<Value> {
    let mut lines = json_lines(t, "log");
    lines.retain(|line| line["event"] == kind);
    lines
}

fn arguments_are_decoded_though_the_program_has_closed_stderr(t: &Test) {
    write_rule(t, &["mkdir", "connect"], DENY);
    let program = t.compile("observed", Link::Static);
    let script = "exec 2>&-; ./observed mkdir one two two; ./observed talk 4001";
    let output = t.sh(format!("vmpl run -p p.toml --log log -- sh -c '{script}'"));
    let summary = output.exits(0).err();
    assert!(summary.contains("denied mkdir 3 times"), "{summary}");
    assert!(summary.contains("\nvmpl:   to allow it, "), "{summary}");

    let [one, two, connect] = &events(t, "syscall")[..] else {
        panic!("{:?}", json_lines(t, "log"));
    };
    assert_eq!(one["args"], two["args"]);
    assert_eq!(one["decoded"], json!({"pathname": "one", "mode": "0700"}));
    assert_eq!(two["decoded"]["pathname"], "two");
    assert_eq!(events(t, "repeat")[0]["count"], 1);
    assert_eq!(connect["decoded"]["uservaddr"], "127.0.0.1:4001");
    assert_eq!(connect["executable"], program.to_str().unwrap());
    assert_eq!(connect["enforced"], true);
}

fn a_path_can_forge_no_line_and_drive_no_terminal(t: &Test) {
    let rule = "[[syscalls.rule]]\nnames = ['mkdir']\naction = 'log'";
    let policy = format!("version = 1\nfiles = {{}}\n[syscalls]\ndefault = 'allow'\n{rule}");
    t.write("p.toml", policy);
    t.compile("observed", Link::Static);
    let output = t.sh(format!(
        r#"{HOSTILE}; cp observed "$name"
        vmpl run -p p.toml --log log --trace=trace -- "./$name" mkdir "$name.d""#
    ));
    assert_harmless(&output.exits(0).err());
    assert_harmless(&t.sh("cat log").expect_success());
    assert_harmless(&t.sh("cat trace").expect_success());
    let call = &events(t, "syscall")[0];
    assert_eq!(call["decoded"]["pathname"], format!("{HOSTILE_NAME}.d"));
    assert!(call["executable"].as_str().unwrap().ends_with(HOSTILE_NAME));
    assert_eq!(events(t, "end").len(), 1);
}

fn a_flood_fills_no_disk_and_hides_nothing_new(t: &Test) {
    write_rule(t, &["rename", "rmdir"], DENY);
    t.compile("observed", Link::Static);
    // Under a trace, every call waits to have its paths read. They would take 21 MiB.
    let output = t.sh(
        "vmpl run -p p.toml --log /tmp/flood --trace=/dev/null -- ./observed fill 450
        wc -c </tmp/flood; tail -2 /tmp/flood >log; rm /tmp/flood",
    );
    assert!(
        output.err().contains("denied rename 450 times"),
        "{output:?}"
    );
    let size: u64 = output.expect_success().trim().parse().unwrap();
    assert_eq!(size >> 20, 16);
    assert_eq!(events(t, "syscall")[0]["decoded"]["pathname"], "last");
    assert!(events(t, "end")[0]["dropped"].as_u64() > Some(100));
}

fn denied_calls_cost_almost_no_switches(t: &Test) {
    const CALLS: u64 = 100_000;
    write_rule(t, &["getppid"], DENY);
    t.compile("observed", Link::Static);
    for (options, varied) in [("", "varied"), ("--log log", "")] {
        let before = t.guest().counters();
        let flood = format!("vmpl run -p p.toml {options} -- ./observed flood {CALLS} {varied}");
        let summary = t.sh(flood).exits(0).err();
        let after = t.guest().counters();
        assert!(
            summary.contains(&format!("getppid {CALLS} times")),
            "{summary}"
        );
        let growth =
            |before: [u64; 4], after: [u64; 4]| after[2] + after[3] - before[2] - before[3];
        assert!(growth(before.syscalls, after.syscalls) >= CALLS);
        // What remains is the program's start and, with a log, the rate-limited waits.
        let switches = growth(before.entries, after.entries) - growth(before.slices, after.slices);
        assert!(switches < CALLS / 10, "{options:?} {varied:?}: {switches}");
    }
    let repeats = events(t, "repeat").into_iter();
    let repeats: u64 = repeats.map(|line| line["count"].as_u64().unwrap()).sum();
    assert_eq!(events(t, "syscall").len() as u64 + repeats, CALLS);
}

fn an_audit_stops_nothing_but_guards(t: &Test) {
    write_rule(t, &["mkdir"], KILL);
    t.compile("try_calls", Link::Static);
    t.compile("peek", Link::Static);
    let script = format!(
        "mkdir x; ./peek >/dev/null && ./try_calls {}",
        libc::SYS_bpf
    );
    let output = t.sh(format!(
        "vmpl run -p p.toml --audit --log log -- sh -c '{script}'"
    ));
    let summary = output.err();
    assert_eq!(output.expect_success(), "EPERM\n");
    assert!(t.dir().join("x").is_dir());
    assert!(summary.starts_with("vmpl: audit: the policy is not enforced"));
    for line in [
        "would have killed the sandbox for mkdir (the rule at p.toml:4)",
        "denied bpf once with EPERM",
    ] {
        assert!(summary.contains(&format!("vmpl: {line}")), "{summary}");
    }
    assert_eq!(events(t, "start")[0]["audit"], true);
    let calls = events(t, "syscall").into_iter();
    let calls = Value::from_iter(calls.map(|it| json!([it["action"], it["enforced"]])));
    assert_eq!(calls, json!([["kill", false], ["deny", true]]));
}

fn files_and_ports_are_named_with_remedies_that_work(t: &Test) {
    t.compile("observed", Link::Static);
    let data = t.write("data", "secret\n");
    let data = data.to_str().unwrap();
    let write_policy = |read: &str, port: &str| {
        let files = format!("read = ['/usr', '/etc', {read}]\nexec = ['observed']");
        let net = format!("listen = ['tcp:4002']\nconnect = [{port}]");
        t.write(
            "p.toml",
            format!("version = 1\n[files]\n{files}\n[net]\n{net}"),
        );
    };
    let script = "ln=; read ln <data; echo $ln; ./observed talk 4002";
    let run = |options| {
        t.sh(format!(
            "vmpl run -p p.toml --log log {options} -- sh -c '{script}'"
        ))
    };

    write_policy("", "");
    for (options, verb, out) in [
        ("", "denied", "\nok\nEACCES\n"),
        ("--audit", "would have denied", "secret\nok\nok\n"),
    ] {
        let output = run(options);
        let expected = format!(
            "vmpl: {verb} reading {data} once\n\
             vmpl:   to allow it, add \"{data}\" to `read` in [files]\n\
             vmpl: {verb} connecting to TCP port 4002 once\n\
             vmpl:   to allow it, add \"tcp:4002\" to `connect` in [net]\n"
        );
        assert!(output.err().ends_with(&expected), "{output:?}");
        assert_eq!(output.expect_success(), out);
        let (files, ports) = (events(t, "file"), events(t, "net"));
        assert_eq!((files.len(), ports.len()), (1, 1));
        assert_eq!(files[0]["path"], data);
        assert_eq!(files[0]["enforced"], options.is_empty());
        assert_eq!(ports[0]["port"], 4002);
    }
    write_policy(&format!("'{data}'"), "'tcp:4002'");
    let output = run("");
    assert_eq!(output.err(), "");
    assert_eq!(output.expect_success(), "secret\nok\nok\n");
}
