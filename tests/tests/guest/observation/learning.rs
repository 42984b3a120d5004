//! `vmpl policy learn`.

use std::fs;

use vmpl_tests::{Link, Test, Trial, trials};

use super::log::{HOSTILE, assert_harmless};
use crate::policy::{MISSPELT, assert_never_ran};

pub fn trials() -> Vec<Trial> {
    trials![
        a_learned_policy_allows_the_same_run_and_no_other_call_file_or_port,
        what_differs_from_run_to_run_is_allowed_next_time,
        a_learned_policy_passes_in_a_clean_and_a_used_copy,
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

    let script = "cat unused; ./observed talk 4004; ./observed mkdir new; ./script";
    t.write_script("script", "#!/bin/sh\necho ran\n");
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

fn a_learned_policy_passes_in_a_clean_and_a_used_copy(t: &Test) {
    t.write_script(
        "build.sh",
        r#"#!/bin/sh -e
        echo * >listing
        mkdir -p build/bin ~/.cache/tool
        cat src/a src/b src/c >build/bin/new
        chmod +x build/bin/new
        mv build/bin/new build/bin/app
        echo >~/.cache/tool/seen
        cp doc/page doc/page.$$
        mv doc/page.$$ doc/page
        exec build/bin/app"#,
    );
    let start = format!(
        r#"set -e; top=$(mktemp -d); trap 'rm -rf $top' EXIT; source=$PWD; cd $top
        mkdir -p one/src one/doc one/ci one/.git me other; cp $source/build.sh one; cd one
        echo '#!/bin/sh' >src/a; echo echo built >src/b; touch src/c doc/page .env
        touch ci/p.toml; ln -s ci/p.toml link.toml; cp -a . ../two
        HOME=$top/me {QUIET} vmpl policy learn -o link.toml -- ./build.sh 2>/dev/null
        cp ci/p.toml ../two/ci; cp ci/p.toml $source; cd ../two; rm -r ../one ../me
        run() {{ HOME=$top/other {QUIET} vmpl run -p link.toml --log /dev/null -- "$@"; }}"#
    );
    let reach = "for it in .env ~/.cache/token; do cat $it; done; \
        for it in src/a doc/new new ~/new ~/.cache/new; do true >$it; done";
    let output = t.sh(format!(
        "{start}; run ./build.sh; run ./build.sh; echo clean >&2
        touch ../other/.cache/token; run sh -c '{reach}' 2>&1 | grep -c 'Permission denied'"
    ));
    let text = policy(t);
    assert_eq!(output.err(), "clean\n", "{text}");
    assert_eq!(
        output.expect_success(),
        "built\nbuilt\nbuilt\n7\n",
        "{text}"
    );
    assert!(
        !text.contains("/tmp") && text.matches('/').count() < 30,
        "{text}"
    );
}

fn learning_adds_to_a_policy_and_leaves_its_rules(t: &Test) {
    let rule = "[[syscalls.rule]] # never\nnames = ['mkdir']\naction = 'kill'\n";
    let deny = "[files]\ndeny = ['secret']\n";
    t.write("p.toml", format!("# Mine.\nversion = 1\n{deny}{rule}"));
    t.write("secret", "\n");
    t.compile("observed", Link::Static);
    let learn = "vmpl policy learn -o p.toml --";
    let errors = t.sh(format!("{learn} ./observed mkdir new")).exits(0).err();
    assert!(errors.contains("would have killed the sandbox for mkdir"));
    learn_and_repeat(t, "./observed talk 4005");
    // A run that dies teaches too.
    let script = "read a </etc/passwd; read a <secret; kill -INT $$";
    let errors = t.sh(format!("{learn} sh -c '{script}'")).exits(130).err();
    assert!(errors.contains("/secret once (`deny` in"), "{errors}");
    let text = policy(t);
    assert!(
        text.starts_with("# Mine.\n") && text.contains(rule),
        "{text}"
    );
    assert!(
        text.contains("\"?/etc/passwd\"") && text.contains("tcp:4005"),
        "{text}"
    );
    assert!(!text.contains("\"mkdir\""), "{text}");
    assert!(
        text.contains(deny) && text.matches("secret").count() == 1,
        "{text}"
    );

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
