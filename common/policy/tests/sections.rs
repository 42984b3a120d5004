//! `[files]`, `[net]`, `[limits]` and `[speed]`, as they are read and written.

use std::path::Path;
use std::time::Duration;

use vmpl_policy::{Limits, Policy, Source, parse_duration};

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
        ("files.read = ['~/x']", "does not expand `~`"),
        ("files.execute = []", "`exec`"),
        (
            "net.connect = ['tcp:example.org:443']",
            "host names are not judged",
        ),
        ("net.connect = ['10.0.0.1:80']", "host names are not judged"),
        (
            "net.connect = ['tcp:[::1]:80']",
            "host names are not judged",
        ),
        ("net.connect = ['udp:53']", "only TCP's ports"),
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
fn the_expansion_keeps_every_section() {
    let policy = parse(
        r#"files = { read = ["?/a\"\n"], write = ['out'], exec = ['/usr'] }
        net = { connect = ['TCP:443', 'tcp:1-9', 'udp'], listen = ['tcp:0', 'unix', 'any'] }
        code.jit = false
        limits = { memory = '1.5G', wall_time = '1h 500ms', tasks = 64 }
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
