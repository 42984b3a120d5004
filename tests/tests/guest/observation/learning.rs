//! `vmpl policy learn`.

use std::fs;

use vmpl_tests::{Link, Test, Trial, trials};

use super::log::{HOSTILE, assert_harmless};
use crate::policy::{MISSPELT, assert_never_ran};

pub fn trials() -> Vec<Trial> {
    trials![
        a_learned_policy_allows_the_same_run_and_no_other_call_file_or_port,
        what_differs_from_run_to_run_is_allowed_next_time,
        learning_adds_to_a_policy_and_leaves_its_rules,
        a_run_that_never_starts_changes_nothing,
        the_host_learns_a_policy_that_the_guest_cannot_see,
    ]
}

/// Spares each program most of its search for libraries and locales.
const QUIET: &str = "env -u LD_LIBRARY_PATH LC_ALL=C";

fn policy(t: &Test) -> String {
    fs::read_to_string(t.dir().join("p.toml")).unwrap()
}

/// Learns from `command`, then asserts that it does the same under the policy, with nothing denied.
#[track_caller]
fn learn_and_repeat(t: &Test, command: &str) -> String {
    let first = t.sh(format!("{QUIET} vmpl policy learn -o p.toml -- {command}"));
    let again = t.sh(format!(
        "{QUIET} vmpl run -p p.toml --log /dev/null -- {command}"
    ));
    assert_eq!(again.err(), "", "{}", policy(t));
    assert_eq!(again.expect_success(), first.clone().expect_success());
    first.out()
}

fn a_learned_policy_allows_the_same_run_and_no_other_call_file_or_port(t: &Test) {
    t.compile("observed", Link::Static);
    t.write("used", "one\n");
    t.write("unused", "two\n");
    let out = learn_and_repeat(t, "sh -c 'cat used; ./observed talk 4003'");
    assert_eq!(out, "one\nok\nok\n");

    let script = "cat unused; ./observed talk 4004; ./observed mkdir new; /bin/echo ran";
    let output = t.sh(format!("vmpl run -p p.toml -- sh -c '{script}'"));
    assert_eq!(output.out(), "EACCES\nEACCES\n");
    assert!(output.err().contains("denied mkdir once"), "{output:?}");
}

fn what_differs_from_run_to_run_is_allowed_next_time(t: &Test) {
    t.compile("observed", Link::Static);
    fs::create_dir(t.dir().join("out")).unwrap();
    t.write_script("inner", "#!/bin/sh\necho inner\n");
    t.write_script(
        "script",
        &format!(
            r#"#!/bin/sh -e
            dir=$(mktemp -d -p /dev/shm)
            cp inner $dir/copy
            $dir/copy
            echo $$ >out/new
            mv out/new out/result
            rm -r $dir
            grep -c ^Pid /proc/self/status
            ./observed talk 0
            {HOSTILE}
            cat "$name" >/dev/stdout"#
        ),
    );
    t.sh(format!(r#"{HOSTILE}; echo hostile >"$name""#))
        .expect_success();
    let out = learn_and_repeat(t, "./script");
    assert_eq!(out, "inner\n1\nok\nok\nhostile\n");
    assert_harmless(&policy(t));
    assert!(!policy(t).contains("/dev/shm/tmp."), "{}", policy(t));
}

fn learning_adds_to_a_policy_and_leaves_its_rules(t: &Test) {
    let rule = "[[syscalls.rule]] # never\nnames = ['mkdir']\naction = 'kill'\n";
    t.write("p.toml", format!("# Mine.\nversion = 1\n{rule}"));
    t.compile("observed", Link::Static);
    let learn = "vmpl policy learn -o p.toml --";
    let errors = t.sh(format!("{learn} ./observed mkdir new")).exits(0).err();
    assert!(errors.contains("would have killed the sandbox for mkdir"));
    learn_and_repeat(t, "./observed talk 4005");
    // A run that dies teaches too.
    t.sh(format!("{learn} sh -c 'read a </etc/passwd; kill -INT $$'"))
        .exits(130);
    let text = policy(t);
    assert!(
        text.starts_with("# Mine.\n") && text.contains(rule),
        "{text}"
    );
    assert!(
        text.contains("\"/etc/passwd\"") && text.contains("tcp:4005"),
        "{text}"
    );
    assert!(!text.contains("\"mkdir\""), "{text}");

    let errors = t.sh(format!("{learn} ./observed talk 4005")).err();
    assert!(errors.ends_with("added nothing to p.toml\n"), "{errors}");
    assert_eq!(policy(t), text);
}

fn a_run_that_never_starts_changes_nothing(t: &Test) {
    t.write("p.toml", MISSPELT);
    for (file, reason) in [("p.toml", "unknown syscall"), ("no/p.toml", "cannot write")] {
        let output = t.sh(format!("vmpl policy learn -o {file} -- touch ran"));
        assert_never_ran(t, output, reason);
    }
    assert_eq!(policy(t), MISSPELT);
    t.sh("vmpl policy learn -o new.toml -- ./absent").exits(127);
    assert!(!t.dir().join("new.toml").exists());
}

fn the_host_learns_a_policy_that_the_guest_cannot_see(t: &Test) {
    let inner = t.dir().join("inner");
    fs::create_dir(&inner).unwrap();
    t.write("inner/data", "data\n");
    let mut command = t.vmpl_command();
    command.current_dir(&inner);
    command.args(["policy", "learn", "-o", "../p.toml", "--", "cat", "data"]);
    assert_eq!(t.run(&mut command, b"").expect_success(), "data\n");
    assert_eq!(
        t.sh("vmpl run -p p.toml -- cat inner/data")
            .expect_success(),
        "data\n"
    );
    t.sh("vmpl run -p p.toml -- cat p.toml").exits(1);
}
