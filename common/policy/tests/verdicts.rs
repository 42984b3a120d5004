//! What a compiled policy does to calls.

use vmpl_filter::Action::{self, Allow, Deny, Kill, Log};
use vmpl_filter::Filter;
use vmpl_policy::{Call, Origin, Policy};

const EPERM: Action = Deny(1);
const EACCES: Action = Deny(13);
const ENOSYS: Action = Deny(38);

fn parse(body: &str) -> Policy {
    Policy::parse(&format!("version = 1\n{body}"), "p.toml").unwrap()
}

fn shipped(name: &str) -> Policy {
    let path = format!("{}/../../policies/{name}", env!("CARGO_MANIFEST_DIR"));
    let source = vmpl_policy::Source::read(path.as_ref()).unwrap();
    source.parse().unwrap()
}

/// By number, to beyond the end of the table.
fn actions(policy: &Policy) -> Vec<Action> {
    let bytes = policy.compile();
    let filter = Filter::parse(&bytes).unwrap();
    (0..600).map(|n| filter.judge(n, &[0; 6]).action).collect()
}

fn number(name: &str) -> usize {
    Call::from_name(name).expect(name).number()
}

#[track_caller]
fn assert_all(policy: &Policy, names: &str, expected: Action) {
    let actions = actions(policy);
    for name in names.split_whitespace() {
        assert_eq!(actions[number(name)], expected, "{name}");
    }
}

#[test]
fn rules_come_in_order_then_allow_then_the_default() {
    let policy = parse(
        "[syscalls]
        allow = ['read', 'mkdir']
        [[syscalls.rule]]
        names = ['rmdir']
        action = 'log'
        [[syscalls.rule]]
        names = ['rmdir', 'mkdir']
        action = 'deny'",
    );
    let bytes = policy.compile();
    for (name, action, origin) in [
        ("rmdir", Log, Origin::Rule { line: 4 }),
        ("mkdir", EPERM, Origin::Rule { line: 7 }),
        ("read", Allow, Origin::AllowList),
        ("write", ENOSYS, Origin::Default),
        ("exit", Allow, Origin::Guard),
    ] {
        let filter = Filter::parse(&bytes).unwrap();
        let verdict = filter.judge(number(name) as u64, &[0; 6]);
        assert_eq!(verdict.action, action, "{name}");
        assert_eq!(policy.origin(verdict.rule), Some(origin), "{name}");
    }
}

#[test]
fn an_errno_is_a_name_an_alias_or_a_number() {
    for (errno, expected) in [("'EACCES'", 13), ("'enotsup'", 95), ("0x1c", 28)] {
        let rule = format!("{{ names = ['mkdir'], action = 'deny', errno = {errno} }}");
        let policy = parse(&format!("syscalls.rule = [{rule}]"));
        assert_all(&policy, "mkdir", Deny(expected));
    }
}

#[test]
fn guards_hold_under_every_default_and_group() {
    for body in [
        "default = 'allow'",
        "default = 'deny'",
        "default = 'kill'",
        "allow = ['@known']",
        "rule = [{ names = ['@known'], action = 'kill' }]",
        "rule = [{ names = ['@known'], action = 'log' }]",
        "rule = [{ names = ['@module', 'io_uring_setup'], action = 'deny' }]",
    ] {
        let policy = parse(&format!("[syscalls]\n{body}"));
        assert_all(
            &policy,
            "exit exit_group rt_sigreturn restart_syscall rseq",
            Allow,
        );
        let absent = "io_uring_setup io_uring_enter io_uring_register modify_ldt map_shadow_stack";
        assert_all(&policy, absent, ENOSYS);
        let privileged = "iopl ioperm init_module finit_module delete_module kexec_load
            kexec_file_load reboot bpf perf_event_open swapon swapoff";
        assert_all(&policy, privileged, EPERM);
        let actions = actions(&policy);
        assert!(
            (336..424).chain(463..600).all(|n| actions[n] == ENOSYS),
            "{body}"
        );
    }
}

#[test]
fn a_missing_section_is_the_built_in_one_and_an_empty_one_allows_nothing() {
    assert_eq!(actions(&parse("")), actions(&Policy::built_in()));
    assert_eq!(
        actions(&shipped("default.toml")),
        actions(&Policy::built_in())
    );
    assert_all(&parse("[syscalls]"), "read write", ENOSYS);
}

#[test]
fn the_built_in_policy_stays_out_of_the_way_of_ordinary_programs() {
    let policy = Policy::built_in();
    let ordinary =
        "clone3 ptrace seccomp pkey_alloc pkey_mprotect membarrier process_vm_readv mbind
        move_pages set_mempolicy faccessat2 statx openat2 close_range unshare mincore chroot
        landlock_restrict_self adjtimex futex_waitv personality mseal";
    assert_all(&policy, ordinary, Allow);
    assert_all(
        &policy,
        "mount setns keyctl settimeofday open_by_handle_at",
        EPERM,
    );

    // Whatever gets ENOSYS is kept out of the summary, so nothing that matters may.
    let known = actions(&parse("syscalls.allow = ['@known']"));
    let obsolete = actions(&parse(
        "syscalls.allow = ['@obsolete', 'lookup_dcookie', 'nfsservctl']",
    ));
    let built_in = actions(&policy);
    for call in Call::all() {
        let n = call.number();
        let expected = obsolete[n] == Allow && known[n] == Allow || known[n] == ENOSYS;
        assert!(built_in[n] != ENOSYS || expected, "{call}");
    }
}

#[test]
fn the_examples_do_what_their_comments_say() {
    let compute = shipped("compute.toml");
    assert_all(&compute, "execve clone fork", EPERM);
    assert_all(&compute, "clone3 mkdir unlink", ENOSYS);
    assert_all(&compute, "socket socketpair", EACCES);
    let no_network = shipped("no-network.toml");
    assert_all(&no_network, "clone3 execve", Allow);
    assert_all(&shipped("web-server.toml"), "execve execveat", Kill);
    let watch = shipped("watch.toml");
    assert_all(&watch, "ptrace mount", Kill);
    assert_all(&watch, "execve connect unlinkat", Log);
}

#[test]
fn the_expansion_is_a_policy_with_the_same_meaning() {
    let strict = parse(
        r#"[code]
        execute_only = 'strict'
        require_rmp = true
        readable = [{ file = "/a\"\\\n\u009b" }, { file = '/b', range = '0X1F - 0x3000' }]"#,
    );
    assert_eq!(strict.code.readable[1].range, Some(0x1f..0x3000));
    let repeats_a_guard = parse("syscalls.rule = [{ names = ['bpf'], action = 'deny' }]");
    for policy in [
        strict,
        repeats_a_guard,
        shipped("compute.toml"),
        shipped("watch.toml"),
    ] {
        let text = policy.to_string();
        assert!(!text.contains('@'));
        let again = Policy::parse(&text, "expanded").unwrap();
        assert_eq!(actions(&again), actions(&policy));
        // It spells the default out.
        assert_eq!(
            again.code,
            vmpl_policy::Code {
                is_named: true,
                ..policy.code
            }
        );
    }
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let plain = "version = 1\n[syscalls]\nallow = [\"read\", \"@signal\"]\n\
        [[syscalls.rule]]\nnames = [\"mkdir\"]\naction = \"deny\"\nerrno = \"EACCES\"\n";
    let inline = "version=1\nsyscalls={allow=['READ','@Signal',],\
        rule=[{names=['MKDIR'],action='Deny',errno='eacces'}]}";
    let expected = actions(&Policy::parse(plain, "p").unwrap());
    for text in [
        format!("\u{feff}{plain}"),
        plain.replace('\n', "\r\n"),
        plain.replace(' ', "\t"),
        plain.replace('"', "'"),
        inline.to_owned(),
    ] {
        assert_eq!(
            actions(&Policy::parse(&text, "p").unwrap()),
            expected,
            "{text}"
        );
    }
}

/// A change here changes what people's policies allow.
#[test]
fn the_groups_of_version_1_are_frozen() {
    let groups = "aio basic-io chown clock cpu-emulation debug default file-system io-event ipc
        keyring known memlock module mount network-io obsolete pkey privileged process raw-io reboot
        resources sandbox setuid signal swap sync system-service timer";
    let mut digest = 0u64;
    for group in groups.split_whitespace() {
        for action in actions(&parse(&format!("syscalls.allow = ['@{group}']"))) {
            digest = digest
                .wrapping_mul(31)
                .wrapping_add((action == Allow).into());
        }
    }
    assert_eq!(digest, 10274412660261789290);
}
