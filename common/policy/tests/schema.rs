//! `policies/policy.schema.json` against the parser.

use std::collections::BTreeSet;
use std::fs;

use regex_lite::Regex;
use serde_json::{Value, json};
use toml::de::{DeTable, DeValue};
use vmpl_policy::{Call, Constants, Errno, Policy, groups};

const POLICIES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../policies");

fn schema() -> Value {
    let text = fs::read_to_string(format!("{POLICIES}/policy.schema.json")).unwrap();
    serde_json::from_str(&text).unwrap()
}

fn to_json(value: &DeValue) -> Value {
    match value {
        DeValue::String(text) => json!(text),
        DeValue::Integer(n) => json!(i64::from_str_radix(n.as_str(), n.radix()).unwrap()),
        DeValue::Boolean(truth) => json!(truth),
        DeValue::Array(list) => list.iter().map(|item| to_json(item.get_ref())).collect(),
        DeValue::Table(table) => table
            .iter()
            .map(|(key, item)| (key.to_string(), to_json(item.get_ref())))
            .collect(),
        DeValue::Float(_) | DeValue::Datetime(_) => Value::Null,
    }
}

/// Knows the keywords that the schema uses, and fails on any other.
fn valid(root: &Value, schema: &Value, value: &Value) -> bool {
    let Some(keywords) = schema.as_object() else {
        return *schema == true;
    };
    let has = |key: &Value| value.get(key.as_str().unwrap()).is_some();
    let fields = || value.as_object().into_iter().flatten();
    keywords.iter().all(|(keyword, wanted)| {
        let each = || wanted.as_array().unwrap().iter();
        let count = |count: Option<usize>| count.is_none_or(|n| Some(n as u64) >= wanted.as_u64());
        match keyword.as_str() {
            "$schema" | "title" | "description" | "default" | "examples" | "definitions" => true,
            "$ref" => valid(
                root,
                root.pointer(&wanted.as_str().unwrap()[1..]).unwrap(),
                value,
            ),
            "type" => match wanted.as_str().unwrap() {
                "object" => value.is_object(),
                "array" => value.is_array(),
                "string" => value.is_string(),
                "integer" => value.is_i64(),
                _ => *wanted == "boolean" && value.is_boolean(),
            },
            "enum" => each().any(|choice| choice == value),
            "anyOf" => each().any(|choice| valid(root, choice, value)),
            "pattern" => {
                let pattern = Regex::new(wanted.as_str().unwrap()).unwrap();
                value.as_str().is_none_or(|text| pattern.is_match(text))
            }
            "minimum" => !value.is_i64() || value.as_i64() >= wanted.as_i64(),
            "maximum" => !value.is_i64() || value.as_i64() <= wanted.as_i64(),
            "minItems" => count(value.as_array().map(Vec::len)),
            "minProperties" => count(value.as_object().map(|table| table.len())),
            "items" => value
                .as_array()
                .into_iter()
                .flatten()
                .all(|item| valid(root, wanted, item)),
            "required" => each().all(has),
            "dependencies" => fields().all(|(key, _)| match &wanted[key] {
                Value::Array(keys) => keys.iter().all(has),
                schema => schema.is_null() || valid(root, schema, value),
            }),
            "properties" => {
                fields().all(|(key, v)| wanted.get(key).is_none_or(|s| valid(root, s, v)))
            }
            "additionalProperties" => fields()
                .all(|(key, v)| schema["properties"].get(key).is_some() || valid(root, wanted, v)),
            _ => panic!("the keyword {keyword}"),
        }
    })
}

#[track_caller]
fn assert_agreed(schema: &Value, text: &str, good: bool) {
    let document = to_json(&DeValue::Table(DeTable::parse(text).unwrap().into_inner()));
    assert_eq!(
        Policy::parse(text, "p").is_ok(),
        good,
        "the parser on {text}"
    );
    assert_eq!(
        valid(schema, schema, &document),
        good,
        "the schema on {text}"
    );
}

/// Writes the list that ends the file again.
fn update_constants() {
    const INDENT: &str = "\n       ";
    let path = format!("{POLICIES}/policy.schema.json");
    let old = fs::read_to_string(&path).unwrap();
    let mut text = old[..=old.rfind('[').unwrap()].to_owned() + INDENT;
    for name in BTreeSet::from_iter(Constants::all().map(|c| c.0).chain(["NULL"])) {
        if text.len() - text.rfind('\n').unwrap() + name.len() > 116 {
            text += INDENT;
        }
        text += &format!(" \"{name}\",");
    }
    text.pop();
    fs::write(path, text + "\n      ]\n    }\n  }\n}\n").unwrap();
}

/// `UPDATE_SCHEMA=1` writes the constants.
#[test]
fn the_schema_offers_every_name() {
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        update_constants();
    }
    let schema = schema();
    let names = Call::all()
        .map(Call::name)
        .chain(groups().map(|group| group.0));
    for (definition, known) in [
        ("name", BTreeSet::from_iter(names)),
        ("errno", Errno::named().map(|errno| errno.0).collect()),
        (
            "constant",
            Constants::all().map(|c| c.0).chain(["NULL"]).collect(),
        ),
    ] {
        let listed = schema["definitions"][definition]["enum"]
            .as_array()
            .unwrap();
        let listed = BTreeSet::from_iter(listed.iter().map(|name| name.as_str().unwrap()));
        let odd = Vec::from_iter(known.symmetric_difference(&listed));
        assert!(odd.is_empty(), "only one of the two has {odd:?}");
    }
}

#[test]
fn both_take_the_examples_and_their_expansions() {
    let schema = schema();
    let paths = fs::read_dir(POLICIES)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().is_some_and(|e| e == "toml")) {
        let text = fs::read_to_string(path).unwrap();
        assert_agreed(&schema, &text, true);
        assert_agreed(
            &schema,
            &Policy::parse(&text, "p").unwrap().to_string(),
            true,
        );
    }
}

#[test]
fn both_take_and_refuse_the_same_values() {
    let schema = schema();
    let rule = |rest| format!("syscalls.rule = [{{ names = ['kill'], {rest} }}]");
    let (errno, sig) = (
        rule("action = 'deny', errno = _"),
        rule("action = 'log', args.sig = _"),
    );
    // Good values and bad ones, with a semicolon between two.
    for (line, good, bad) in [
        (
            "_ = {}",
            "syscalls; files; net; code; limits; speed",
            "file",
        ),
        (
            "syscalls._",
            "default = 'kill'; allow = ['@aio']",
            "default = 'log'; allow = ['x']; deny = []",
        ),
        (
            &rule("_"),
            "action = 'log'",
            "action = 'trap'; args = {}; action = 'log', arg = 1",
        ),
        (&errno, "'EACCES'; 133", "'EACCESS'; 0; 134"),
        (
            &sig,
            "-1; 'SIGINT'; 'SIGHUP | 0x2'; [1, '2']",
            "[]; true; 1.5; 'SIGITN'; [[1]]; {}",
        ),
        (
            &sig,
            "{ not = [1], min = 0, max = 9 }; { mask = 3, eq = 1 }",
            "{ mask = 1 }; { min = [1] }",
        ),
        (
            &sig,
            "{ any_bits = 1, all_bits = [2], only_bits = 7 }",
            "{ bits = 1 }",
        ),
        (
            "files._",
            "read = ['/a', '?b']; write = []; exec = []; create = ['~/a', 'b*']",
            "create = ['*.o']; deny = ['.env']; read = ['?']; read = '/'; run = []",
        ),
        (
            "files = { read = [], deny = [_] }",
            "'a'; '?~/b'",
            "'?'; 'a*'",
        ),
        (
            "net.connect = [_]",
            "'tcp:80'; 'tcp:1-9'; 'udp'; 'unix'; 'any'; 'udp:1'; 'tcp:a.b:1'; 'tcp:10.0.0.0/8:1'; 'udp:[fe80::/10]:1'",
            "'tcp'; 'tcp:a'; 'tcp:*.a:1'; 'tcp:::1:1'; 80",
        ),
        (
            "net._",
            "listen = ['tcp:0']",
            "bind = []; listen = ['tcp:a:1']",
        ),
        (
            "code._",
            "jit = false; require_rmp = true; execute_only = 'off'",
            "jit = 1; execute_only = 'on'",
        ),
        (
            "code.readable = [{ _ }]",
            "file = '/a', range = '0x1-0x2'",
            "file = 'a'; range = '0x1-0x2'",
        ),
        (
            "limits.memory = _",
            "'512M'; '512 MiB'; '1.5GiB'; '9B'",
            "512; '512'; '512MB'",
        ),
        (
            "limits._",
            "wall_time = '1m 30s'; tasks = 64; cpu_time = '2s'; disk = '1G'",
            "disk = 1; wall_time = '30'; tasks = 0; cpu = 1",
        ),
        (
            "enclave = { _ }",
            "command = ['a', '']",
            "env = {}; command = []; command = 'a'",
        ),
        (
            "enclave.command = ['a']\n_",
            "net = {}; enclave.env.A = 'b'; enclave.signals = ['SIGHUP']; enclave.trusted = ['.']",
            "files = {}; enclave.env.A = 1; enclave.signals = ['SIGKILL']; enclave.exclude = ['?a']",
        ),
        (
            "enclave = { command = ['a'], _ }",
            "untrusted = [{ path = 'a', from = 'b' }]; inline.a = ''; sealed = { clients = 64 }",
            "untrusted = [{ path = 'a' }]; owner = 'ab'; sealed = { clients = 0 }; sealed.time = 1",
        ),
        (
            "speed._",
            "hotcalls = true; memory_pool = '0B'",
            "hotcalls = 'on'; pool = '1M'",
        ),
    ] {
        for (values, good) in [(good, true), (bad, false)] {
            for value in values.split("; ") {
                assert_agreed(
                    &schema,
                    &format!("version = 1\n{}", line.replacen('_', value, 1)),
                    good,
                );
            }
        }
    }
    assert_agreed(&schema, "", false);
    assert_agreed(&schema, "version = 2", false);
}
