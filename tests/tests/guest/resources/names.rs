//! `deny` and `create` in `[files]`, which the module enforces by name.

use std::fs;
use std::thread;

use vmpl_tests::{Test, Trial, trials, wait_until};

use super::{AS_USER, ENTRIES, LIBRARIES, assert_all_pass_by_default, assert_steps, beside_policy};
use crate::policy::assert_never_ran;

pub fn trials() -> Vec<Trial> {
    trials![
        deny_holds_by_whichever_way_a_file_is_reached,
        deny_holds_across_mounts_and_for_what_appears_later,
        the_summary_names_deny_and_gives_no_advice,
        create_opens_a_name_and_nothing_beside_it,
        deny_and_create_hold_in_a_scratch_share,
        an_earlier_run_cannot_loosen_them,
        deny_and_create_hold_in_an_enclave;
        long:
        deny_and_create_hold_in_a_share_that_the_host_changes,
    ]
}

fn denying() -> String {
    format!(
        "[files]\nread = [{LIBRARIES}, '/proc', 'app/.env']\nwrite = ['.']\nexec = ['.']\n\
         deny = ['app/.env', 'keys', 'absent', 'no/such', 'via', 'socket', '~/token']"
    )
}

const SECRETS: &str = "mkdir -p app keys/deep me spare; export HOME=$PWD/me
    touch app/.env app/open keys/deep/key target me/token plain; cp /bin/true keys; cp /bin/true .
    ln -s app/.env soft; ln app/.env hard; ln keys/deep/key alias; ln -s target via; chown -R 12:12 .;";

/// What an enclave must refuse too.
const DENIED: [(&str, &str); 31] = [
    ("read=app/open", "ok"),
    ("exec=./true", "ok"),
    ("read=app/.env", "EACCES"),
    ("write=app/.env", "EACCES"),
    ("truncate=app/.env", "EACCES"),
    ("open-truncating=app/.env", "EACCES"),
    ("chmod=app/.env", "EACCES"),
    ("read=soft", "EACCES"),
    ("read=hard", "EACCES"),
    ("read=me/token", "EACCES"),
    ("read=keys", "EACCES"),
    ("read=keys/deep/key", "EACCES"),
    ("read=alias", "EACCES"),
    ("exec=keys/true", "EACCES"),
    ("write=keys/new", "EACCES"),
    ("read=target", "EACCES"),
    ("link=app/.env,copy", "EACCES"),
    ("rename=keys/deep,out", "EACCES"),
    ("exchange=app/open,app/.env", "EACCES"),
    ("rename=app/open,app/.env", "EACCES"),
    ("unlink=app/.env", "EACCES"),
    ("unlink=via", "EACCES"),
    ("rename=app,moved", "EBUSY"),
    ("write=absent", "EACCES"),
    ("rename=plain,absent", "EACCES"),
    ("symlink=spare,no", "EACCES"),
    ("rename=spare,no", "EBUSY"),
    ("mkdir=no", "ok"),
    ("write=no/other", "ok"),
    ("mkdir=no/such", "EACCES"),
    ("rename=no,yes", "EBUSY"),
];

fn deny_holds_by_whichever_way_a_file_is_reached(t: &Test) {
    let others = [
        ("read=/proc/self/fd/7", "EACCES"),
        ("write-fd=7", "ok"),
        ("read=root/app/.env", "EACCES"),
        ("read=root/app/open", "ok"),
        ("connect=socket", "EACCES"),
        ("connect=other", "ok"),
    ];
    let start = format!(
        "{SECRETS} exec 7>>app/.env; ln -s /proc/self/root$PWD root
        $attempt serve=socket serve=other --"
    );
    let run = "vmpl run -p $VMPL_POLICY --keep-fd 7 -- $attempt";
    for (entry, user) in [(run, ""), (ENTRIES[1], AS_USER), (ENTRIES[2], "")] {
        let launch = format!("{start} {user} {entry}");
        assert_steps(t, &denying(), &launch, &[&others[..], &DENIED].concat());
    }
    let launch = format!("{start} {run}");
    assert_all_pass_by_default(t, &launch, &[&others[..], &DENIED[..16]].concat());
}

fn deny_holds_across_mounts_and_for_what_appears_later(t: &Test) {
    let policy = format!(
        "[files]\nread = [{LIBRARIES}]\nwrite = ['.']\ndeny = ['keys', 'late', 'replaced']"
    );
    // The sandbox has begun when it opens the first FIFO, and waits at the second.
    let launch = "mkdir -p keys/rw keys/ro keys/inner source view; mkfifo begun changed
        touch replaced source/a keys/inner/a
        (: >begun; touch late new; mv new replaced; : >changed) >/dev/null 2>&1 &
        unshare -m sh -ec 'mount -t tmpfs none keys/rw; touch keys/rw/a
        mount --bind -o ro source keys/ro; mount --bind keys/inner view
        exec \"$@\"' -";
    let steps = [
        ("read=begun", "ok"),
        ("read=changed", "ok"),
        ("read=late", "EACCES"),
        ("read=replaced", "EACCES"),
        ("read=keys/rw/a", "EACCES"),
        ("read=keys/ro/a", "EACCES"),
        ("read=view/a", "EACCES"),
    ];
    assert_steps(t, &policy, &format!("{launch} {}", ENTRIES[0]), &steps);
}

/// Of a run that tries `app/.env` by two names, and to move `app`.
#[track_caller]
fn assert_named(summary: &str, verb: &str) {
    for line in [
        "reading HERE/hard and the like 2 times (`deny` in [files] has HERE/app/.env)",
        "removing HERE/app once (it leads to HERE/app/.env, which `deny` in [files] has)",
    ] {
        assert!(
            summary.contains(&format!("vmpl: {verb} {line}\n")),
            "{summary}"
        );
    }
    assert!(!summary.contains("to allow it"), "{summary}");
}

const NAMED: &str = "$attempt read=app/.env read=hard rename=app,moved 2>&1 | sed s,$here,HERE,g";

fn the_summary_names_deny_and_gives_no_advice(t: &Test) {
    let start = beside_policy(t, &denying()) + SECRETS;
    for (option, verb, result) in [
        ("", "denied", "EACCES"),
        ("--audit", "would have denied", "ok"),
    ] {
        let run = format!("vmpl run -p p.toml --log log {option} --");
        let script = format!("{start} {run} {NAMED}; grep -c 'null,.decided_by.:.deny' log");
        let text = t.sh(script).expect_success();
        assert_named(&text, verb);
        assert_eq!(
            text.lines().filter(|it| *it == result).count().min(2),
            2,
            "{text}"
        );
        assert!(text.ends_with("\n3\n"), "{text}");
    }
}

fn creating() -> String {
    format!(
        "[files]\nread = [{LIBRARIES}, 'source']\nwrite = ['single']\nexec = ['build/app', 'tool']\n\
         create = ['build', 'log', 'link', '~/.cache/tool', 'other/tmp.*']"
    )
}

const SOURCES: &str = "mkdir me other; export HOME=$PWD/me; touch source secret single other/a
    ln -s other link; cp /bin/true tool; cp /bin/true unlisted; chown -R 12:12 .;";

const CREATED: [(&str, &str); 39] = [
    ("mkdir=build", "ok"),
    ("mkdir=build/d", "ok"),
    ("write=build/d/a", "ok"),
    ("read=build/d/a", "ok"),
    ("chmod=build/d/a", "ok"),
    ("rename=build/d/a,log", "ok"),
    ("truncate=log", "ok"),
    ("unlink=log", "ok"),
    ("rmdir=build/d", "ok"),
    ("rmdir=build", "ok"),
    ("mkdir=build", "ok"),
    ("mkdir=other/tmp.Ab12", "ok"),
    ("write=other/tmp.Ab12/a", "ok"),
    ("write=other/tmp", "EACCES"),
    ("write=tmp.Ab12", "EACCES"),
    ("read=source", "ok"),
    ("write=single", "ok"),
    ("exec=./tool", "ok"),
    ("read=.", "EACCES"),
    ("read=secret", "EACCES"),
    ("read=link/a", "EACCES"),
    ("exec=./unlisted", "EACCES"),
    ("write=source", "EACCES"),
    ("truncate=source", "EACCES"),
    ("open-truncating=source", "EACCES"),
    ("chmod=source", "EACCES"),
    ("write=builder", "EACCES"),
    ("mkdir=other/build", "EACCES"),
    ("link=secret,log", "EACCES"),
    ("rename=secret,log", "EACCES"),
    ("rename=build,elsewhere", "EACCES"),
    ("unlink=single", "EACCES"),
    ("symlink=../other,me/.cache", "EACCES"),
    ("mkdir=me/.cache", "ok"),
    ("read=me/.cache", "ok"),
    ("mkdir=me/.cache/tool", "ok"),
    ("write=me/.cache/tool/a", "ok"),
    ("write=me/.cache/other", "EACCES"),
    ("read=me", "EACCES"),
];

fn create_opens_a_name_and_nothing_beside_it(t: &Test) {
    let mounts = "unshare -m sh -ec 'mkdir mounted; mount -t tmpfs none mounted; touch mounted/a; exec \"$@\"' -";
    let others = [
        ("read=mounted/a", "EACCES"),
        ("write=mounted/b", "EACCES"),
        ("pathless", "ok"),
    ];
    for (entry, user) in [(0, ""), (2, AS_USER)] {
        let launch = format!("{SOURCES} {mounts} {user} {}", ENTRIES[entry]);
        assert_steps(t, &creating(), &launch, &[&CREATED[..], &others].concat());
    }
}

fn an_earlier_run_cannot_loosen_them(t: &Test) {
    let lists =
        "create = ['tmp*'], read = ['/usr', '/run/vmpl/lib', '?tmp.log'], deny = ['app/.env']";
    let start = beside_policy(t, &format!("files = {{ {lists} }}"));
    let launch = format!("ln -s /etc tmp.log; {}", ENTRIES[0]);
    let output = t.sh(format!("{start} {launch} read=/etc/passwd")).out();
    assert_eq!(output, "EACCES\n");
    let output = t.sh(format!(
        "{start} mkdir -m 0 app; chown 12 app; {AS_USER} {} read=app",
        ENTRIES[0]
    ));
    assert_never_ran(t, output, "is yours, and cannot be searched");
}

fn deny_and_create_hold_in_an_enclave(t: &Test) {
    let guest = t.guest_with(&["--enclave", "--memory=512M"]);
    let run = "vmpl run --enclave --execute-only off -p p.toml --";
    for (policy, tree, steps) in [
        (denying(), SECRETS, &DENIED[..]),
        (creating(), SOURCES, &CREATED),
    ] {
        let names = Vec::from_iter(steps.iter().map(|step| step.0));
        let start = beside_policy(t, &policy) + tree;
        let script = format!(
            "stat --cached=never p.toml >&2; {start} {run} $attempt {}",
            names.join(" ")
        );
        let text = guest.sh(script).expect_success();
        assert_eq!(Vec::from_iter(names.into_iter().zip(text.lines())), steps);
    }
    let start = beside_policy(t, &denying()) + SECRETS;
    let script = format!("stat --cached=never p.toml >&2; {start} {run} {NAMED}");
    assert_named(&guest.sh(script).expect_success(), "denied");
}

fn deny_and_create_hold_in_a_share_that_the_host_changes(t: &Test) {
    let lists =
        "exec = ['/usr'], read = ['.'], create = ['begun'], deny = ['.env', 'late', 'way/key']";
    t.write("p.toml", format!("version = 1\nfiles = {{ {lists} }}"));
    let directory = t.dir();
    fs::hard_link(t.write(".env", "old\n"), directory.join("alias")).unwrap();
    let make_way = || {
        fs::create_dir(directory.join("way")).unwrap();
        fs::write(directory.join("way/key"), "secret\n").unwrap();
    };
    make_way();
    let script = "cat alias; mkdir begun other; until [ -e late ]; do sleep 0.1; done
        sleep 1; cat .env late way/key; echo done";
    let output = thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the program runs", || directory.join("begun").exists());
            fs::rename(directory.join("way"), directory.join("old")).unwrap();
            make_way();
            for name in [".env", "late"] {
                fs::write(directory.join("new"), "new\n").unwrap();
                fs::rename(directory.join("new"), directory.join(name)).unwrap();
            }
        });
        t.vmpl([
            "run",
            "--timeout=2m",
            "-p",
            "p.toml",
            "--",
            "sh",
            "-c",
            script,
        ])
    });
    assert_eq!(output.expect_success(), "done\n");
    assert!(!directory.join("other").exists());
}

/// overlayfs gives each hard link of the host's an inode of its own.
fn deny_and_create_hold_in_a_scratch_share(t: &Test) {
    let lists = "exec = ['/usr'], write = ['alias'], create = ['build'], deny = ['.env']";
    t.write("p.toml", format!("version = 1\nfiles = {{ {lists} }}"));
    fs::hard_link(t.write(".env", "secret\n"), t.dir().join("alias")).unwrap();
    let script = "cat .env alias; echo >>alias && echo changed; cat p.toml
        mkdir build; echo made >build/a; cat build/a";
    let run = ["run", "--timeout=2m", "--share=.:scratch", "-p", "p.toml"];
    let output = t.vmpl([&run[..], &["--", "sh", "-c", script]].concat());
    assert_eq!(output.expect_success(), "made\n");
}
