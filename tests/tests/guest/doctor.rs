//! `vmpl doctor`.

use std::fs;
use std::process::Command;

use vmpl_tests::{Test, Trial, trials};

use crate::machines;
use crate::policy::WITHOUT_DEVICE;
use crate::resources::AS_USER;

pub fn trials() -> Vec<Trial> {
    trials![
        the_host_checks_itself_and_then_a_guest,
        a_missing_file_fails_on_the_host,
        a_missing_module_fails,
        a_host_with_too_few_levels_is_found;
        long:
        a_missing_cgroup_warns,
        other_masks_and_a_wrong_digest_are_found,
        a_missed_flush_and_a_missed_tick_are_found,
        a_missed_flush_is_not_passed_on_one_core,
    ]
}

/// The names of the checks that have `verdict`.
fn checks<'a>(report: &'a str, verdict: &str) -> Vec<&'a str> {
    let rests = report.lines().filter_map(|line| line.strip_prefix(verdict));
    Vec::from_iter(rests.filter_map(|rest| rest.split_whitespace().next()))
}

fn the_host_checks_itself_and_then_a_guest(t: &Test) {
    let json = t.alone(|| t.vmpl(["doctor", "--json"])).expect_success();
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert!(json["version"] == 1 && json["ok"] == true, "{json}");
    let line = |check: &serde_json::Value| {
        ["verdict", "name", "text"]
            .map(|key| check[key].as_str().unwrap())
            .join(" ")
            + "\n"
    };
    let report = String::from_iter(json["checks"].as_array().unwrap().iter().map(line));
    let mut expected = "host hardware files emulator virtiofsd guest snp module landlock policy \
        protection cgroup vmpl2 vmpl3 masks invlpgb digest levels pending flush fault-tick"
        .to_owned();
    if !rustix::process::geteuid().is_root() {
        expected = expected.replace(" digest", "");
    }
    assert_eq!(checks(&report, "ok").join(" "), expected, "{report}");
    for answer in ["4 accepted, 8 accepted, 9 accepted", "enabled at VMPL1 too"] {
        assert!(report.contains(answer), "{report}");
    }
}

fn a_missing_file_fails_on_the_host(t: &Test) {
    let alone = t.dir().join("bin/vmpl");
    fs::create_dir(t.dir().join("bin")).unwrap();
    fs::copy(t.dist().join("bin/vmpl"), &alone).unwrap();
    let report = t.run(Command::new(alone).arg("doctor"), b"").exits(1).out();
    assert_eq!(checks(&report, "FAIL"), ["files"], "{report}");

    let report = t.vmpl(["doctor", "--image=a\x1b[2J\nok b"]).exits(1).out();
    assert!(report.contains("a\\u001b[2J\\u000aok b"), "{report:?}");

    let report = t.vmpl(["doctor", "--machine", "unknown=1"]).exits(1).out();
    assert_eq!(checks(&report, "FAIL"), ["boot"], "{report}");
}

fn a_missing_module_fails(t: &Test) {
    let report = t.sh(format!("{WITHOUT_DEVICE} vmpl doctor")).exits(1).out();
    assert_eq!(checks(&report, "FAIL"), ["module"], "{report}");
}

fn a_missing_cgroup_warns(t: &Test) {
    let report = t.sh(format!("{AS_USER} vmpl doctor")).expect_success();
    assert_eq!(checks(&report, "warn"), ["cgroup"], "{report}");
}

fn other_masks_and_a_wrong_digest_are_found(t: &Test) {
    let guest = machines::large_and_lesser(t);
    let doctor = format!("vmpl doctor --digest {}", "0".repeat(96));
    let report = t.alone(|| guest.sh(doctor)).exits(1).out();
    let image = t.dist().join("share/vmpl/vmpl.igvm");
    let digest = t.vmpl(["image", "measure", "--digest", image.to_str().unwrap()]);
    for answer in [
        "4 refused with code 2",
        "not enabled at VMPL1",
        digest.expect_success().trim(),
    ] {
        assert!(report.contains(answer), "{report}");
    }
    assert_eq!(checks(&report, "FAIL"), ["digest"], "{report}");
    assert_eq!(checks(&report, "skip"), ["fault-tick"], "{report}");
}

fn a_missed_flush_and_a_missed_tick_are_found(t: &Test) {
    let guest = t.boot(&[
        "--machine=invlpgb=same-level",
        "--machine=tick-on-fault=off",
    ]);
    let report = t.alone(|| guest.sh("vmpl doctor")).exits(1).out();
    assert_eq!(checks(&report, "FAIL"), ["flush"], "{report}");
    assert_eq!(checks(&report, "warn"), ["fault-tick"], "{report}");
}

fn a_missed_flush_is_not_passed_on_one_core(t: &Test) {
    let mut command = Command::new("taskset");
    command.args(["-c", &rustix::thread::sched_getcpu().to_string()]);
    command.arg(t.dist().join("bin/vmpl"));
    command.args(["boot", "--machine=invlpgb=same-level", "vmpl", "doctor"]);
    let report = t.run(&mut command, b"").out();
    // The fault can show by chance.
    let not_passed = [checks(&report, "skip"), checks(&report, "FAIL")].concat();
    assert_eq!(not_passed, ["flush"], "{report}");
}

fn a_host_with_too_few_levels_is_found(t: &Test) {
    let report = t
        .vmpl(["boot", "--machine=planes=3", "vmpl", "doctor"])
        .exits(1)
        .out();
    assert_eq!(checks(&report, "FAIL"), ["module", "levels"], "{report}");
}
