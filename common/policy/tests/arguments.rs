//! Rules on arguments, and what `[net]` and `jit = false` add to them.

use libc::{EACCES, ENOSYS, EOPNOTSUPP, EPERM, EPROTONOSUPPORT};
use vmpl_filter::{Action, Filter};
use vmpl_policy::{Call, Condition, Op, Origin, Policy, Undecided};

const PASS: i32 = 0;
const KILL: i32 = -1;

fn parse(body: &str) -> Result<Policy, String> {
    Policy::parse(&format!("version = 1\n{body}"), "p").map_err(|error| error.to_string())
}

fn rule(names: &str, args: &str, action: &str) -> String {
    format!("[[syscalls.rule]]\nnames = [{names}]\nargs = {{ {args} }}\naction = '{action}'\n")
}

/// Of a line like `ioctl 0 TIOCSTI`.
fn call(line: &str) -> (Call, [u64; 6]) {
    let mut words = line.split(' ');
    let call = Call::from_name(words.next().unwrap()).unwrap();
    let mut args = [0; 6];
    for ((arg, param), word) in args.iter_mut().zip(call.params()).zip(words) {
        *arg = param.parse(word).unwrap().cast_unsigned() as u64;
    }
    (call, args)
}

#[track_caller]
fn assert_judged(body: &str, cases: &[(&str, i32)]) {
    let policy = parse(body).unwrap();
    let (bytes, audit) = (policy.compile(), policy.compile_audit());
    for &(line, expected) in cases {
        let (call, args) = call(line);
        let judge = |bytes| {
            Filter::parse(bytes)
                .unwrap()
                .judge(call.number() as u64, &args)
        };
        let verdict = judge(&bytes);
        let outcome = match verdict.action {
            Action::Allow | Action::Log => PASS,
            Action::Deny(errno) => errno.into(),
            Action::Kill => KILL,
        };
        assert_eq!(outcome, expected, "{line}");
        assert_eq!(policy.verdict(call, &args), verdict, "{line}");
        let origin = policy.origin(verdict.rule);
        let guarded = matches!(origin, Some(Origin::Guard | Origin::Fallback));
        let audited = if expected == PASS || guarded {
            verdict.action
        } else {
            Action::Log
        };
        assert_eq!(
            (judge(&audit).action, judge(&audit).rule),
            (audited, verdict.rule),
            "{line}"
        );
    }
}

#[test]
fn an_argument_is_as_wide_as_the_kernel_takes_it() {
    let body = [
        rule("'ioctl'", "cmd = 'TIOCSTI'", "kill"),
        rule("'writev', 'mmap'", "fd = 3", "kill"),
        rule("'clone'", "flags = 'SIGCHLD'", "kill"),
        rule("'chmod'", "mode = 0o777", "kill"),
        rule("'lseek'", "offset = 1", "kill"),
        rule("'kill'", "pid = { max = 0 }", "kill"),
        rule("'setuid'", "uid = -1", "kill"),
    ];
    assert_judged(
        &format!("[syscalls]\ndefault = 'allow'\n{}", body.concat()),
        &[
            ("ioctl 0 TIOCSTI|0x100000000", KILL),
            ("writev 0x100000003", KILL),
            ("mmap 0 0 0 0 0x100000003", KILL),
            ("clone SIGCHLD|0x100000000", KILL),
            ("chmod 0 0x101ff", KILL),
            ("lseek 0 0x100000001", PASS),
            ("kill 0xffffffff", KILL),
            ("kill 0xffffffff00000001", PASS),
            ("setuid 0xffffffff", KILL),
            ("bpf", EPERM),
        ],
    );
}

#[test]
fn enosys_is_for_calls_that_are_never_named_or_would_hide_arguments() {
    let body = rule(
        "'clone', 'unshare'",
        "flags = { only_bits = ['CLONE_VM'] }",
        "allow",
    );
    assert_judged(
        &format!("[syscalls]\nallow = ['clone3', 'openat2']\n{body}"),
        &[
            ("clone CLONE_VM", PASS),
            ("unshare CLONE_NEWUSER", EPERM),
            ("statx", ENOSYS),
            ("clone3", ENOSYS),
            ("openat2", PASS),
        ],
    );
    let body = rule(
        "'openat'",
        "flags = { mask = 'O_ACCMODE', eq = 'O_RDONLY' }",
        "allow",
    );
    assert_judged(
        &format!("[syscalls]\ndefault = 'kill'\n{body}"),
        &[
            ("openat 0 0 O_CLOEXEC", PASS),
            ("openat 0 0 O_RDWR", KILL),
            ("openat2", ENOSYS),
            ("clone3", KILL),
        ],
    );
}

#[test]
fn the_built_in_policy_denies_only_the_ioctls_that_type() {
    let cases = [
        ("ioctl 0 TIOCSTI", EPERM),
        ("ioctl 0 TIOCLINUX", EPERM),
        ("ioctl 0 TCGETS", PASS),
    ];
    assert_judged("", &cases);
}

#[test]
fn net_closes_the_ways_round_landlock() {
    assert_judged(
        "net.connect = ['tcp:80']",
        &[
            ("socket AF_INET SOCK_STREAM|SOCK_CLOEXEC", PASS),
            ("socket AF_INET6 SOCK_STREAM IPPROTO_TCP", PASS),
            ("socket AF_INET SOCK_STREAM IPPROTO_MPTCP", EPROTONOSUPPORT),
            ("socket AF_INET SOCK_STREAM IPPROTO_SMC", EACCES),
            ("socket AF_INET SOCK_SEQPACKET", EACCES),
            ("socket AF_INET SOCK_RAW IPPROTO_TCP", EACCES),
            ("socket AF_INET SOCK_DGRAM|SOCK_NONBLOCK", EACCES),
            ("socket AF_INET6 SOCK_DGRAM IPPROTO_UDP", EACCES),
            ("socket AF_NETLINK SOCK_RAW NETLINK_GENERIC", EACCES),
            // The module lets these two ask about the interfaces, and no more.
            ("socket AF_INET SOCK_DGRAM", PASS),
            ("socket AF_NETLINK SOCK_RAW NETLINK_ROUTE", PASS),
            ("socket AF_SMC SOCK_STREAM", EACCES),
            ("socket AF_VSOCK|0x100000000 SOCK_STREAM", EACCES),
            ("socket AF_UNIX SOCK_STREAM", EACCES),
            ("socketpair AF_UNIX SOCK_STREAM", PASS),
            ("socketpair AF_TIPC SOCK_STREAM", EACCES),
            ("sendto 3 0 0 MSG_FASTOPEN", EOPNOTSUPP),
            ("sendto 3 0 0 MSG_NOSIGNAL", PASS),
            ("sendmsg 3 0 MSG_FASTOPEN|MSG_MORE", EOPNOTSUPP),
            ("sendmmsg 3 0 1 MSG_FASTOPEN", EOPNOTSUPP),
            ("setsockopt 3 SOL_TCP TCP_FASTOPEN_CONNECT", EOPNOTSUPP),
            ("setsockopt 3 SOL_TCP TCP_ULP", libc::ENOENT),
            ("setsockopt 3 SOL_SOCKET SO_PEERSEC", PASS),
            ("listen", EACCES),
        ],
    );
    assert_judged(
        "net = { connect = ['udp'], listen = ['unix'] }",
        &[
            ("socket AF_INET SOCK_DGRAM", PASS),
            ("socket AF_INET SOCK_DGRAM IPPROTO_ICMP", EACCES),
            ("socket AF_INET SOCK_STREAM", PASS),
            ("socket AF_UNIX SOCK_DGRAM", PASS),
            ("listen", PASS),
        ],
    );
    let (mptcp, netlink) = (
        "socket AF_INET SOCK_STREAM IPPROTO_MPTCP",
        "socket AF_NETLINK SOCK_RAW NETLINK_GENERIC",
    );
    assert_judged(
        "net.connect = ['any']",
        &[(mptcp, PASS), (netlink, PASS), ("listen", EACCES)],
    );
    let one_port = "net = { connect = ['any'], listen = ['tcp:80'] }";
    assert_judged(one_port, &[(mptcp, EPROTONOSUPPORT), ("listen", PASS)]);
    let open = parse("net = { connect = ['any'], listen = ['any'] }").unwrap();
    assert_eq!(open.compile(), Policy::built_in().compile());
}

#[test]
fn clone3_falls_back_even_in_an_audit() {
    let (clone3, args) = call("clone3");
    for (body, expected) in [
        ("limits.tasks = 9", Action::Deny(38)),
        (
            "limits.memory = '1G'\nsyscalls.default = 'kill'",
            Action::Deny(38),
        ),
        (
            "syscalls = { default = 'allow', rule = [{ names = ['clone'], args.flags = 1, action = 'deny' }] }",
            Action::Deny(38),
        ),
        ("limits.wall_time = '1s'", Action::Allow),
    ] {
        let audit = parse(body).unwrap().compile_audit();
        let verdict = Filter::parse(&audit)
            .unwrap()
            .judge(clone3.number() as u64, &args);
        assert_eq!(verdict.action, expected, "{body}");
    }
    let policy = parse("limits.tasks = 9").unwrap();
    assert_eq!(
        policy.reason(policy.verdict(clone3, &args).rule),
        "[limits] in p"
    );
}

#[test]
fn a_closure_never_softens_a_rule_and_no_rule_opens_one() {
    let rules =
        rule("'socket'", "family = 'AF_PACKET'", "kill") + &rule("'socket'", "type = 3", "log");
    let cases = [
        ("socket AF_PACKET 3", KILL),
        ("socket AF_INET 3", EACCES),
        ("socket AF_INET 1", EPERM),
    ];
    assert_judged(&format!("[net]\n{rules}"), &cases);
}

#[test]
fn without_a_jit_no_writable_memory_becomes_executable() {
    assert_judged(
        "code.jit = false",
        &[
            ("mmap 0 1 PROT_READ|PROT_EXEC MAP_PRIVATE|MAP_FIXED", PASS),
            ("mmap 0 1 PROT_WRITE MAP_SHARED|MAP_ANONYMOUS", PASS),
            ("mmap 0 1 PROT_WRITE|PROT_EXEC MAP_PRIVATE", EACCES),
            ("mmap 0 1 PROT_EXEC MAP_SHARED_VALIDATE", EACCES),
            ("mmap 0 1 PROT_EXEC MAP_PRIVATE|MAP_ANONYMOUS", EACCES),
            ("mprotect 0 1 PROT_READ", PASS),
            ("mprotect 0 1 PROT_EXEC", EACCES),
            ("pkey_mprotect 0 1 PROT_EXEC", EACCES),
            ("shmat 0 0 SHM_EXEC", EACCES),
            ("personality READ_IMPLIES_EXEC", EACCES),
            ("personality -1", PASS),
            ("memfd_create", EACCES),
            ("ptrace PTRACE_POKETEXT", EACCES),
            ("ptrace PTRACE_PEEKTEXT", PASS),
        ],
    );
}

#[test]
fn a_bad_condition_is_told_what_is_wrong() {
    for (name, args, expected) in [
        (
            "ioctl",
            "cmnd = 1",
            "ioctl has no argument \"cmnd\"; did you mean `cmd`?",
        ),
        ("ioctl", "arg3 = 1", "from arg0, it has fd, cmd, arg"),
        ("getpid", "arg0 = 1", "it takes none"),
        (
            "ioctl",
            "cmd = 'TIOCSTY'",
            "p:4:16: unknown constant \"TIOCSTY\"; did you mean",
        ),
        ("mmap", "prot = 'MAP_SHARED'", "not a value of `prot`"),
        ("ioctl", "cmd = 0x1_0000_5412", "out of range"),
        (
            "read",
            "count = { min = -1 }",
            "from 0 to 18446744073709551615",
        ),
        ("ioctl", "cmd = []", "needs a value"),
        ("ioctl", "cmd = {}", "is empty"),
        ("ioctl", "cmd = 1.5", "an integer or a constant's name"),
        ("ioctl", "cmd = { anybits = 1 }", "did you mean `any_bits`?"),
        ("ioctl", "cmd = { mask = 1 }", "needs `eq`"),
        ("ioctl", "cmd = { mask = 1, eq = 2 }", "bits outside `mask`"),
        (
            "open",
            "flags = { all_bits = ['O_RDONLY', 'O_CLOEXEC'] }",
            "no bit to test",
        ),
        ("open", "path = '/etc/passwd'", "compares only with 0"),
        ("open", "path = { min = 0 }", "compares only with 0"),
        ("open", "path = 4096", "compares only with 0"),
        (
            "read",
            "fd = { min = 2, max = 1 }",
            "no value meets all its conditions",
        ),
        (
            "read",
            "fd = 1, arg0 = 2",
            "no value meets all its conditions",
        ),
    ] {
        let message = parse(&rule(&format!("'{name}'"), args, "deny")).unwrap_err();
        assert!(message.contains(expected), "{args}\ngave: {message}");
    }
}

#[test]
fn a_rule_that_several_earlier_ones_cover_is_refused() {
    let kill = |args| rule("'kill'", args, "deny");
    let halves = kill("pid = { max = 0 }") + &kill("pid = { min = 1 }, sig = { not = 9 }");
    assert!(parse(&(halves.clone() + &kill("pid = 5"))).is_ok());
    let message = parse(&(halves + &kill("sig = 'SIGTERM'"))).unwrap_err();
    assert!(
        message.contains("p:10:1: this rule can never match"),
        "{message}"
    );
    assert!(message.contains("(kill at line 6)"), "{message}");
    let hidden = rule("'clone3'", "", "allow") + &rule("'clone'", "flags = 0", "deny");
    assert!(parse(&hidden).unwrap_err().contains("clone3 gets ENOSYS"));
}

#[test]
fn the_work_that_a_file_can_ask_for_is_bounded() {
    let list = format!("arg0 = {:?}", Vec::from_iter(0..4000));
    assert!(
        parse(&rule("'@basic-io'", &list, "deny"))
            .unwrap_err()
            .contains("50000 values")
    );
    let sockets = (0..2500).map(|n| rule("'socket'", &format!("protocol = {n}"), "allow"));
    let sockets = format!("[net]\n{}", String::from_iter(sockets));
    assert!(parse(&sockets).unwrap_err().contains("more than 2 MiB"));
}

#[test]
fn a_search_that_would_never_end_gives_up() {
    let call = Call::from_name("munmap").unwrap();
    let both = |bits| Condition::new(call, &[(0, Op::AnyBits(bits)), (1, Op::AnyBits(bits))]);
    let mut undecided = Undecided::default();
    assert!((0..64).all(|bit| undecided.take(call, &both(1 << bit))));
    // Nothing taken has a first argument of 0, but the diagram of it all has 2^64 nodes.
    assert!(undecided.overlaps(call, &Condition::new(call, &[(0, Op::OneOf(vec![0]))])));
    // Without steps, a rule is taken to be alive.
    assert!(undecided.take(call, &both(1)));
}

#[test]
fn a_verdict_is_explained_and_has_a_remedy() {
    let body = [
        "[net]\n[syscalls]\ndefault = 'deny'\nallow = ['@signal',\n'@basic-io']\n",
        &rule("'@chown'", "", "deny"),
        &rule("'clone'", "flags = 'SIGCHLD'", "allow"),
        &rule("'ioctl'", "cmd = 'TIOCSTI'", "kill"),
    ];
    let policy = parse(&body.concat()).unwrap();
    for (line, why, remedy) in [
        ("read", "`allow` at p:6, through @basic-io", ""),
        ("bpf", "a guard, because root", ""),
        (
            "lchown",
            "the rule at p:7, through @chown",
            r#"add above line 7 the rule { names = ["lchown"], action = "allow" }"#,
        ),
        (
            "ioctl 0 TIOCSTI",
            "the rule at p:15",
            "make the rule at line 15 allow it",
        ),
        (
            "clone CLONE_VM",
            "`default` at p:4, since no rule matches",
            r#"add at the end the rule { names = ["clone"], args = { flags = "CLONE_VM" }, action = "allow" }"#,
        ),
        (
            "clone3",
            "the rule at p:11, which tests clone",
            "test no argument of clone",
        ),
        (
            "socket AF_UNIX",
            "`default` at p:4, since nothing",
            r#"add "socket" to `allow` in [syscalls], and add "unix" to `connect` in [net]"#,
        ),
    ] {
        let (call, args) = call(line);
        let explained = policy.explain(call, &args);
        assert!(explained.starts_with(why), "{explained}");
        assert_eq!(policy.remedy(call, &args).unwrap_or_default(), remedy);
    }
}
