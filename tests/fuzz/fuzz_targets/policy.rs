//! The input as a policy's text, and as its compiled form.

#![no_main]

use std::fs;

use vmpl_filter::{Action, Filter};
use vmpl_policy::{Call, Policy};

libfuzzer_sys::fuzz_target!(init: vmpl_fuzz::sow("policy", seeds()), |data: &[u8]| {
    compiled(data);
    if let Ok(text) = str::from_utf8(data) {
        source(text);
    }
});

/// The shipped policies, the examples in the manual, and the built-in policy compiled.
fn seeds() -> Vec<Vec<u8>> {
    let root = vmpl_fuzz::repository();
    let shipped = fs::read_dir(root.join("policies")).unwrap();
    let shipped = shipped.map(|file| fs::read(file.unwrap().path()).unwrap());
    let manual = fs::read_to_string(root.join("docs/policy.md")).unwrap();
    let examples = manual.split("```").filter_map(|s| s.strip_prefix("toml\n"));
    shipped
        .chain(examples.map(|example| versioned(example).into()))
        .chain([Policy::built_in().compile()])
        .collect()
}

fn versioned(example: &str) -> String {
    format!("version = 1\n{}", example.replace("version = 1", ""))
}

fn compiled(bytes: &[u8]) {
    let Ok(filter) = Filter::parse(bytes) else {
        return;
    };
    for number in (0..=bytes.len() as u64 / 8).chain([u64::MAX]) {
        if let Action::Deny(errno) = filter.judge(number, &[number; 6]).action {
            assert!((1..512).contains(&errno), "{errno} is no errno");
        }
    }
}

fn source(text: &str) {
    let policy = match Policy::parse(text, "fuzz.toml") {
        Ok(policy) => policy,
        Err(error) => {
            let message = error.to_string();
            return assert!(!message.contains(char::is_control), "{message:?}");
        }
    };
    let bytes = policy.compile();
    let filter = Filter::parse(&bytes).expect("the compiler writes a filter");
    let expanded = Policy::parse(&policy.to_string(), "expanded").expect("the expansion is valid");
    let args = [0, 1, 2, 3, 4, 5].map(|n| (text.len() as u64) >> n & 0xf);
    let judge = |call: Call| filter.judge(call.number() as u64, &args);
    for call in Call::all() {
        assert_eq!(judge(call), policy.verdict(call, &args), "{call}");
        assert_eq!(
            judge(call).action,
            expanded.verdict(call, &args).action,
            "{call}"
        );
        assert!(policy.origin(judge(call).rule).is_some(), "{call}");
    }
    for guarded in ["init_module", "iopl", "io_uring_setup"] {
        let action = judge(Call::from_name(guarded).unwrap()).action;
        assert!(
            matches!(action, Action::Deny(_) | Action::Kill),
            "{guarded}"
        );
    }
}
