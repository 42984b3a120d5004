//! Under a host that misbehaves, the guest gets the right results or stops with a reason.

use std::fs;
use std::process::Command;

use serde_json::Value;
use vmpl_tests::{Link, Output, Test, Trial, slowdown, trial, trials, variants};

use crate::machines;

/// The less there is, the sooner the guest has booted.
const SMALL: &str = "--memory=384M";

pub const REPLACED: &str = "the host replaced a page";
/// If the handler of #VC needs that very page, only the emulator can say what happened.
pub const REPLACED_OR_FATAL: &str = "the host replaced a page|it had touched unvalidated memory";
const BAD_REPLY: &str = "the monitor stopped the guest: the host refused a request";
const BAD_MAP: &str = "the host's memory map is invalid";
const BAD_LIST: &str = "the host's list of vCPUs is invalid";

/// A name, one rule, and a part of the message, with `|` between alternatives.
#[rustfmt::skip]
const STOPS: &[(&str, &str, &str)] = &[
    ("ram_listed_twice", "map-twice", BAD_MAP),
    ("too_much_ram", "map-huge", BAD_MAP),
    ("ram_that_is_not_there", "map-phantom", "where there is no memory"),
    ("a_vcpu_listed_twice", "vcpus-twice", BAD_LIST),
    ("too_many_vcpus", "vcpus-huge", BAD_LIST),
    ("a_vcpu_that_is_not_there", "vcpus-phantom", BAD_REPLY),
    ("a_false_ghcb_address", "garble-reply:request=0x12", BAD_REPLY),
    ("a_garbled_page_state_change", "garble-reply:request=0x80000010", BAD_REPLY),
    ("a_refused_vcpu", "refuse-request:request=0x80000013", BAD_REPLY),
    ("a_transfer_that_never_ran", "skip-request:request=0x7b:odds=8", "the monitor stopped the guest"),
    // The proxy has no IDT at its very first entry.
    ("an_hv_within_an_hv", "inject-hv:levels=23:odds=100", "the host injected #HV while it was masked|triple fault"),
    // The launch puts the memory map there.
    ("a_swapped_page_of_the_booting_monitor", "swap-data:levels=0:gpa=0x801000", REPLACED),
    ("a_swapped_page_of_the_proxy", "swap-data:levels=23:odds=200", REPLACED_OR_FATAL),
    ("swapped_data_of_a_program", "swap-user-data:levels=23:odds=200", REPLACED),
    ("a_skipped_call_of_linuxs_own", "skip-switch:levels=1", "asked to be terminated"),
];

/// More of the same kinds. Each needs Linux to have booted.
#[rustfmt::skip]
const MORE_STOPS: &[(&str, &str, &str)] = &[
    ("a_refused_timer", "refuse-request:levels=23:request=0x7c:odds=40", "the host refused a request of the proxy"),
    ("a_swapped_page_of_the_serving_monitor", "swap-data:levels=0:after=2:odds=200", REPLACED_OR_FATAL),
    ("swapped_code_of_a_program", "swap-user-code:levels=23:odds=200", REPLACED),
    // Linux needs #VC to print, so it may reset without a word.
    ("a_vc_injected_into_linux", "inject-vc:levels=1:after=2", "asked to be terminated|kernel panicked|triple fault, at VMPL1"),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![
        results_are_right_under_all_that_can_be_survived,
        hidden_ram_and_vcpus_go_unused;
        long:
        the_guest_stops_at_a_swapped_stack_of_the_proxy,
    ];
    let stops = variants(STOPS.len(), STOPS.iter().chain(MORE_STOPS));
    trials.extend(stops.map(|&(name, rule, reason)| {
        let name = format!("bad_host::the_guest_stops_at_{name}");
        trial(name, move |t: &Test| assert_stops(t, rule, reason))
    }));
    trials
}

/// Runs a script in a guest of its own, and returns the final counters too.
pub fn boot(t: &Test, option: &str, rules: &str, script: &str) -> (Output, Value) {
    let mut command = t.vmpl_command();
    command
        .args(["boot", &format!("--timeout={}", 100 * slowdown()), option])
        .args(["--counters=counters.json", "--console=console"])
        .arg(format!("--machine=misbehave={rules}"))
        .args(["--", "sh", "-ec", script]);
    let output = t.run(&mut command, b"");
    let counters = fs::read(t.dir().join("counters.json"));
    let counters = counters.unwrap_or_else(|error| panic!("no counters: {error}\n{output:?}"));
    (output, serde_json::from_slice(&counters).unwrap())
}

pub fn by_level(counter: &Value) -> [u64; 4] {
    serde_json::from_value(counter.clone()).unwrap()
}

/// Writes the file `data`, and returns what `sha256sum` makes of it on the host.
pub fn write_data(t: &Test) -> String {
    let data = String::from_iter((0..20_000u64).map(|n| format!("{}\n", n * n)));
    t.write("data", &data);
    t.run(&mut Command::new("sha256sum"), data.as_bytes())
        .expect_success()
}

/// A syscall that is lost, repeated or given wrong data changes the digest.
pub const DIGEST: &str = "dd if=data bs=256 status=none | gzip | gunzip | sha256sum";

fn assert_stops(t: &Test, rule: &str, reason: &str) {
    write_data(t);
    let script = format!("vmpl run -- sh -c '{DIGEST}'; echo went on");
    let (output, counters) = boot(t, SMALL, rule, &script);
    let output = output.exits(125);
    assert!(
        output.stdout.is_empty() && reason.split('|').any(|part| output.err().contains(part)),
        "expected only {reason:?}: {output:?}"
    );
    let mode = rule.split(':').next().unwrap();
    assert_ne!(by_level(&counters["misbehaved"][mode]), [0; 4]);
}

fn the_guest_stops_at_a_swapped_stack_of_the_proxy(t: &Test) {
    // The first data that the proxy touches is the top of its stack.
    let (first, _) = boot(t, SMALL, "swap-data:levels=2", "vmpl run true");
    let message = first.exits(125).err();
    let address = message.trim_end().rsplit_once("GPA 0x").unwrap().1;
    let page = u64::from_str_radix(address, 16).unwrap() & !0xfff;
    let rule = format!("swap-data:levels=2:odds=8:gpa={page:#x}");
    assert_stops(t, &rule, REPLACED_OR_FATAL);
}

fn results_are_right_under_all_that_can_be_survived(t: &Test) {
    // Request 0x16 is the switch that the module makes. Linux's own has another code by then.
    let rules = [
        "skip-switch:levels=023:odds=5",
        "skip-switch:levels=1:request=0x16:after=2:odds=5",
        "spurious-switch:after=2:odds=12",
        "inject-interrupt:levels=023:odds=10",
        "inject-vc:levels=023:odds=10",
        "inject-hv:levels=0:after=2:odds=10",
        "skip-request:levels=0:request=0x80000010:odds=3",
        "refuse-request:levels=0:request=0x80000018:odds=10",
        "refuse-request:levels=123:request=0x16:after=2:odds=10",
        "garble-reply:levels=0:request=0x80000018:odds=3",
        "garble-reply:levels=123:request=0x16:after=2:odds=3",
    ];
    let digest = write_data(t);
    t.compile("registers", Link::Dynamic);
    t.compile("tasks", Link::Dynamic);
    t.write(
        "policy.toml",
        "version = 1\n[syscalls]\nallow = [\"@system-service\"]\n\
        [[syscalls.rule]]\nnames = [\"mkdir\", \"mkdirat\"]\naction = \"deny\"\nerrno = \"EROFS\"\n",
    );
    let script = format!(
        "for level in 2 3; do
            vmpl run --level $level -p policy.toml -- sh -c 'mkdir denied; {DIGEST}' &
        done
        wait
        vmpl run -- ./registers registers_survive_syscalls_faults_signals_and_preemption
        vmpl run -- ./tasks every_way_to_ask_names_the_cpu_after_a_migration
        echo warned $(($(cat /proc/sys/kernel/tainted) & 512))"
    );
    // There the host cannot help with TSC_AUX, nor lie about it.
    let option = "--machine=virtual-tsc-aux=on";
    let (output, counters) = boot(t, option, &rules.join("+"), &script);
    let denials = output.err().matches("Read-only file system").count();
    assert_eq!(
        output.expect_success(),
        format!("{digest}{digest}warned 0\n")
    );
    assert!(denials == 2 && !t.dir().join("denied").exists());

    for (mode, levels) in [
        ("skip-switch", "0123"),
        ("spurious-switch", "0123"),
        ("inject-interrupt", "023"),
        ("inject-vc", "023"),
        ("inject-hv", "0"),
        ("skip-request", "0"),
        ("refuse-request", "0123"),
        ("garble-reply", "0123"),
    ] {
        let acts = by_level(&counters["misbehaved"][mode]);
        let expected = ['0', '1', '2', '3'].map(|level| levels.contains(level));
        assert_eq!(acts.map(|acts| acts >= 10), expected, "{mode}: {acts:?}");
    }
    let sum = |level: usize| {
        let acts = |mode| by_level(&counters["misbehaved"][mode])[level];
        acts("inject-vc") + acts("inject-interrupt")
    };
    let refused = by_level(&counters["refused_injections"]);
    assert_eq!(refused, [0, 1, 2, 3].map(sum), "an injection got through");
}

fn hidden_ram_and_vcpus_go_unused(t: &Test) {
    let digest = write_data(t);
    let script = format!("vmpl run -- sh -c '{DIGEST}'; nproc");
    let guest = machines::short_changed(t);
    assert_eq!(guest.sh(script).expect_success(), format!("{digest}1\n"));
    let linux_mib = guest.counters().granted_peak[1] / 256;
    assert!((496..=512).contains(&linux_mib), "{linux_mib} MiB");
}
