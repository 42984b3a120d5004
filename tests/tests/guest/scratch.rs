//! `--share DIR:scratch` and `--changes`.

use vmpl_tests::{Test, Trial, trials};

use crate::boot::assert_message;
use crate::host_shell::{read, sh};

pub fn trials() -> Vec<Trial> {
    trials![
        the_host_stays_as_it_was_and_the_changes_are_kept,
        bad_usage_is_an_error_before_the_boot;
        long:
        root_cannot_write_through_and_a_time_limit_loses_nothing,
    ]
}

const TREE: &str = "mkdir -p tree/{work,gone,moved,emptied,.git}; cd tree
    for name in edited same touched deleted mode gone/a moved/a emptied/{a,b} .git/config; do
        echo old >$name
    done
    cp /bin/echo program; ln -s same link; cp -a . ../before";

const WORK: &str =
    "cd ..; echo new >edited; echo old >same; touch touched; rm -r deleted gone emptied
    chmod +x mode; mv moved renamed; mkdir emptied empty; echo old >emptied/a; ln -sf edited link
    echo 1 >work/one; ln work/one work/two; echo hook >>.git/config; mkfifo pipe
    cp program copy; ./program runs; ./copy runs; rm copy; cat edited renamed/a; kill -TERM $$";

/// The guest also has to grow for this policy, which spares a boot.
fn the_host_stays_as_it_was_and_the_changes_are_kept(t: &Test) {
    t.write("p.toml", "version = 1\nlimits.memory = '1GiB'\n");
    let run = "vmpl run --timeout 200 -p ../../p.toml --share ..:scratch --changes ../../out";
    let script =
        format!("{TREE}; cd work; {run} -- sh -ec 'grep MemTotal /proc/meminfo >&2; {WORK}'");
    let output = sh(t, &script).exits(143);
    assert_eq!(output.out(), "runs\nruns\nnew\nold\n");
    let kib: u64 = output
        .err()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap();
    assert!(kib > 1 << 20, "{output:?}");

    sh(
        t,
        "diff -r --no-dereference before tree; test ! -x tree/mode -a -x out/mode",
    )
    .exits(0);
    assert_eq!(
        sh(
            t,
            "cd out; find -mindepth 1 -printf '%P:%y\\n' | sort | xargs"
        )
        .expect_success(),
        ".git.vmpl/config:f .git.vmpl:d .wh.deleted:f .wh.gone:f .wh.moved:f edited:f \
         emptied/.wh.b:f emptied:d empty:d link:l mode:f renamed/a:f renamed:d \
         work/one:f work/two:f work:d\n"
    );
    let texts = ["link", "renamed/a", ".git.vmpl/config"].map(|it| read(t, &format!("out/{it}")));
    assert_eq!(texts, ["new\n", "old\n", "old\nhook\n"]);
    sh(t, "test out/work/one -ef out/work/two").exits(0);
}

fn bad_usage_is_an_error_before_the_boot(t: &Test) {
    sh(t, "mkdir full empty; touch full/file; ln -s empty link").exits(0);
    for (options, part) in [
        ("--changes new", "needs a scratch share"),
        ("--share .:scratch --changes full", "not empty"),
        ("--share .:scratch --changes link", "symbolic link"),
        ("--share .:scratch --changes missing/new", "No such file"),
    ] {
        assert_message(
            sh(t, &format!("vmpl run --qemu /bin/false {options} true")),
            125,
            part,
        );
    }
}

fn root_cannot_write_through_and_a_time_limit_loses_nothing(t: &Test) {
    let script = "mkdir a b; vmpl boot --timeout 10 --share a:scratch --share b:scratch --changes out \
        -- sh -c 'echo 1 >a/x; echo 2 >b/x; umount -l a; touch a/y; sleep 1000'";
    let output = sh(t, script).exits(124);
    assert!(output.err().contains("Read-only"), "{output:?}");
    assert_eq!(
        sh(t, "find a b out -type f | sort; cat out/?/x").out(),
        "out/a/x\nout/b/x\n1\n2\n"
    );
}
