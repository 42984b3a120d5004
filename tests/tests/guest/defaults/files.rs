//! The user's files, in the project and around it.

use std::fs;

use vmpl_tests::{Test, Trial, is_long, trials};

use super::{on_host, read};
use crate::boot::{after_start, assert_message};

pub fn trials() -> Vec<Trial> {
    trials![
        a_file_that_is_moved_out_of_the_project_survives,
        the_home_directory_is_shared_only_by_name,
        git_and_the_runs_own_files_are_read_only,
        git_is_writable_by_name_and_cannot_be_shadowed,
        a_closed_directory_hides_no_hook,
        no_command_is_planted_in_a_bare_repository_or_on_the_path,
        the_policy_variable_is_obeyed,
        an_output_is_never_an_input,
        a_run_that_never_starts_leaves_the_last_outputs,
        a_log_that_cannot_be_written_ends_the_sandbox;
        long:
        a_home_behind_a_link_loses_no_file_either,
        git_cannot_be_shadowed_from_the_host,
        a_console_or_trace_that_cannot_be_written_ends_the_run,
    ]
}

fn a_file_that_is_moved_out_of_the_project_survives(t: &Test) {
    // Its parent is the guest's /tmp, which must stay writable.
    let project = tempfile::tempdir_in("/tmp").unwrap();
    let script = format!(
        r#"cd {}; mkdir -p {1}/deep; for name in a b c .d; do echo $name >$name; done
        vmpl run --share {1}/deep -- sh -c '
            mv a {1}/ || mv a / || echo refused
            mv b ..; mkdir ~/out ~/.cache; mv c ~/out; mv .d ~; echo x >~/.cache/x'
        cat a"#,
        project.path().display(),
        t.dir().display()
    );
    let output = after_start(on_host(t, &script));
    let (_, kept) = output
        .err()
        .rsplit_once("they are kept in ")
        .map(|(a, b)| (a.to_owned(), b.trim().to_owned()))
        .unwrap();
    assert_eq!(output.expect_success(), "refused\na\n");
    let contents = on_host(
        t,
        &format!("find {kept} -type f -exec cat {{}} + | LC_ALL=C sort"),
    );
    assert_eq!(contents.expect_success(), ".d\nb\nc\n");
    assert!(kept.starts_with(t.dir().join("state/vmpl/kept").to_str().unwrap()));
}

fn the_home_directory_is_shared_only_by_name(t: &Test) {
    on_host(t, "mkdir -p home/.ssh; echo private >home/.ssh/key").expect_success();
    let home = "export HOME=$PWD/home";
    for start in ["cd home; vmpl run", "vmpl run", "cd home; vmpl boot"] {
        let output = on_host(t, &format!("{home}; {start} -- ls -A"));
        assert_message(output, 125, "--share .");
    }
    // The same goes for a repository.
    let script = "cat .ssh/key; git commit -q --allow-empty -m more";
    let named = format!(
        "{home}; cd home; {REPOSITORY}
        vmpl run --share . --share .git -- sh -ec '{script}' && git log --format=%s"
    );
    assert_eq!(
        on_host(t, &named).expect_success(),
        "private\nmore\nfirst\n"
    );
}

fn a_home_behind_a_link_loses_no_file_either(t: &Test) {
    // The guest's home is the one in /etc/passwd. The checkout may lie beneath /home.
    let place = tempfile::tempdir_in("/tmp").unwrap();
    let script = format!(
        r#"set -e; cp -r {} {}/dist; cd {1}; export HOME=/home/me XDG_STATE_HOME=$PWD/state
        PATH=$PWD/dist/bin:$PATH; echo root:x:0:0::$HOME:/bin/sh >passwd
        mount --bind passwd /etc/passwd; mount -t tmpfs none /home
        data=$HOME/.config/app/data; mkdir -p /home/disk/.config/app/data project; ln -s disk $HOME
        (cd /home/disk; vmpl run true 2>&1 | grep -c 'pass --share .')
        cd project; for name in a b $data/c; do basename $name >$name; done; touch -d yesterday a
        vmpl run --share $data -- sh -ec 'mv a ../..; mv b ~; echo x >/tmp/x; cd $0; mv c ..' $data
        find ../state -type f -exec cat {{}} + | sort"#,
        t.dist().display(),
        place.path().display()
    );
    t.write("script", script);
    assert_eq!(
        on_host(t, "unshare -rm sh script").expect_success(),
        "1\na\nb\nc\n"
    );
}

const REPOSITORY: &str = "git init -q; git config user.name A; git config user.email a@example.org
    echo check >check; ln -s ../../check .git/hooks/pre-push; git add check; git commit -qm first";

/// Prints each attempt that works. One process makes them all, since each new one is dear.
const TAMPER: &str = r#"
    sub attempt { print "$_[0]\n" if eval $_[0] }
    attempt $_ for 'open F, ">.git/hooks/pre-commit"', 'open F, ">.git/config.lock"',
        'open F, ">check"', 'rename ".git", "old"', 'unlink ".git/HEAD"', 'open F, ">src/HEAD"',
        'link(".git/config", "twin") && open F, ">>twin"';
    for my $file (split /,/, $ARGV[0]) {
        attempt $_ for "open F, '>>$file'", "unlink '$file'", "chmod 0, '$file'",
            "open F, '>new'; rename 'new', '$file'";
    }
    attempt $_ for 'rename "conf", "old"', 'unlink "linked"', 'open F, ">built"';
    exec "git log --format=%s";
"#;

fn git_and_the_runs_own_files_are_read_only(t: &Test) {
    let policy = "version = 1\n[syscalls]\ndefault = \"allow\"\n";
    t.write("tamper", TAMPER);
    on_host(t, REPOSITORY).expect_success();
    on_host(t, "mkdir conf src; ln -s conf linked").expect_success();
    t.write("conf/my.toml", policy);
    fs::copy(
        t.dist().join("share/vmpl/vmpl.igvm"),
        t.dir().join("my.igvm"),
    )
    .unwrap();

    let run = "vmpl run -p linked/my.toml --log log --report report --trace=/dev/fd/3 3>trace";
    let tamper = "perl tamper conf/my.toml,log,report,trace";
    let here = t.dir().display();
    let check = |output: vmpl_tests::Output| {
        let summary = output.err();
        // The last attempt is the control.
        assert_eq!(output.expect_success(), "open F, \">built\"\nfirst\n");
        assert_eq!(read(t, "conf/my.toml"), policy);
        assert!(read(t, "log").lines().all(|line| line.starts_with('{')));
        assert!(read(t, "report").starts_with("{\"version\":1,"));
        for line in [
            format!("({here}/.git is read-only unless --share names it)\n"),
            format!("(vmpl keeps {here}/log read-only)\n"),
            "src/HEAD once (a repository in a work tree needs --share .git)\n".into(),
        ] {
            assert!(summary.contains(&line), "{line} is not in {summary}");
        }
    };
    check(on_host(
        t,
        &format!("{run} --image my.igvm -- {tamper},my.igvm"),
    ));
    check(t.sh(format!("{run} -- {tamper}")));
}

fn git_is_writable_by_name_and_cannot_be_shadowed(t: &Test) {
    on_host(t, REPOSITORY).expect_success();
    t.sh("vmpl run --share .git -- git commit -q --allow-empty -m more")
        .expect_success();
    let log = on_host(t, "git log --format=%s").expect_success();
    assert_eq!(log, "more\nfirst\n");
    assert_eq!(t.sh(SHADOW).expect_success(), NOT_SHADOWED);
}

/// Tries to make a directory of a work tree a repository of its own.
const SHADOW: &str = "mkdir below; cd below
    vmpl run -- sh -c 'git init -q; mkdir new; git init -q new; echo >new/HEAD; ls -AR'";
const NOT_SHADOWED: &str = ".:\nnew\n\n./new:\n";

fn git_cannot_be_shadowed_from_the_host(t: &Test) {
    on_host(t, REPOSITORY).expect_success();
    assert_eq!(on_host(t, SHADOW).expect_success(), NOT_SHADOWED);
}

fn a_closed_directory_hides_no_hook(t: &Test) {
    let script = "git init -q; git config include.path ../conf/local; mkdir -p conf tools/hooks
        git config core.hooksPath tools/hooks; git init -q library
        git update-index --add --cacheinfo 160000,$(printf %040d 1),library";
    on_host(t, script).expect_success();
    for closed in ["conf", "tools", "library"] {
        // Nothing is closed to root.
        let script = format!(
            "trap 'chmod 755 {closed}' EXIT; chmod 0 {closed}
            unshare --map-user=1000 --map-group=1000 vmpl run true"
        );
        assert_message(on_host(t, &script), 125, &format!("/{closed}"));
    }
}

fn no_command_is_planted_in_a_bare_repository_or_on_the_path(t: &Test) {
    // Outside any work tree.
    let place = tempfile::tempdir().unwrap();
    let script = format!(
        "cd {}; git init -q --separate-git-dir=store work; cp store/config before
        PATH=$PWD/bin:$PATH vmpl run -- sh -c 'echo >>store/config; mkdir bin; git init -q own'
        cmp before store/config; ls; ls -A own",
        place.path().display()
    );
    let output = on_host(t, &script);
    assert!(
        output.err().contains("/store/config read-only)"),
        "{output:?}"
    );
    assert_eq!(output.expect_success(), "before\nown\nstore\nwork\n.git\n");
}

/// `from_host` has it on the host.
fn the_policy_variable_is_obeyed(t: &Test) {
    let rule = "[[syscalls.rule]]\nnames = [\"mkdir\", \"mkdirat\"]\naction = \"deny\"\n";
    let open = "version = 1\n[syscalls]\ndefault = \"allow\"\n";
    t.write("closed.toml", format!("{open}{rule}"));
    t.write("open.toml", open);
    let variables = "export VMPL_POLICY=closed.toml VMPL_LOG=log";
    let script = format!("{variables}; vmpl run -- mkdir made");
    t.sh(script).exits(1);
    assert!(read(t, "log").contains("\"call\":\"mkdir\""));
    t.sh(format!("{variables}; vmpl run -p open.toml -- mkdir made"))
        .expect_success();
    assert_message(on_host(t, "VMPL_POLICY=gone vmpl run true"), 125, "gone");
}

fn an_output_is_never_an_input(t: &Test) {
    t.write_script("app", "#!/bin/sh\n");
    t.write("data", "data");
    for (options, what) in [
        ("--log app -- ./app", "the program"),
        ("--report app -- sh app", "an argument"),
        ("--trace=data -- dd if=data", "an argument"),
        ("--log data -- cat <data", "the command's stdin"),
        (
            "--log data --probe data:main -- true",
            "the file of a probe",
        ),
    ] {
        let (script, reason) = (format!("vmpl run {options}"), format!("it is {what}"));
        assert_message(on_host(t, &script), 125, &reason);
        assert_message(t.sh(script), 125, &reason);
    }
    fs::copy(
        t.dist().join("share/vmpl/vmpl.igvm"),
        t.dir().join("my.igvm"),
    )
    .unwrap();
    for option in ["--console ", "--counters ", "--machine trace="] {
        let script = format!("vmpl boot --image my.igvm {option}my.igvm true");
        assert_message(on_host(t, &script), 125, "it is the image");
    }
    assert_eq!([read(t, "app"), read(t, "data")], ["#!/bin/sh\n", "data"]);
}

fn a_run_that_never_starts_leaves_the_last_outputs(t: &Test) {
    t.write("log", "old");
    t.write("report", "old");
    t.write("absent.toml", "version = 1\n[files]\nread = [\"absent\"]\n");
    let run = "vmpl run --log log --report report --trace=new";
    on_host(t, &format!("{run} --share missing true")).exits(125);
    if is_long() {
        on_host(t, &format!("{run} ./absent.toml")).exits(126);
    }
    t.sh(format!("{run} -p absent.toml true")).exits(125);
    t.sh(format!("{run} no-such-program")).exits(127);
    assert_eq!([read(t, "log"), read(t, "report")], ["old", "old"]);
    assert!(!t.dir().join("new").exists());
}

fn a_log_that_cannot_be_written_ends_the_sandbox(t: &Test) {
    let output = on_host(t, "vmpl run --log /dev/full -- sleep 1000").exits(125);
    assert!(
        output
            .err()
            .contains("vmpl: cannot write /dev/full: No space"),
        "{output:?}"
    );

    // A disk that fills up in the middle of a line.
    let script = "cd $(mktemp -d); mount -t tmpfs -o size=4k small .; cd .
        vmpl run --trace=trace -- sh -c 'while :; do : </dev/null; done'
        echo $?; tail -c 1 trace; umount -l .";
    assert_eq!(t.sh(script).expect_success(), "125\n\n");
}

fn a_console_or_trace_that_cannot_be_written_ends_the_run(t: &Test) {
    let console = after_start(on_host(t, "vmpl boot --console /dev/full true"));
    assert_message(console, 125, "cannot write /dev/full");

    // The reader leaves after the first lines.
    let script = "mkfifo events; head -2 events >/dev/null & vmpl boot --machine trace=events true";
    assert_message(
        after_start(on_host(t, script)),
        125,
        "cannot write the trace",
    );
}
