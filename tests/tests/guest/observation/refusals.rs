//! The summary names what was really refused, and the log loses none of it: see `programs/refused.c`.

use std::collections::BTreeSet;
use std::fs;

use vmpl_tests::{Link, NO_HOTCALLS, Test, Trial, amount, trials};

use super::log::events;
use crate::auto_code::json_lines;
use crate::policy::{DENY, write_rule};
use crate::resources::{AS_USER, ENTRIES, beside_policy};

pub fn trials() -> Vec<Trial> {
    trials![
        every_entry_names_the_file_and_the_port,
        what_libc_merely_tries_earns_no_advice,
        changing_attributes_takes_write,
        a_protected_file_is_named_without_advice,
        a_udp_option_and_an_abstract_socket_are_named,
        watching_for_refusals_costs_other_calls_no_switch,
        a_rule_that_leaves_another_way_is_pointed_out,
        a_flood_of_refusals_is_logged_whole,
        what_cannot_be_named_is_counted,
        a_reader_that_waits_for_the_program_does_not_hang_it;
        long:
        a_full_disk_ends_the_sandbox_and_leaves_whole_lines,
    ]
}

/// Enough to start a dynamic program.
const STRICT: &str = "files.read = ['/usr/lib', '/run/vmpl/lib']\n[net]";

fn prepare(t: &Test, link: Link) {
    t.write("p.toml", format!("version = 1\n{STRICT}"));
    t.compile("refused", link);
}

fn advice(summary: &str) -> Vec<&str> {
    let lines = summary.lines();
    Vec::from_iter(lines.filter_map(|line| line.strip_prefix("vmpl:   to allow it, ")))
}

/// How many lines of this kind the log has or counts as repeats, and how many it has dropped.
fn logged(t: &Test, kind: &str) -> (u64, u64) {
    let (mut count, mut is_kind) = (0, false);
    for line in json_lines(t, "log") {
        is_kind = line["event"] == kind || is_kind && line["event"] == "repeat";
        count += u64::from(is_kind) * line["count"].as_u64().unwrap_or(1);
    }
    (count, events(t, "end")[0]["dropped"].as_u64().unwrap())
}

fn every_entry_names_the_file_and_the_port(t: &Test) {
    let start = beside_policy(t, STRICT);
    for (entry, user) in ENTRIES.into_iter().zip(["", AS_USER, ""]) {
        let steps = "read=/etc/passwd connect=4006";
        let summary = t.sh(format!("{start}{user} {entry} {steps}")).err();
        let expected = "vmpl: denied reading /etc/passwd once\n\
            vmpl:   to allow it, add \"/etc/passwd\" to `read` in [files]\n\
            vmpl: denied connecting to TCP port 4006 once\n\
            vmpl:   to allow it, add \"tcp:4006\" to `connect` in [net]\n";
        assert!(summary.ends_with(expected), "{entry}: {summary}");
        assert_eq!(advice(&summary).len(), 2, "{entry}: {summary}");
    }
}

fn what_libc_merely_tries_earns_no_advice(t: &Test) {
    let run = |steps| t.sh(format!("vmpl run -p p.toml -- ./refused {steps}"));
    prepare(t, Link::Dynamic);
    assert_eq!(run("start-up").exits(0).err(), "");
    let summary = run("start-up tcp=4007").exits(1).err();
    assert_eq!(advice(&summary), ["add \"tcp:4007\" to `connect` in [net]"]);
    let first = summary.lines().next().unwrap();
    for tried in ["(nscd)", "reading /etc/passwd", "reading /etc/ld.so.cache"] {
        assert!(first.contains(tried), "{summary}");
    }
    // The same, where the program itself asks.
    let summary = run("start-up local udp=4007 read=/etc/ld.so.cache").err();
    let wanted = ["\"unix\"", "\"udp\"", "\"/etc/ld.so.cache\""];
    let found = advice(&summary)
        .into_iter()
        .map(|it| it.split(' ').nth(1).unwrap());
    assert_eq!(BTreeSet::from_iter(found), wanted.into(), "{summary}");

    t.sh("vmpl policy learn -o new.toml --log log -- ./refused start-up")
        .expect_success();
    let learned = fs::read_to_string(t.dir().join("new.toml")).unwrap();
    assert!(learned.contains("connect = []"), "{learned}");
    let files = events(t, "file");
    let passwd = files.iter().find(|line| line["path"] == "/etc/passwd");
    assert_eq!(passwd.unwrap()["harmless"], true);

    t.compile("refused", Link::Static);
    let summary = t
        .sh("cp refused /tmp/static; vmpl run -p p.toml -- /tmp/static start-up; rm /tmp/static")
        .err();
    assert!(!summary.contains("[net]"), "{summary}");
}

fn changing_attributes_takes_write(t: &Test) {
    prepare(t, Link::Static);
    let data = t.write("data", "").display().to_string();
    for options in ["", "--audit"] {
        let run = format!("vmpl run -p p.toml --log log {options} -- ./refused chmod=data");
        let summary = t.sh(run).exits(options.is_empty().into()).err();
        let expected = format!(
            "denied changing the attributes of {data} once\n\
             vmpl:   to allow it, add \"{data}\" to `write` in [files]\n"
        );
        assert!(summary.ends_with(&expected), "{summary}");
        assert_eq!(events(t, "file")[0]["access"], "attributes");
    }
    let command = "./refused chmod=data udp=4007";
    t.sh(format!("vmpl policy learn -o new.toml -- {command}"))
        .expect_success();
    let again = t.sh(format!("vmpl run -p new.toml -- {command}"));
    assert_eq!(again.exits(0).err(), "");
}

fn a_protected_file_is_named_without_advice(t: &Test) {
    let output = t.sh("vmpl run --log log -- sh -c 'exec 2>&-; echo >>log'");
    let log = t.dir().join("log").display().to_string();
    let expected = format!("vmpl: denied writing {log} once (vmpl keeps {log} read-only)\n");
    assert_eq!(output.exits(2).err(), expected);
    assert_eq!(events(t, "file")[0]["decided_by"], "guard");
}

fn a_udp_option_and_an_abstract_socket_are_named(t: &Test) {
    t.write("p.toml", "version = 1\nnet.listen = ['unix']");
    t.write(
        "try.py",
        "from socket import *\n\
         try: socket(AF_INET, SOCK_DGRAM).setsockopt(IPPROTO_IP, IP_TTL, 1)\n\
         except PermissionError: socket(AF_UNIX).connect_ex('\\0outside')",
    );
    t.compile("attempt", Link::Libvmpl);
    let run = "./attempt serve=@outside -- $(command -v vmpl) run -p p.toml -- python3 -S try.py";
    let summary = t.sh(run).exits(0).err();
    for line in [
        "using UDP once\n",
        "connecting to the socket @outside once\n",
    ] {
        assert!(summary.contains(line), "{summary}");
    }
}

fn watching_for_refusals_costs_other_calls_no_switch(t: &Test) {
    t.compile("pool", Link::Static);
    t.compile("hotcalls", Link::Static);
    let speed = format!("{NO_HOTCALLS}memory_pool = '2MiB'");
    t.write("open.toml", format!("version = 1\n{speed}"));
    t.write("p.toml", format!("version = 1\n{STRICT}\n{speed}"));
    let round_trips = |policy, command| {
        let sample = || t.guest().counters().round_trips(2);
        let before = sample();
        let options = "--level 2 --execute-only off";
        t.sh(format!(
            "TIMES=100 vmpl run -p {policy} {options} -- {command}"
        ))
        .expect_success();
        sample() - before
    };
    // Without their fast paths, these take 20,000 and over 4,000.
    for (command, most) in [("./hotcalls many_ids", 200), ("./pool many_mappings", 2000)] {
        let trips = round_trips("p.toml", command);
        assert!(trips < most, "{command}: {trips}");
    }
    // Calls that do go to Linux, half of which fail for a reason that is not the policy's.
    let opens =
        "sh -c 'i=0; while [ $((i+=1)) -le 500 ]; do true </usr/lib </absent; done 2>&-; :'";
    let [open, strict] = ["open.toml", "p.toml"].map(|policy| round_trips(policy, opens));
    assert!(open > 1000 && strict < open + 250, "{open} and {strict}");
}

fn a_rule_that_leaves_another_way_is_pointed_out(t: &Test) {
    const GAP: &str =
        "the rule at p.toml:4 denies mkdir but leaves mkdirat, which can do the same\n";
    write_rule(t, &["mkdir"], DENY);
    t.compile("refused", Link::Dynamic);
    let run = t.sh("vmpl run -p p.toml -- ./refused mkdirat=made");
    let check = t.vmpl(["policy", "check", "p.toml"]);
    for output in [run, check] {
        assert_eq!(output.exits(0).err(), format!("vmpl: {GAP}"));
    }
    for (call, end) in [
        ("mkdir", GAP),
        ("mkdirat", GAP),
        ("0x40000053", "x32 ABI\n"),
    ] {
        let text = t
            .vmpl(["policy", "explain", "p.toml", call])
            .expect_success();
        assert!(text.ends_with(end), "{text}");
    }
}

fn a_flood_of_refusals_is_logged_whole(t: &Test) {
    prepare(t, Link::Static);
    for (options, count) in [("", amount(1000, 2000)), ("--audit", 300)] {
        let output = t.sh(format!(
            "here=$PWD; cd $(mktemp -d); trap 'cp log $here; rm -r $PWD' EXIT
            vmpl run -p $here/p.toml --log log {options} -- $here/refused flood={count}"
        ));
        let summary = output.exits(0).err();
        assert!(
            summary.contains(&format!("and the like {count} times")),
            "{summary}"
        );
        let files = events(t, "file");
        let paths = BTreeSet::from_iter(files.iter().map(|line| line["path"].as_str()));
        assert_eq!((paths.len() as u64, logged(t, "file")), (count, (count, 0)));
    }
    // The proxy denies faster than anyone can write, and this reader starts late.
    write_rule(t, &["getppid"], DENY);
    t.compile("observed", Link::Static);
    t.sh("vmpl run -p p.toml --log /dev/stdout -- ./observed flood 5000 varied | { sleep 3; cat >/tmp/late; }; mv /tmp/late log").expect_success();
    assert_eq!(logged(t, "syscall"), (5000, 0));
}

fn what_cannot_be_named_is_counted(t: &Test) {
    prepare(t, Link::Static);
    let run = "vmpl run -p p.toml --log log";
    let start =
        "cp p.toml refused $(mktemp -d | tee place); here=$PWD; cd $(cat place); chmod 777 .
        trap 'cp log $here; rm -r $PWD' EXIT\n";
    for options in ["", "--audit"] {
        let steps = "create=one hide create=two create=three";
        let summary = t
            .sh(format!(
                "{start}{AS_USER} {run} {options} -- ./refused {steps}"
            ))
            .err();
        assert!(
            summary.contains("vmpl: 2 more calls used a file"),
            "{summary}"
        );
        assert_eq!(logged(t, "file"), (1, 2));
    }
    // No task waits for a supervisor that has stopped, not even when its queue is full.
    t.sh(format!(
        "{start} mkfifo go; {run} -- ./refused stopped=700 <>go &
        until grep -q stopped /proc/$!/status; do kill -0 $! || exit; done; echo >go; wait $!"
    ))
    .expect_success();
    assert_eq!(logged(t, "file"), (0, 700));
}

fn a_reader_that_waits_for_the_program_does_not_hang_it(t: &Test) {
    write_rule(t, &["getppid"], DENY);
    t.compile("observed", Link::Static);
    let script = "end=$(mktemp -u); mkfifo $end
        vmpl run -p p.toml --log /dev/stdout -- sh -c \"exec ./observed flood 3000 varied 3>$end\" |
            { cat $end; rm $end; cat >$end; }
        mv $end log";
    t.idly(|| t.sh(script)).expect_success();
    // The shell makes the call once, too.
    let (kept, dropped) = logged(t, "syscall");
    assert!(dropped > 0 && kept + dropped == 3001, "{kept} + {dropped}");
}

fn a_full_disk_ends_the_sandbox_and_leaves_whole_lines(t: &Test) {
    prepare(t, Link::Static);
    let output = t.sh(
        "mkdir small; unshare -m sh -c 'mount -t tmpfs -o size=16k none small
        vmpl run -p p.toml --log small/log -- ./refused flood=500 pause; status=$?
        cp small/log .; exit $status'",
    );
    let message = output.exits(125).err();
    assert!(
        message.contains("cannot write the log: No space"),
        "{message}"
    );
    let text = fs::read(t.dir().join("log")).unwrap();
    assert!(text.len() > 15 << 10 && text.ends_with(b"\n"));
    assert!(events(t, "end").is_empty());
}
