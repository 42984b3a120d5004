//! Options, counters, the grant map and the trace.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use snp_model::addr::Mapping;
use snp_model::config::Config;
use snp_model::report::{Counters, Pause, Publisher};
use snp_model::silicon::access::Access;

use crate::rig::*;

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn a_bad_option_lists_the_good_values() {
    let error = Config::default().set("backing", "1g").unwrap_err();
    assert_eq!(error.to_string(), "backing=1g: expected one of 4k, 2m");
}

#[test]
fn counters_are_kept_by_level() {
    let mut g = Guest::with_levels(&[("backing", "2m")]);
    g.make_private_huge(HUGE);
    g.pvalidate(HUGE, 1, 1).unwrap();
    g.accept(PAGE);
    for mask in [3, 1, 0] {
        g.rmpadjust(HUGE, 1, mask << 8 | 2).unwrap();
    }
    g.grant(PAGE, 3, 4);
    g.run(2);
    g.vcpu.core.count_syscall();
    g.fault(Mapping::private(PAGE), Access::Read).unwrap();
    g.run(1);
    g.run(2);

    let counters = Counters::sample(&g.machine);
    assert_eq!(counters.entries, [1, 1, 2, 0]);
    assert_eq!(counters.exits[1..], [1, 2, 0]);
    assert_eq!(
        (counters.syscalls, counters.rmp_faults),
        ([0, 0, 1, 0], [0, 0, 1, 0])
    );
    assert_eq!(counters.granted_pages[1..], [0, 0, 1]);
    assert_eq!(counters.granted_peak[1..], [0, 512, 1]);
    assert_eq!(counters.rmpadjust, 3 + 4);
}

#[test]
fn the_files_follow_the_grants() {
    let dir = tempfile::tempdir().unwrap();
    let (counters, map) = (dir.path().join("counters"), dir.path().join("map"));
    let mut g = Guest::boot(&[("counters", text(&counters)), ("grant-map", text(&map))]);
    let mut publisher = Publisher::new(g.machine.clone()).unwrap();
    for (gpa, vmpl, mask) in [(PAGE, 2, 4), (HIGH_RAM, 2, 3), (PAGE, 3, 1), (PAGE, 1, 0xf)] {
        g.accept(gpa);
        g.grant(gpa, vmpl, mask);
    }
    publisher.publish().unwrap();
    let vmpl2 = [[PAGE.0, 4], [HIGH_RAM.0, 3]];
    assert_eq!(
        read(&map),
        json!({"version": 1, "vmpl2": vmpl2, "vmpl3": [[PAGE.0, 1]], "closed_to_vmpl1": [HIGH_RAM.0]})
    );

    g.make_shared(PAGE);
    publisher.publish().unwrap();
    assert_eq!(
        read(&map),
        json!({"version": 1, "vmpl2": [vmpl2[1]], "vmpl3": [], "closed_to_vmpl1": [HIGH_RAM.0]})
    );
    assert_eq!(read(&counters)["version"], 1);
    assert_eq!(read(&counters)["granted_pages"], json!([2, 0, 1, 0]));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
}

#[test]
fn removing_the_counters_and_no_other_file_ends_the_pause() {
    let dir = tempfile::tempdir().unwrap();
    let [counters, other] = ["counters", "other"].map(|name| dir.path().join(name));
    fs::write(&counters, "").unwrap();
    fs::write(&other, "").unwrap();
    let pause = Pause::new(Some(&counters));
    let lasts = |removed: &Path, limit: Duration| {
        fs::remove_file(removed).unwrap();
        let start = Instant::now();
        pause.wait(limit);
        start.elapsed() >= limit
    };
    assert!(lasts(&other, Duration::from_millis(20)));
    assert!(!lasts(&counters, Duration::from_secs(60)));
}

#[test]
fn publishing_follows_no_link_that_appears_later() {
    let dir = tempfile::tempdir().unwrap();
    let [out, moved, other] = ["out", "moved", "other"].map(|name| dir.path().join(name));
    fs::create_dir(&out).unwrap();
    fs::create_dir(&other).unwrap();
    let g = Guest::boot(&[("counters", text(&out.join("c")))]);
    let mut publisher = Publisher::new(g.machine.clone()).unwrap();

    symlink(other.join("victim"), out.join("c")).unwrap();
    fs::write(out.join("c.tmp"), "the user's").unwrap();
    fs::rename(&out, &moved).unwrap();
    symlink(&other, &out).unwrap();
    publisher.publish().unwrap();
    assert_eq!(fs::read_dir(&other).unwrap().count(), 0);
    assert_eq!(read(&moved.join("c"))["version"], 1);
    assert_eq!(fs::read_dir(&moved).unwrap().count(), 2);
}

#[test]
fn only_a_regular_file_is_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let g = Guest::boot(&[("counters", text(dir.path()))]);
    let error = Publisher::new(g.machine.clone()).err().unwrap();
    assert!(error.to_string().ends_with(": not a regular file"));
}

#[test]
fn the_trace_says_why_a_request_was_refused() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("trace");
    Guest::boot(&[("trace", text(&path))]).ap_creation(1 << 16 | 1, HUGE, ORDINARY);
    let trace = fs::read_to_string(path).unwrap();
    assert!(
        trace.ends_with(" cpu0 VMPL0 refused: the VMSA is 2 MiB aligned\n"),
        "{trace}"
    );
}
