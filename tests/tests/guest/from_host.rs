//! What `vmpl run` on the host carries into a fresh guest, and what it brings back.

use std::fs;
use std::process::Command;

use serde_json::json;
use vmpl_tests::{Test, Trial, trials};

use crate::auto_code::{LIBC, json_lines, pages};
use crate::boot::after_start;
use crate::observation::assert_shows;
use crate::policy::{DENY, write_rule};

pub fn trials() -> Vec<Trial> {
    trials![
        the_policy_and_variables_go_in_and_the_log_and_report_come_out,
        a_run_is_traced_probed_and_audited_and_the_images_limits_bind_it,
    ]
}

/// Runs `vmpl` with `arguments`, which a shell reads, in a directory beneath the test's. So the
/// guest sees none of the test's files.
fn from_below(t: &Test, arguments: &str) -> Command {
    let inner = t.dir().join("inner");
    fs::create_dir_all(&inner).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!(r#"exec "$0" {arguments}"#)]);
    shell.arg(t.vmpl_command().get_program()).current_dir(inner);
    shell.env("PATH", vmpl_tests::SYSTEM_PATH);
    shell
}

fn the_policy_and_variables_go_in_and_the_log_and_report_come_out(t: &Test) {
    write_rule(t, &["mkdir"], &format!("{DENY}\n[code]"));
    let options = "--report ../report --env=PATH=$PWD --env='A=-- b' --env=LD_PRELOAD=absent.so";
    // Its stdin is open only for writing, as under nohup.
    let mut vmpl = from_below(t, &format!("run {options} program 0>/dev/null"));
    vmpl.envs([("VMPL_POLICY", "../p.toml"), ("VMPL_LOG", "../log")]);
    t.write_script(
        "inner/program",
        r#"#!/bin/sh
        unset LD_PRELOAD; PATH=/usr/bin; exec 2>/dev/null
        echo "$A"; id -u; read line || echo no input
        for fd in 3 4 5 6 7 8 9 10 11 12 13 14 15 16; do
            echo forged >/proc/$PPID/fd/$fd && echo $fd
        done
        mkdir -m 27 x || exit 7"#,
    );
    let output = after_start(t.run(&mut vmpl, b"")).exits(7);
    let uid = rustix::process::geteuid().as_raw();
    assert_eq!(output.out(), format!("-- b\n{uid}\nno input\n"));

    // The loader complains in each process that has the variable, and the supervisor has it not.
    let errors = output.err();
    let (loader, summary) = errors.split_once('\n').unwrap();
    assert!(loader.contains("absent.so") && !summary.contains("absent.so"));
    assert_shows(
        summary,
        &[
            "vmpl: denied mkdir once with EROFS (the rule at ../p.toml:4)\n\
             vmpl:   to allow it, make the rule at line 4 allow it\n",
            "vmpl: the rule at ../p.toml:4 denies mkdir but leaves mkdirat, which can do the same\n",
        ],
    );

    let log = json_lines(t, "log");
    assert!(log.iter().all(|line| line["version"] == 1));
    assert_eq!(log[0]["policy"], "../p.toml");
    let denial = log.iter().find(|line| line["call"] == "mkdir").unwrap();
    for (key, value) in [
        ("action", json!("deny")),
        ("errno", json!("EROFS")),
        ("line", json!(4)),
    ] {
        assert_eq!(denial[key], value);
    }
    assert_eq!(denial["args"][1], "0x17");
    assert_eq!(log[log.len() - 1]["dropped"], 0);
    assert!(pages(&json_lines(t, "report")[0], LIBC).0 > 0);
}

fn a_run_is_traced_probed_and_audited_and_the_images_limits_bind_it(t: &Test) {
    t.write("image.toml", "version = 1\nlimits.tasks = 1");
    let own = "version = 1\nfiles.read = ['/usr', '/etc']\nlimits.tasks = 100";
    t.write("p.toml", own);
    t.vmpl(["image", "build", "-o", "my.igvm", "--policy=image.toml"])
        .expect_success();
    let options =
        "--image=../my.igvm -p ../p.toml --audit --trace=../trace --probe libc.so.6:chdir";
    // Its stdin is a directory.
    let script = "cd /usr; : >/dev/null; read line; (echo forked); :";
    let mut vmpl = from_below(t, &format!("run {options} -- sh -c '{script}' </usr"));
    let output = t.run(&mut vmpl, b"").exits(2);
    assert_eq!(output.out(), "");
    assert_shows(
        &output.err(),
        &[
            "is not enforced",
            "fork",
            "would have denied writing /dev/null",
        ],
    );
    assert_shows(
        &fs::read_to_string(t.dir().join("trace")).unwrap(),
        &[
            "probe libc.so.6:chdir(0x",
            "chdir(\"/usr\") = 0\n",
            "read(0, ",
            " = -1 EISDIR\n",
        ],
    );
}
