//! `[files]`, `[net]`, `[limits]` and `[speed]`, as they are read and written.

use std::path::Path;
use std::time::Duration;

use vmpl_policy::{Limits, Policy, Protocol, Source, parse_duration};

fn parse(body: &str) -> Result<Policy, String> {
    Policy::parse(&format!("version = 1\n{body}"), "p").map_err(|error| error.to_string())
}

#[test]
fn an_absent_section_restricts_nothing_and_an_empty_one_is_kept() {
    let absent = parse("").unwrap();
    assert!(absent.files.is_none() && absent.net.is_none() && absent.code.jit);
    assert_eq!(absent.limits, Limits::default());
    let empty = parse("[files]\n[net]").unwrap();
    assert!(empty.files.is_some() && empty.net.is_some());
}

#[test]
fn relative_paths_start_at_the_policy_file() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    let mut source = Source::read(file.as_ref()).unwrap();
    source.text = "version = 1\n[files]\nread = ['/usr',\n'?./out/']".to_owned();
    let read = source.parse().unwrap().files.unwrap().read;
    let out = Path::new(file)
        .canonicalize()
        .unwrap()
        .with_file_name("out");
    let entries = Vec::from_iter(read.into_iter().map(|e| (e.path, e.optional, e.line)));
    assert_eq!(entries, [("/usr".into(), false, 3), (out, true, 4)]);
}

#[test]
fn units_are_taken_as_people_write_them() {
    for size in [
        "512MiB",
        "512 MiB",
        "512M",
        "512m",
        "512Mi",
        "0.5G",
        "536870912 B",
    ] {
        let policy = parse(&format!("limits.memory = '{size}'")).unwrap();
        assert_eq!(policy.limits.memory, Some(512 << 20), "{size}");
    }
    for time in ["90s", "90 s", "1m 30s", "1M30S", "1.5min", "90000ms"] {
        let policy = parse(&format!("limits.wall_time = '{time}'")).unwrap();
        assert_eq!(policy.limits.wall_time, Some(Duration::from_secs(90)));
    }
}

#[test]
fn a_capital_m_is_never_a_month() {
    let policy = parse("limits.wall_time = '5M'").unwrap();
    assert_eq!(policy.limits.wall_time, Some(Duration::from_mins(5)));
    for text in ["90", " 90.0 ", "90S", "1.5m", "1 MIN 30s", "90000MS"] {
        assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
    }
    for (text, cause) in [
        ("5M", "minutes or months"),
        ("1h 5 M", "minutes or months"),
        ("0", "above 0"),
        ("11y", "below ten years"),
        ("99999999999999999999999", "below ten years"),
        ("", "with its unit"),
        ("-5", "with its unit"),
        ("1,5m", "with its unit"),
        ("1:30", "with its unit"),
        ("1m 30", "with its unit"),
    ] {
        let message = parse_duration(text).unwrap_err();
        assert!(message.contains(cause), "{text}: {message}");
    }
}

#[test]
fn what_cannot_be_enforced_as_written_is_refused() {
    for (body, expected) in [
        ("files.read = '/usr'", "a list of paths"),
        ("files.read = ['?']", "a list of paths"),
        ("files = { read = ['.'], deny = ['*.key'] }", "no patterns"),
        ("files.create = ['*.o']", "can only end a name"),
        ("files.create = ['out/*']", "can only end a name"),
        (
            "files.deny = ['.env']",
            "to allow the rest, add write = [\"/\"]",
        ),
        ("files.execute = []", "`exec`"),
        ("net.connect = ['10.0.0.1:80']", "needs a protocol"),
        ("net.connect = ['https://example.org']", "needs a protocol"),
        ("net.connect = ['tcp://example.org:443']", "is a URL"),
        ("net.connect = ['tcp:example.org']", "a port's number"),
        ("net.connect = ['tcp:example.org:https']", "a port's number"),
        ("net.connect = ['tcp:[::1]']", "a port's number"),
        ("net.connect = ['tcp:2001:db8::1:443']", "needs brackets"),
        ("net.connect = ['tcp:*.example.org:443']", "wildcard"),
        ("net.connect = ['tcp:bücher.example:443']", "xn--"),
        ("net.connect = ['tcp:a..b:443']", "a host's name"),
        ("net.connect = ['tcp::443']", "needs an address"),
        ("net.connect = ['tcp:192.0.2.256:443']", "needs an address"),
        ("net.connect = ['tcp:010.0.0.0/8:443']", "needs an address"),
        ("net.connect = ['tcp:192.0.2.0/33:443']", "needs an address"),
        (
            "net.connect = ['tcp:192.0.2.7/24:443']",
            "write 192.0.2.0/24",
        ),
        ("net.connect = ['tcp:0.0.0.0:443']", "names no peer"),
        ("net.listen = ['tcp:127.0.0.1:80']", "only the port"),
        ("limits.disk = '0B'", "leave `disk` out"),
        ("limits.cpu_time = 5", "with its unit"),
        ("net.connect = ['unix:/run/x']", "path is not judged"),
        ("net.connect = ['tcp']", "needs ports"),
        ("net.connect = ['tcp:0']", "from 1 to 65535"),
        ("net.listen = ['tcp:65536']", "from 0 to 65535"),
        ("net.listen = ['tcp:9-8']", "two that rise"),
        ("net.listen = [80]", "\"tcp:PORT\""),
        ("limits.memory = 512", "with its unit"),
        ("limits.memory = '512'", "with its unit"),
        ("limits.memory = '1,5G'", "with its unit"),
        ("limits.memory = '-1G'", "with its unit"),
        ("limits.memory = '512MB'", "write \"512MiB\""),
        ("limits.memory = '0B'", "leave `memory` out"),
        ("limits.memory = '99999999999999999999T'", "below 8 EiB"),
        ("limits.wall_time = '30'", "with its unit"),
        ("limits.wall_time = '0s'", "above 0"),
        ("limits.tasks = 0", "from 1 to"),
        ("speed.memory_pool = '65M'", "at most 64MiB"),
        ("speed.hotcalls = 'yes'", "true or false"),
    ] {
        let message = parse(body).unwrap_err();
        assert!(message.contains(expected), "{body}\ngave: {message}");
    }
}

#[test]
fn hotcalls_are_on_unless_a_policy_or_a_limit_on_processor_time_says_otherwise() {
    const LIMIT: &str = "limits.cpu_time = '1s'";
    let has_hotcalls = |body: &str, image: &str| {
        let mut policy = parse(body).unwrap();
        policy.bind(parse(image).unwrap());
        policy.has_hotcalls()
    };
    assert!(has_hotcalls("", ""));
    assert!(has_hotcalls("speed.hotcalls = true", LIMIT));
    assert!(!has_hotcalls(LIMIT, "") && !has_hotcalls("", LIMIT));
    assert!(!has_hotcalls("speed.hotcalls = false", ""));
    assert!(!has_hotcalls(
        "speed.hotcalls = true",
        "speed.hotcalls = false"
    ));
}

#[test]
fn the_expansion_keeps_every_section() {
    let policy = parse(
        r#"files = { read = ["?/a\"\n"], write = ['out'], exec = ['/usr'] }
        net = { connect = ['TCP:443', 'tcp:1-9', 'udp', 'udp:[::1]:9', 'tcp:[2001:db8::]/32:1', 'tcp:A.example.:2'], listen = ['tcp:0', 'unix', 'any'] }
        code.jit = false
        limits = { memory = '1.5G', wall_time = '1h 500ms', tasks = 64, cpu_time = '1.5s', disk = '1M' }
        speed = { hotcalls = true, memory_pool = '4097B' }"#,
    );
    let policy = policy.unwrap();
    let text = policy.to_string();
    let again = Policy::parse(&text, "expanded").unwrap();
    assert!(text.contains("read = [\"?/a\\\"\\u000a\"]\nwrite = [\"out\"]\nexec = [\"/usr\"]\n"));
    assert_eq!(again.to_string(), text);
    // It spells the default out.
    let code = vmpl_policy::Code {
        is_named: true,
        ..policy.code
    };
    assert_eq!((again.net, again.code), (policy.net, code));
    assert_eq!((again.limits, again.speed), (policy.limits, policy.speed));
}

#[test]
fn a_peer_needs_an_entry_for_its_protocol_address_and_port() {
    let entries = "'tcp:192.0.2.0/24:443', 'tcp:[::/0]:80', 'tcp:[::ffff:127.0.0.1]:81', \
        'udp:123', 'tcp:DB.example.org.:5432'";
    let net = parse(&format!("net.connect = [{entries}]"))
        .unwrap()
        .net
        .unwrap();
    let leads_to =
        |name: &str, address| name == "db.example.org" && Ok(address) == "10.0.0.7".parse();
    for (protocol, peer, is_reached) in [
        (Protocol::Tcp, "192.0.2.255:443", true),
        (Protocol::Tcp, "[::ffff:192.0.2.1]:443", true),
        (Protocol::Udp, "192.0.2.1:443", false),
        (Protocol::Tcp, "192.0.3.0:443", false),
        (Protocol::Tcp, "[2001:db8::1]:80", true),
        (Protocol::Tcp, "[::ffff:192.0.2.1]:80", false),
        (Protocol::Tcp, "0.0.0.0:81", true),
        (Protocol::Udp, "[::1]:123", true),
        (Protocol::Tcp, "10.0.0.7:5432", true),
        (Protocol::Tcp, "10.0.0.7:443", false),
        (Protocol::Tcp, "10.0.0.8:5432", false),
    ] {
        assert_eq!(
            net.reaches(protocol, peer.parse().unwrap(), leads_to),
            is_reached,
            "{peer}"
        );
    }
    assert!(net.binds(Protocol::Udp, 0) && !net.binds(Protocol::Udp, 123));
}

#[test]
fn too_many_hosts_are_refused_though_ports_have_no_limit() {
    let many = |count, entry: fn(u32) -> String| {
        parse(&format!(
            "net.connect = {:?}",
            Vec::from_iter((1..=count).map(entry))
        ))
    };
    assert!(many(2000, |n| format!("tcp:{n}")).is_ok());
    assert!(
        many(1025, |n| format!("tcp:[::1]:{n}"))
            .unwrap_err()
            .contains("1024 entries")
    );
    assert!(many(256, |n| format!("tcp:n{n}:1")).is_ok());
    assert!(
        many(257, |n| format!("tcp:n{n}:1"))
            .unwrap_err()
            .contains("256 names")
    );
}

#[test]
fn create_and_deny_are_anchored_and_expanded_like_the_other_lists() {
    let text = "version = 1\nfiles = { create = ['out', '~/.cache/a', './~'], deny = ['.env'] }";
    let mut source = Source::decode(text.into(), "p".into()).unwrap();
    source.directory = "/app".into();
    let expanded = source.parse().unwrap().to_string();
    let lists = "create = [\"/app/out\", \"~/.cache/a\", \"/app/~\"]\ndeny = [\"/app/.env\"]\n";
    assert!(expanded.contains(lists), "{expanded}");
    for list in ["create = ['out']", "deny = ['~/.ssh']"] {
        source.text = format!("version = 1\nfiles = {{ read = ['/'], {list} }}");
        assert!(source.parse().is_ok() && source.parse_for_image().is_err());
    }
}
