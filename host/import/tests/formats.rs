//! What each format's files come to, what is reported, and what is refused.

use vmpl_filter::Action::{self, Allow, Deny, Kill, Log};
use vmpl_import::Import;
use vmpl_policy::{Call, Policy, Source};

const EPERM: Action = Deny(1);
const ENOSYS: Action = Deny(38);

fn source(text: &str) -> Source {
    Source::decode(text.into(), "f".to_owned()).unwrap()
}

fn oci(entries: &str) -> Result<Import, String> {
    let text = format!("{{ 'defaultAction': 'SCMP_ACT_ALLOW', 'syscalls': [{entries}] }}");
    vmpl_import::oci(&source(&text.replace('\'', "\"")), &[]).map_err(|e| e.to_string())
}

fn systemd(text: &str) -> Result<Import, String> {
    vmpl_import::systemd(&source(text)).map_err(|e| e.to_string())
}

fn minijail(text: &str) -> Result<Import, String> {
    let read = |path: &std::path::Path| {
        let name = path.to_str().unwrap().trim_start_matches("./");
        let text = match name {
            "common.policy" => "close: 1\nread: 1".to_owned(),
            "nested.policy" => "@include ./common.policy".to_owned(),
            "device.policy" => DEVICE.to_owned(),
            "memory.policy" | "/etc/device.policy" => MEMORY.to_owned(),
            "ping.policy" => "@include ./pong.policy".to_owned(),
            "pong.policy" => "@include /usr/share/ping.policy".to_owned(),
            "vendor.policy" => "@include /system/vendor.policy".to_owned(),
            "large.policy" => "#".repeat(1 << 20),
            _ if name.starts_with("deep") => format!("@include ./{name}er"),
            _ => return Ok(None),
        };
        Ok(Some(Source::decode(text.into(), name.to_owned()).unwrap()))
    };
    vmpl_import::minijail(&source(text), read).map_err(|e| e.to_string())
}

/// The lines are like `ioctl 0 TIOCSTI`.
#[track_caller]
fn assert_judged(import: &Import, cases: &[(&str, Action)]) {
    let policy = Policy::parse(&import.text, "imported").unwrap();
    for (line, expected) in cases {
        let mut words = line.split(' ');
        let call = Call::from_name(words.next().unwrap()).unwrap();
        let mut args = [0; 6];
        for ((arg, param), word) in args.iter_mut().zip(call.params()).zip(words) {
            *arg = param.parse(word).unwrap().cast_unsigned() as u64;
        }
        assert_eq!(
            policy.verdict(call, &args).action,
            *expected,
            "{line}\n{}",
            import.text
        );
    }
}

#[track_caller]
fn assert_noted(import: &Import, text: &str) {
    assert!(
        import.notes.iter().any(|note| note.contains(text)),
        "{:#?}",
        import.notes
    );
}

#[track_caller]
fn assert_refused(import: fn(&str) -> Result<Import, String>, cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let message = import(text).unwrap_err();
        assert!(message.contains(expected), "{text}\ngave: {message}");
    }
}

#[test]
fn dockers_gates_keep_mount_shut_without_the_capability() {
    let docker = source(include_str!("data/docker.json"));
    let plain = vmpl_import::oci(&docker, &[]).unwrap();
    assert_judged(
        &plain,
        &[
            ("mount", EPERM),
            ("clone CLONE_NEWUSER", EPERM),
            ("clone CLONE_VM", Allow),
            ("clone3", ENOSYS),
            ("ptrace", Allow),
        ],
    );
    assert_noted(&plain, "CAP_SYS_ADMIN");
    let admin = vmpl_import::oci(&docker, &["sys_admin".to_owned()]).unwrap();
    assert_judged(&admin, &[("mount", Allow), ("bpf", EPERM)]);
    assert_noted(&admin, "guards fail these with EPERM: perf_event_open, bpf");
}

#[test]
fn a_profile_is_told_what_changed() {
    let import = oci(
        "{ 'names': ['mkdri', 'chown32', 'statx'], 'action': 'SCMP_ACT_ERRNO' },
        { 'name': 'kill', 'action': 'SCMP_ACT_KILL',
          'args': [{ 'index': 0, 'value': 18446744073709551615, 'op': 'SCMP_CMP_EQ' }] },
        { 'name': 'read', 'action': 'SCMP_ACT_TRAP', 'includes': { 'minKernel': '6.13' } }",
    );
    let import = import.unwrap();
    assert_judged(&import, &[("kill 0xffffffff", Kill), ("read", Allow)]);
    for note in [
        "did you mean mkdir?",
        "chown32",
        "kill's pid",
        "whole sandbox",
        "ENOSYS: statx",
    ] {
        assert_noted(&import, note);
    }
}

#[test]
fn a_profile_that_cannot_be_expressed_is_refused() {
    let with =
        |name, args| format!("{{ 'name': '{name}', 'action': 'SCMP_ACT_KILL', 'args': [{args}] }}");
    let arg = |index, value: u64| {
        format!("{{ 'index': {index}, 'value': {value}, 'op': 'SCMP_CMP_EQ' }}")
    };
    let logged = with("kill", arg(1, 9)).replace("KILL", "LOG");
    assert_refused(
        oci,
        &[
            (
                "{ 'name': 'read', 'action': 'SCMP_ACT_NOTIFY' }",
                "syscalls[0]: a policy has nothing like",
            ),
            (
                "{ 'name': 'read', 'action': 'SCMP_ACT_ERRNO', 'errnoRet': 0 }",
                "succeed without",
            ),
            (
                "{ 'name': 'read', 'action': 'SCMP_ACT_LOG', 'include': {} }",
                "unknown field `include`",
            ),
            (
                "{ 'name': 'read', 'action': 'SCMP_ACT_LOG', 'includes': { 'cap': [] } }",
                "unknown field",
            ),
            (
                "{ 'name': 'read', 'name': 'write', 'action': 'SCMP_ACT_LOG' }",
                "duplicate field",
            ),
            (
                "{ 'name': 'mount ', 'action': 'SCMP_ACT_KILL' }",
                "one call's name",
            ),
            ("// A comment.", "not valid JSON"),
            ("{ 'action': 'SCMP_ACT_LOG' }", "names no call"),
            (&with("open", arg(0, 4096)), "is a pointer"),
            (&with("close", arg(1, 0)), "has no argument"),
            (&with("ioctl", arg(1, 1 << 32)), "has 32 bits"),
            (
                &with("kill", arg(0, 1) + "," + &arg(0, 2)),
                "two conditions on argument 0",
            ),
            (&(with("kill", arg(0, 1)) + "," + &logged), "which wins"),
        ],
    );
}

const UNIT: &str = "[Unit]
Description=A service
[Service]
ExecStart=/bin/true
ProtectHome=yes
SystemCallFilter=@mount
SystemCallFilter=
SystemCallFilter=@system-service \\
# A comment may stand inside a line.
    mincore
SystemCallFilter=~@resources mkdir:EROFS rmdir:kill
SystemCallErrorNumber=EPERM
SystemCallLog=unlink mount
RestrictAddressFamilies=AF_UNIX AF_INET AF_PACKET
RestrictAddressFamilies=~AF_PACKET
RestrictNamespaces=~user net
RestrictSUIDSGID=true
LockPersonality=yes
MemoryDenyWriteExecute=yes
";

#[test]
fn a_units_lines_merge_as_in_systemd() {
    let import = systemd(UNIT).unwrap();
    assert_judged(
        &import,
        &[
            ("mincore", Allow),
            ("mount", EPERM),
            ("setrlimit", EPERM),
            ("mkdir", Deny(30)),
            ("rmdir", Kill),
            ("unlink", Log),
            ("socket AF_INET", Allow),
            ("socket AF_PACKET", Deny(97)),
            ("unshare CLONE_NEWNS", Allow),
            ("clone CLONE_NEWNET", EPERM),
            ("setns 3 0", EPERM),
            ("clone3", ENOSYS),
            ("chmod 0 04755", EPERM),
            ("openat 0 0 O_RDONLY 04755", Allow),
            ("personality ADDR_NO_RANDOMIZE", EPERM),
            ("mprotect 0 0 PROT_EXEC", Deny(13)),
        ],
    );
    assert_noted(&import, "ExecStart, ProtectHome");
    let saved = format!(
        "\u{feff}{}",
        UNIT.replace('\n', "\r\n").replace('=', " =\t")
    );
    assert_eq!(systemd(&saved).unwrap().text, import.text);

    let deny_list =
        systemd("SystemCallFilter=~@mount\nSystemCallFilter=chroot\nRestrictRealtime=1");
    let cases = [
        ("mount", Kill),
        ("chroot", Allow),
        ("sched_setscheduler 0 SCHED_FIFO", EPERM),
    ];
    assert_judged(&deny_list.unwrap(), &cases);
    let cases = [("read", Allow), ("mmap", Allow), ("write", Kill)];
    assert_judged(&systemd("SystemCallFilter=read").unwrap(), &cases);
}

#[test]
fn other_settings_of_any_systemd_are_named() {
    let import = systemd(
        "[Service]
        ExecStart=/bin/echo \\\\
        SystemCallFilter=read @quantum
        ExecStop=/bin/echo \\\x20
        LockPersonality=yes
        RestrictFileSystems=ext4
        RestrictNetworkInterfaces=lo
        RestrictTimeTravel=yes
        DelegateNamespaces=net
        Personality=x86-64
        SystemCallDenyList=read
        X-SystemCallFilter=write
        [X-Notes]
        SystemCallFilter=write",
    );
    let import = import.unwrap();
    assert_judged(&import, &[("read", Allow), ("write", Kill)]);
    for note in [
        "DelegateNamespaces, ExecStart, ExecStop, Personality, RestrictFileSystems, \
         RestrictNetworkInterfaces, RestrictTimeTravel",
        "are not filtered: SystemCallDenyList",
        "no such group: @quantum",
    ] {
        assert_noted(&import, note);
    }
}

#[test]
fn a_units_groups_are_those_of_systemd_257() {
    let cases = [
        ("seccomp", Allow),
        ("landlock_restrict_self", Allow),
        ("lsm_list_modules", Allow),
        ("lsm_set_self_attr", Kill),
        ("futex_wake", Kill),
        ("cachestat", Kill),
    ];
    for list in ["@file-system", "@system-service"] {
        let import = systemd(&format!("SystemCallFilter={list}"));
        assert_judged(&import.unwrap(), &cases);
    }
    let import = systemd("SystemCallFilter=@default\nSystemCallFilter=~@sandbox");
    assert_judged(&import.unwrap(), &[("seccomp", Kill), ("brk", Allow)]);
}

#[test]
fn a_unit_that_systemd_would_misread_is_refused() {
    assert_refused(
        systemd,
        &[
            ("[Service]\nExecStart=/bin/true", "no SystemCallFilter"),
            (
                "[Install]\nSystemCallFilter=read",
                "f:2: SystemCallFilter belongs in [Service]",
            ),
            ("SystemCallFiltre=read", "did you mean SystemCallFilter?"),
            ("SystemCallFilter=~read \\ \n write", "nothing follows"),
            ("SystemCallFiltr=read", "did you mean SystemCallFilter?"),
            ("syscallfilter=read", "did you mean SystemCallFilter?"),
            ("RestrictAddressFamily=none", "RestrictAddressFamilies?"),
            ("SystemCallFilter=~@quantum", "unknown group"),
            ("SystemCallFilter=@mounts", "did you mean \"@mount\"?"),
            ("SystemCallFilter=~@mounts", "did you mean \"@mount\"?"),
            ("SystemCallFilter=read:EPERM", "needs `~`"),
            ("SystemCallErrorNumber=EWHAT", "not an errno"),
            ("RestrictAddressFamilies=AF_INET7", "unknown address family"),
            ("RestrictNamespaces=usr", "unknown type of namespace"),
            ("LockPersonality=maybe", "yes or no"),
            (
                "SystemCallFilter=read\rSystemCallFilter=write",
                "carriage return",
            ),
        ],
    );
}

#[test]
fn a_minijail_policy_keeps_its_ands_and_ors() {
    let import = minijail(
        "# A comment.
        @include ./common.policy
        read: 1 # Again.
        39: 1
        mkdir: return EROFS
        mmap: arg2 in ~PROT_EXEC || arg2 in ~(PROT_WRITE | 0x8)
        ioctl: arg1 == TCGETS || \\
            arg0 > 2 && arg0 <= 010 && arg1 == FIONREAD; return 25
        open: arg1 & O_CREAT && arg1 & O_EXCL|O_TRUNC
        kill: arg0 >= 5",
    );
    assert_judged(
        &import.unwrap(),
        &[
            ("close", Allow),
            ("getpid", Allow),
            ("write", Kill),
            ("mkdir", Deny(30)),
            ("mmap 0 0 PROT_READ|PROT_EXEC", Allow),
            ("mmap 0 0 PROT_WRITE|PROT_EXEC", Kill),
            ("ioctl 0 TCGETS", Allow),
            ("ioctl 8 FIONREAD", Allow),
            ("ioctl 9 FIONREAD", Deny(25)),
            ("ioctl 2 FIONREAD", Deny(25)),
            ("open 0 O_CREAT|O_TRUNC", Allow),
            ("open 0 O_CREAT", Kill),
            ("kill 4", Kill),
            ("kill -1", Allow),
        ],
    );
}

/// These two are laid out as crosvm's policies are.
const MEMORY: &str = "@frequency ./memory.frequency
madvise: arg2 == MADV_DONTNEED || arg2 == MADV_GUARD_INSTALL
mmap: arg2 in ~PROT_EXEC
clone: arg0 & CLONE_THREAD
ioctl: arg1 == UFFDIO_API
open: return ENOENT";
const DEVICE: &str = "@include /usr/share/policy/app/memory.policy
ioctl: arg1 == FS_IOC_GET_ENCRYPTION_POLICY_EX || # A comment. \\
       arg1 == UFFDIO_API
prctl: arg0 == PR_GET_AUXV";

#[test]
fn a_calls_lines_are_alternatives_through_nested_includes() {
    let import = minijail(
        "open: 1
        @include /usr/share/policy/app/device.policy
        @include ./nested.policy
        dup: arg0 == 1; return EBADF
        dup:arg0==1;return EBADF
        mmap: arg2 in ~PROT_WRITE
        clone: 1
        read: arg0 == 0
        prctl: arg0 == PR_SET_NAME; return 0x16",
    );
    let import = import.unwrap();
    assert_judged(
        &import,
        &[
            ("madvise 0 0 4", Allow),
            ("madvise 0 0 102", Allow),
            ("madvise 0 0 103", Kill),
            ("mmap 0 0 PROT_WRITE", Allow),
            ("mmap 0 0 PROT_EXEC", Allow),
            ("mmap 0 0 PROT_WRITE|PROT_EXEC", Kill),
            ("ioctl 0 0xc018aa3f", Allow),
            ("ioctl 0 0xc0096616", Allow),
            ("ioctl 0 TIOCSTI", Kill),
            ("prctl 0x41555856", Allow),
            ("prctl PR_SET_NAME", Allow),
            ("prctl PR_SET_MM", Deny(22)),
            ("clone SIGCHLD", Allow),
            ("read 7", Allow),
            ("dup 1", Allow),
            ("dup 2", Deny(9)),
            ("open", Allow),
        ],
    );
    for note in [
        "Minijail's compiler: mmap, ioctl, clone, prctl",
        "compiler refuses it: dup, prctl",
        "whatever its arguments: open at memory.policy:6",
        "/usr/share/policy/app/device.policy (in the same directory)",
    ] {
        assert_noted(&import, note);
    }
    assert!(import.text.contains("\"MADV_GUARD_INSTALL\""));

    // A file that is where the line says goes before one of the same name.
    let cases = [("mmap", Allow), ("prctl PR_GET_AUXV", Kill)];
    assert_judged(&minijail("@include /etc/device.policy").unwrap(), &cases);
}

#[test]
fn the_compilers_grammar_has_the_compilers_meaning() {
    let import = minijail(
        "@default kill-process
        {read, write[arch=arm64,x86_64], close [arch=arm]}: allow
        mmap2[arch=arm]: arg2 == ONLY_ON_ARM
        ioctl: { arg1 == TIOCSTI; return EPERM, arg0 < 3, return ENOTTY }
        kill: arg1 == SIGKILL; kill
        kill: arg0 == 1; log
        kill: arg0 > 0
        dup: arg0 == 1; allow",
    );
    assert_judged(
        &import.unwrap(),
        &[
            ("read", Allow),
            ("write", Allow),
            ("close", Kill),
            ("ioctl 0 TIOCSTI", EPERM),
            ("ioctl 2 TCGETS", Allow),
            ("ioctl 3 TCGETS", Deny(25)),
            ("kill 1 SIGKILL", Kill),
            ("kill 1 SIGTERM", Log),
            ("kill 2 SIGTERM", Allow),
            ("kill 0 SIGTERM", Kill),
            ("dup 1", Allow),
            ("dup 2", Kill),
        ],
    );
    let denylist = "@denylist\nmount: return EPERM\nioctl: arg1 == TIOCSTI; return EPERM";
    let cases = [
        ("mount", EPERM),
        ("ioctl 0 TIOCSTI", EPERM),
        ("ioctl 0 TCGETS", Allow),
        ("read", Allow),
    ];
    assert_judged(&minijail(denylist).unwrap(), &cases);
}

#[test]
fn a_files_words_stay_text() {
    const WORD: &str = "a\u{1b}[2J\u{85}\u{202e}\u{2028}\u{200b}\0z";
    let unit = format!("LockPersonality=1\n{WORD}=1");
    let profile =
        serde_json::json!({ "defaultAction": "SCMP_ACT_ALLOW", "flags": ["\n[net]", WORD] });
    let unknown_key = serde_json::json!({ WORD: 1 });
    let oci = |json: serde_json::Value| vmpl_import::oci(&source(&json.to_string()), &[]);
    let mut texts = vec![
        oci(unknown_key).unwrap_err().to_string(),
        systemd(&format!("SystemCallFilter=@{WORD}")).unwrap_err(),
        minijail(&format!("@include {WORD}")).unwrap_err(),
    ];
    for import in [
        systemd(&unit).unwrap(),
        oci(profile).unwrap(),
        minijail(&format!("@include /{WORD}/common.policy")).unwrap(),
    ] {
        assert!(Policy::parse(&import.text, "p").unwrap().net.is_none());
        texts.extend([import.text.replace('\n', " "), import.notes.concat()]);
    }
    for text in texts {
        let plain = text.chars().all(|c| matches!(c, ' '..='~'));
        assert!(plain && text.contains("a\\u{1b}[2J"), "{text:?}");
    }
}

#[test]
fn a_minijail_policy_that_cannot_be_expressed_is_refused() {
    assert_refused(
        minijail,
        &[
            ("# Nothing.", "no line like"),
            ("read", "f:1: expected a line like"),
            ("read: trap", "cannot be imported"),
            ("read:", "cannot be imported"),
            ("@allowlist", "cannot be imported"),
            ("@default trap", "cannot be imported"),
            ("@default allow", "only a kill"),
            ("@denylist\n@default kill", "only a kill"),
            ("read, write: 1", "a list like"),
            ("{read, write: 1", "`}` is missing"),
            ("{read write}: 1", "one call's name"),
            ("read: { arg0 == 1,, 1 }", "cannot be imported"),
            ("read[arc=arm]: 1", "expected `[arch=x86_64]`"),
            ("io@libc: 1", "list its calls"),
            ("read: arg0 = 1", "a test like"),
            ("read: arg0 == 1 2", "a test like"),
            ("read: arg0 == 1 ||", "a test like"),
            ("read: arg0 == (1", "`)` is missing"),
            ("read: arg0 == STDIN", "unknown constant"),
            // To the compiler, these refuse descriptor 0. To libminijail, they allow only that.
            (
                "read: arg0 == 0; return EBADF\nread: 1",
                "f:2: `TEST; return ERRNO` at f:1",
            ),
            (
                "read: arg0 == 0; return EBADF\n{open, close}: 1",
                "which f:2 needs",
            ),
            (
                "read: arg0 & 3 && arg0 & 12 && arg0 & 48",
                "three like conditions",
            ),
            ("@include ./absent", "f:1: no such file"),
            ("@include", "needs a path"),
            ("@include ./vendor.policy", "vendor.policy:1: no such file"),
            (
                "@include ./ping.policy",
                "pong.policy:1: ping.policy includes itself",
            ),
            (&"read: 1\n".repeat(50_001), "more than 50000 lines"),
            ("@include ./deep", "more than 16 deep"),
            (&"@include ./nested.policy\n".repeat(33), "more than 64"),
            (&"@include ./large.policy\n".repeat(4), "more than 4 MiB"),
            (&"read: arg0 < 0\n".repeat(10_001), "more than 10000 rules"),
        ],
    );
}
