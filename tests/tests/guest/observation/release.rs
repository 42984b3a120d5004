//! What reads the log, the report or the counters of version 1 can read today's.
//!
//! The files in `version-1` are what release 0.1.0 wrote for the command below, run in `/tmp/v1`.

use std::fs;

use serde_json::Value;
use vmpl_tests::{Link, Test, Trial, trials};

pub fn trials() -> Vec<Trial> {
    trials![todays_files_keep_every_key_and_meaning]
}

const KEPT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/guest/observation/version-1"
);
const OPTIONS: &str = "run -p p.toml --log log.jsonl --report report.json \
    --counters counters.json --probe observed:main --";
const SCRIPT: &str =
    "./observed mkdir a a; read x <p.toml; ./observed talk 4008; ./peek; ./observed fill 0";

/// These depend on the moment, the compiler or the libraries. Their form must stay.
#[rustfmt::skip]
const VARYING: [&str; 11] = [
    "time", "pid", "ip", "args", "strings", "address", "offset", "readable", "code_pages",
    "protected_pages", "files",
];

/// Asserts that `new` has all of `old`: the same values if `exactly`, and else the same form.
fn assert_keeps(old: &Value, new: &Value, exactly: bool, place: &str) {
    let is_hex = |text: &str| text.starts_with("0x");
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, value) in old {
                let (found, place) = (new.get(key), format!("{place}.{key}"));
                let found = found.unwrap_or_else(|| panic!("{place} is gone"));
                // A program that reads its code may be dead before anyone asks for its name.
                if key == "executable" && old["event"] == "violation" && found.is_null() {
                    continue;
                }
                let exactly = exactly && !VARYING.contains(&key.as_str());
                assert_keeps(value, found, exactly || key == "version", &place);
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            assert_eq!(old.len(), new.len(), "{place}");
            let pairs = old.iter().zip(new);
            pairs.for_each(|(old, new)| assert_keeps(old, new, exactly, place));
        }
        _ if exactly => assert_eq!(old, new, "{place}"),
        (Value::String(old), Value::String(new)) => assert_eq!(is_hex(old), is_hex(new), "{place}"),
        (Value::Number(_), Value::Number(_)) => {}
        // A register may point to text by chance.
        _ => assert!(place.ends_with(".strings"), "{place}: {old} and {new}"),
    }
}

fn todays_files_keep_every_key_and_meaning(t: &Test) {
    t.write("p.toml", fs::read(format!("{KEPT}/p.toml")).unwrap());
    t.compile("observed", Link::Static);
    t.compile("peek", Link::Static);
    t.vmpl(OPTIONS.split(' ').chain(["sh", "-c", SCRIPT]))
        .exits(159);

    for name in ["log.jsonl", "report.json", "counters.json"] {
        let read = |text: String| {
            let values = serde_json::Deserializer::from_str(&text).into_iter();
            Value::Array(values.map(Result::unwrap).collect())
        };
        let old = fs::read_to_string(format!("{KEPT}/{name}")).unwrap();
        let old = read(old.replace("/tmp/v1", t.dir().to_str().unwrap()));
        let new = read(fs::read_to_string(t.dir().join(name)).unwrap());
        assert_keeps(&old, &new, name != "counters.json", name);
    }
}
