//! How a run ended and what it used, as `--report` has it; and the limits that end one.

use std::fs;

use serde_json::{Value, json};
use vmpl_tests::{Output, Test, Trial, trials};

use crate::enclaves;
use crate::resources::AS_USER;

pub fn trials() -> Vec<Trial> {
    trials![
        each_ending_has_its_cause,
        processor_time_counts_children_that_have_exited_and_not_sleep,
        every_way_to_fill_a_disk_counts,
        the_peak_and_the_denials_are_there,
        the_limits_hold_through_the_library_and_for_any_user,
    ]
}

const LAUNCHES: [&str; 2] = ["vmpl run", "vmpl run --enclave"];

#[track_caller]
fn run(t: &Test, launch: &str, sections: &str, script: &str) -> (Output, Value) {
    // The guest writes them, since it would take a second to see that the host has changed them.
    let output = enclaves::guest(t).sh(format!(
        "cat >p.toml <<'END'\nversion = 1\ncode.execute_only = 'off'\n{sections}\nEND
        cat >script <<'END'\n{script}\nEND
        rm -f report; {launch} -p p.toml --report report -- sh script"
    ));
    let report = fs::read(t.dir().join("report")).unwrap_or_else(|_| panic!("{output:?}"));
    (output, serde_json::from_slice(&report).unwrap())
}

fn each_ending_has_its_cause(t: &Test) {
    let kill =
        "[syscalls]\ndefault = 'allow'\n[[syscalls.rule]]\nnames = ['umask']\naction = 'kill'";
    for launch in LAUNCHES {
        for (sections, script, status, cause, line) in [
            ("", "exit 139", 139, "exit", ""),
            ("", "kill -SEGV $$", 139, "signal", ""),
            (
                kill,
                "umask 0",
                159,
                "policy",
                "killed the sandbox for umask",
            ),
            (
                "limits.memory = '24M'",
                "exec tail /dev/zero",
                137,
                "memory",
                "24MiB",
            ),
            (
                "limits.wall_time = '300ms'",
                "sleep 60",
                124,
                "time",
                "time limit",
            ),
            (
                "limits.cpu_time = '300ms'",
                "while :; do :; done",
                152,
                "cpu",
                "limit of 300ms of processor time",
            ),
            (
                "limits.disk = '64K'",
                "yes >out; sleep 60",
                153,
                "disk",
                "limit of 64KiB written to files",
            ),
        ] {
            let (output, report) = run(t, launch, sections, script);
            assert!(
                output.exits(status).err().contains(line),
                "{launch} {script}"
            );
            assert_eq!(
                (&report["status"], &report["cause"]),
                (&json!(status), &json!(cause)),
                "{launch} {script}"
            );
        }
        assert!(fs::metadata(t.dir().join("out")).unwrap().len() <= 64 << 10);
    }
}

fn processor_time_counts_children_that_have_exited_and_not_sleep(t: &Test) {
    let seconds =
        |report: &Value| ["cpu_seconds", "wall_seconds"].map(|key| report[key].as_f64().unwrap());
    for launch in LAUNCHES {
        // Nobody waits for these, and none lives long.
        let (output, report) = run(
            t,
            launch,
            "limits.cpu_time = '1s'",
            "while :; do (/bin/true &) | cat; done",
        );
        output.exits(152);
        assert!(seconds(&report)[0] >= 1.0, "{report}");
        let [cpu, wall] = seconds(&t.idly(|| run(t, launch, "", "sleep 1")).1);
        assert!(cpu > 0.0 && cpu + 0.5 < wall, "{launch}: {cpu} of {wall}");
    }
    // A real-time task would keep the limit from being checked.
    for (sections, status) in [("", 0), ("limits.cpu_time = '9s'", 1)] {
        run(t, LAUNCHES[0], sections, "chrt -f 1 true")
            .0
            .exits(status);
    }
}

fn every_way_to_fill_a_disk_counts(t: &Test) {
    t.write("big", vec![b'x'; 2 << 20]);
    let sections = "limits.disk = '1M'\nspeed.hotcalls = true";
    let in_two_places = "head -c 600K big >a; head -c 600K big >/var/tmp/$$";
    let names = "mkdir $(seq -f $$-%g 300)";
    for script in [
        "cp big a",
        "truncate -s 2M a",
        "fallocate -l 2M a",
        "dd if=big of=a bs=1 count=1 seek=2M conv=notrunc",
        in_two_places,
        names,
    ] {
        run(t, LAUNCHES[0], sections, &format!("rm -f a; {script}"))
            .0
            .exits(153);
    }
    run(t, LAUNCHES[1], sections, in_two_places).0.exits(153);
    for launch in LAUNCHES {
        // Pipes and devices do not count, and nothing counts twice.
        run(
            t,
            launch,
            sections,
            "cat big | cat >/dev/null; head -c 1000K big >a",
        )
        .0
        .exits(0);
        assert_eq!(fs::metadata(t.dir().join("a")).unwrap().len(), 1000 << 10);
    }
    enclaves::guest(t).sh("rm -f /var/tmp/[0-9]*");
}

fn the_peak_and_the_denials_are_there(t: &Test) {
    let sections = "files = { read = ['/usr', '/etc/ld.so.cache', '/dev/zero', 'script'], write = ['/dev/null'], exec = ['/usr'] }
        [syscalls]\ndefault = 'allow'\n[[syscalls.rule]]\nnames = ['sync']\naction = 'deny'";
    let script =
        "dd if=/dev/zero of=/dev/null bs=30M count=1; sync; cat /etc/passwd /etc/passwd; true";
    for launch in LAUNCHES {
        let (_, report) = run(t, launch, sections, script);
        let peak = report["peak_memory_bytes"].as_u64().unwrap();
        assert!((30 << 20..60 << 20).contains(&peak), "{launch}: {peak}");
        let denials = report["denials"].as_array().unwrap().iter();
        let expected = [
            json!({"event": "file", "access": "read", "path": "/etc/passwd", "enforced": true, "harmless": false, "count": 2}),
            json!({"event": "syscall", "call": "sync", "action": "deny", "errno": "EPERM", "enforced": true, "harmless": false, "count": 1}),
        ];
        assert_eq!(
            Vec::from_iter(denials.filter(|it| it["harmless"] == false).cloned()),
            expected
        );
        assert_eq!(report["unlisted_denials"], 0);
    }
}

fn the_limits_hold_through_the_library_and_for_any_user(t: &Test) {
    t.write(
        "p.toml",
        "version = 1\ncode.execute_only = 'off'\nlimits.cpu_time = '300ms'",
    );
    // The pipe stays open until the supervisor has written the report. This user has no cgroup.
    let spin = "sh -c 'while :; do :; done' 2>&1 | cat >&2; cat $VMPL_REPORT; rm $VMPL_REPORT";
    for (launch, status) in [
        ("env LD_PRELOAD=libvmpl.so", json!(null)),
        ("vmpl run --", json!(152)),
    ] {
        let start =
            "cp p.toml /tmp/$$.toml; cd /tmp; export VMPL_POLICY=$$.toml VMPL_REPORT=$$.json";
        let output =
            enclaves::guest(t).sh(format!("{start}; {AS_USER} {launch} {spin} $VMPL_POLICY"));
        let report: Value = serde_json::from_str(&output.expect_success()).unwrap();
        let found = ["cause", "status", "peak_memory_bytes"].map(|key| report[key].clone());
        assert_eq!(found, [json!("cpu"), status, json!(null)]);
    }
}
