//! The `[enclave]` section.

use vmpl_bundle::Sealed;
use vmpl_policy::{Call, Enclave, Policy, Source};

const OWNER: &str = "owner = '000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1F'";
const EVERY_KEY: &str = r#"
env = { LANG = "C.UTF-8", "A B" = "\"\n" }
pass_env = ["HTTPS_PROXY"]
signals = ["SIGTERM", "sighup"]
secrets = ["token", "db-key"]
trusted = ["/usr//lib/", "./a/../score.py"]
exclude = ["/usr/lib/x"]
inline = { "/etc/hosts" = "::1 localhost\n" }
encrypted = [{ path = "/data", from = "./data/", key = "db-key" }]
untrusted = [{ path = "out", from = "../out" }]
sealed = { request = "2KiB", reply = "0B", time = "1m", quantum = "1500us", clients = 9, memory = "1G" }
"#;

/// `rest` starts on line 5.
fn text(rest: &str) -> String {
    format!("version = 1\n[enclave]\ncommand = ['sh', '']\n{OWNER}\n{rest}")
}

fn policy(rest: &str) -> Policy {
    Policy::parse(&text(rest), "p").unwrap()
}

fn enclave(rest: &str) -> Enclave {
    policy(rest).enclave.unwrap()
}

#[test]
fn every_key_is_read_and_survives_an_expansion() {
    let read = enclave(EVERY_KEY);
    let manifest = read.manifest();
    assert_eq!(manifest.signals, 1 << 14 | 1);
    assert_eq!(manifest.owner.unwrap()[31], 31);
    assert_eq!(manifest.secrets, ["db-key", "token"]);
    assert_eq!(manifest.encrypted[0].from, b"data");
    assert_eq!(manifest.untrusted[0].path, b"/app/out");
    assert_eq!(manifest.sealed.unwrap().quantum, Some(1_500_000));
    let trusted = Vec::from_iter(read.trusted.iter().map(|it| it.path.to_str().unwrap()));
    assert_eq!(trusted, ["/usr/lib", "/app/score.py"]);

    let expanded = policy(EVERY_KEY).to_string();
    let again = Policy::parse(&expanded, "p").unwrap();
    assert_eq!(again.to_string(), expanded);
    let again = again.enclave.unwrap();
    assert_eq!(again.manifest(), manifest);
    assert_eq!((again.inline, again.exclude), (read.inline, read.exclude));
}

#[test]
fn what_is_left_out_lets_an_ordinary_program_run() {
    let policy = policy("[enclave.sealed]");
    for call in ["socket", "listen", "clone", "execve", "fcntl", "mmap"] {
        assert!(policy.always_allows(Call::from_name(call).unwrap()));
    }
    let expected = Sealed {
        request: 1 << 20,
        reply: 64 << 10,
        time: 2_000_000_000,
        quantum: None,
        clients: 4,
        memory: None,
    };
    assert_eq!(policy.enclave.unwrap().sealed, Some(expected));
    assert_eq!(enclave("").sealed, None);
}

#[test]
fn a_mistake_is_shown_at_its_line() {
    let many = Vec::from_iter((0..65).map(|it| format!("'s{it}'"))).join(",");
    let many = format!("secrets = [{many}]");
    let keyed = |list| format!("secrets = ['k', 'l']\nencrypted = [{list}]");
    let (one_key, one_from) = (
        keyed("{ path = 'a', from = 'a', key = 'k' },\n{ path = 'b', from = 'b', key = 'k' }"),
        keyed("{ path = 'a', from = 'a', key = 'k' },\n{ path = 'b', from = 'a/', key = 'l' }"),
    );
    #[rustfmt::skip]
    let cases = [
        ("trustd = []", "did you mean `trusted`?"),
        ("env = { 'A=B' = '' }", "no name for a variable"),
        ("env.A = \"\\u0000\"", "has a NUL"),
        ("env.A = ''\npass_env = ['A']", "named twice"),
        ("pass_env = ['A',\n'LD_PRELOAD']", "load code"),
        ("pass_env = ['PATH']", "load code"),
        ("pass_env = ['PYTHONPATH']", "load code"),
        ("pass_env = ['NODE_OPTIONS']", "load code"),
        ("pass_env = ['BASH_ENV']", "load code"),
        ("signals = ['SIGKILL']", "never reaches"),
        ("signals = ['SIGSTOP']", "never reaches"),
        ("signals = ['SIGTREM']", "did you mean \"SIGTERM\"?"),
        ("secrets = ['a',\n'a']", "a name of its own"),
        ("secrets = ['../a']", "a name of its own"),
        ("secrets = ['a=file']", "only the name"),
        (&many, "over 64 secrets"),
        ("trusted = ['a/../../b']", "leads out of the policy's directory"),
        ("trusted = ['/']", "whole machine"),
        ("trusted = ['/run/secrets/a']", "its own /dev"),
        ("trusted = ['~/a']", "full path"),
        ("exclude = ['a']\ntrusted = ['./a']", "in `exclude` too"),
        ("untrusted = [{ path = 'a', from = 'a' }]\ntrusted = ['a/b']", "lies in an encrypted or"),
        ("untrusted = [{ path = 'a' }]", "needs a `from`"),
        ("untrusted = [{ path = '.', from = 'a' }]", "no directory can be put at"),
        ("untrusted = [{ path = 'a/b', from = 'a' },\n{ path = 'a', from = 'b' }]", "in another"),
        ("encrypted = [{ path = 'a', from = 'a', key = 'k' }]", "names in `secrets`"),
        (&one_key, "a secret of its own"),
        (&one_from, "a `from` of its own"),
        ("inline.'a/b' = ''\ninline.a = ''", "has this place"),
        ("inline.'/tmp' = ''", "has this place"),
        ("[enclave.sealed]\nreply = '4GiB'", "at most 256 MiB"),
        ("[enclave.sealed]\ntime = '1s'\nquantum = '2s'", "the quantum from"),
        ("[enclave.sealed]\nclients = -1", "1 to 64 clients"),
        ("[enclave.sealed]\nmemory = '1KiB'", "from 1 MiB"),
        ("[files]", "`trusted`, `untrusted` or `encrypted`"),
        ("[code]\nexecute_only = 'auto'", "no execute-only code"),
        ("[code]\nrequire_rmp = true", "leave `require_rmp` out"),
    ];
    for (rest, expected) in cases {
        let error = Policy::parse(&text(rest), "p").unwrap_err().to_string();
        let at = format!("p:{}:", 4 + rest.lines().count());
        assert!(
            error.starts_with(&at) && error.contains(expected),
            "{error}"
        );
    }
    for (keys, expected) in [
        ("", "needs a `command`"),
        ("command = ['']", "must begin with"),
        ("command = ['a'], secrets = ['a']", "need an `owner`"),
        ("command = ['a'], owner = 'private'", "64 hex digits"),
    ] {
        let error = Policy::parse(&format!("version = 1\nenclave = {{ {keys} }}"), "p");
        let error = error.unwrap_err().to_string();
        assert!(
            error.starts_with("p:2:") && error.contains(expected),
            "{error}"
        );
    }
}

#[test]
fn no_sandbox_and_no_image_takes_it() {
    let source = Source::decode(text("").into(), "p".into()).unwrap();
    for refused in [source.parse_for_sandbox(), source.parse_for_image()] {
        let error = refused.unwrap_err().to_string();
        assert!(error.contains("`vmpl enclave build`"), "{error}");
    }
}
