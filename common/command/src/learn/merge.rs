//! Adds what a run has taught to a policy's text, and leaves the rest as it was written.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use toml_edit::{Array, DocumentMut, Item, Table, Value};
use vmpl_policy::{Call, Endpoints, Origin, Policy};
use vmpl_wire::learned::{Entry, Key, Widened};

use super::list;

const BOM: char = '\u{feff}';
const NEW_POLICY: &str = r#"# Learned by `vmpl policy learn`. It allows whatever the program did, good or bad: read it.
version = 1

[syscalls]
default = "deny"
"#;

/// Whether a run makes these depends on contention, on the heap, and on the machine's clock source.
#[rustfmt::skip]
const BY_CHANCE: [&str; 10] = [
    "futex", "sched_yield", "brk", "madvise", "mmap", "mremap", "munmap", "clock_gettime",
    "gettimeofday", "time",
];
/// Runtimes make these to back off, to grow a thread's heap, and to interrupt another thread.
#[rustfmt::skip]
const BY_CHANCE_WITH_THREADS: [&str; 7] = [
    "clock_nanosleep", "nanosleep", "mprotect", "getpid", "gettid", "rt_sigprocmask", "tgkill",
];

/// A program falls back from the first of a pair to the second, which can do no more. `mv` does
/// when the target exists, as it will on the second run.
const OLDER_FORMS: [(&str, &str); 5] = [
    ("clone3", "clone"),
    ("faccessat2", "faccessat"),
    ("openat2", "openat"),
    ("renameat2", "renameat"),
    ("statx", "newfstatat"),
];

/// Adds the three sections where they are missing, since an absent one would allow too much.
pub fn complete(text: &str) -> Result<String> {
    let is_new = text.trim().is_empty();
    edit(if is_new { NEW_POLICY } else { text }, |document| {
        for key in Key::ALL {
            if is_new || !document.contains_key(key.section()) {
                let keys = Key::ALL.into_iter();
                for key in keys.filter(|it| it.section() == key.section()) {
                    list_of(document, key)?;
                }
            }
        }
        Ok(())
    })
}

/// `entries` are what [`select`] has left.
pub fn add(text: &str, entries: &[Entry]) -> Result<String> {
    edit(text, |document| {
        for key in Key::ALL {
            let entries = entries.iter().filter(|entry| entry.key == key);
            let new = Vec::from_iter(entries.map(|it| (it.text.clone(), it.widened.map(comment))));
            if !new.is_empty() {
                list::extend(list_of(document, key)?, &new);
            }
        }
        Ok(())
    })
}

fn comment(reason: Widened) -> &'static str {
    match reason {
        Widened::Listed => "it was listed; this allows all beneath it",
        Widened::EntriesChanged => "files were made or removed in it; this allows all beneath it",
        Widened::MadeByTheRun => "for files that the run made; this allows all beneath it",
        Widened::NameVaries => "the number differs from run to run",
        Widened::NotUnicode => "for a name that is not UTF-8; this allows all beneath it",
        Widened::Fallback => "not seen, but it is the older form of a call that was",
        Widened::Timing => "not seen, but that depends on timing",
    }
}

fn edit(text: &str, change: impl FnOnce(&mut DocumentMut) -> Result<()>) -> Result<String> {
    let mut document: DocumentMut = text.trim_start_matches(BOM).parse()?;
    change(&mut document)?;
    let mut changed = document.to_string();
    if text.contains("\r\n") {
        changed = changed.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    if text.starts_with(BOM) {
        changed.insert(0, BOM);
    }
    Ok(changed)
}

fn list_of(document: &mut DocumentMut, key: Key) -> Result<&mut Array> {
    let section = document.entry(key.section()).or_insert(Table::new().into());
    let list = section.as_table_like_mut().and_then(|section| {
        let empty = Item::Value(Value::Array(Array::new()));
        section.entry(key.name()).or_insert(empty).as_array_mut()
    });
    list.with_context(|| format!("`{}.{}` is not a list", key.section(), key.name()))
}

/// The fewest entries that give `policy` all the `learned`, and what timing may ask for next time.
pub fn select(policy: &Policy, mut learned: Vec<Entry>) -> Vec<Entry> {
    learned.extend(foreseen(&learned));
    // The first reason for each, and a directory just before what is in it.
    let mut sorted = BTreeMap::new();
    for entry in learned.iter().filter(|entry| lacks(policy, entry)) {
        let place = (entry.key, Path::new(&entry.text));
        sorted.entry(place).or_insert(entry);
    }
    let has = |key, path| sorted.contains_key(&(key, path));
    let old_writes = policy.files.iter().flat_map(|files| &files.write);
    let needed = sorted.iter().filter_map(|(&(key, path), &entry)| {
        let mut above = path.ancestors().skip(1);
        let is_implied = |path| key == Key::Read && (has(Key::Write, path) || has(Key::Exec, path));
        let is_file = key.section() == "files";
        if is_file && (is_implied(path) || above.clone().any(|it| has(key, it) || is_implied(it))) {
            return None;
        }
        let mut entry = entry.clone();
        let is_writable = |it| has(Key::Write, it) || old_writes.clone().any(|old| old.path == it);
        // The program may have removed it.
        if key == Key::Exec && above.any(is_writable) {
            entry.text.insert(0, '?');
        }
        Some(entry)
    });
    needed.collect()
}

/// The calls that the same run may make next time, beyond those in `learned`.
fn foreseen(learned: &[Entry]) -> Vec<Entry> {
    let calls = || learned.iter().filter(|entry| entry.key == Key::Allow);
    let seen = |name| calls().any(|entry| entry.text == name);
    let by_chance = [
        (calls().next().is_some(), &BY_CHANCE[..]),
        (seen("clone") || seen("clone3"), &BY_CHANCE_WITH_THREADS),
    ];
    let by_chance = by_chance.into_iter().filter(|it| it.0).flat_map(|it| it.1);
    let older = OLDER_FORMS.iter().filter(|(newer, _)| seen(newer));
    let names = by_chance.map(|name| (name, Widened::Timing));
    let names = names.chain(older.map(|(_, name)| (name, Widened::Fallback)));
    let entries = names.map(|(&name, reason)| Entry {
        widened: Some(reason),
        ..Entry::exact(Key::Allow, name)
    });
    entries.collect()
}

/// The supervisor has held paths against the policy, since only the guest knows where they lead.
fn lacks(policy: &Policy, entry: &Entry) -> bool {
    let text = entry.text.as_str();
    let has = |endpoints: &Endpoints| endpoints.any || endpoints.entries().any(|it| it == text);
    let (files, net) = (policy.files.as_ref(), policy.net.as_ref());
    let paths = match entry.key {
        Key::Allow => {
            let call = Call::from_name(text).filter(|&call| !policy.has_rule_for(call));
            let origin = call.and_then(|call| policy.origin(policy.verdict(call, &[0; 6]).rule));
            let passes = call.is_some_and(|call| policy.always_allows(call));
            return origin == Some(Origin::Default) && !passes;
        }
        Key::Connect => return net.is_some_and(|net| !has(&net.connect)),
        Key::Listen => return net.is_some_and(|net| !has(&net.listen)),
        Key::Read => files.map(|files| &files.read),
        Key::Write => files.map(|files| &files.write),
        Key::Exec => files.map(|files| &files.exec),
    };
    paths.is_some_and(|paths| paths.iter().all(|old| old.path != Path::new(text)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learn(text: &str, learned: &[(Key, &str)]) -> String {
        let text = complete(text).unwrap();
        let learned = learned.iter().map(|&(key, text)| Entry::exact(key, text));
        let entries = select(&Policy::parse(&text, "p").unwrap(), learned.collect());
        let text = add(&text, &entries).unwrap();
        Policy::parse(&text, "p").unwrap();
        text
    }

    #[test]
    fn an_entry_that_another_implies_is_left_out() {
        let learned = [
            (Key::Read, "/a/b"),
            (Key::Read, "/a"),
            (Key::Read, "/ab"),
            (Key::Read, "/bin/x"),
            (Key::Exec, "/bin/x"),
            (Key::Read, "/w/in"),
            (Key::Write, "/w/out"),
            (Key::Exec, "/w/x"),
            (Key::Write, "/w"),
        ];
        let text = learn("", &learned).replace(char::is_whitespace, "");
        let files = r#"[files]read=["/a","/ab",]write=["/w",]exec=["/bin/x","?/w/x",][net]"#;
        assert!(text.contains(files), "{text}");
    }

    #[test]
    fn what_the_user_wrote_stays_in_whatever_form() {
        let learned = [
            (Key::Allow, "read"),
            (Key::Read, "/b"),
            (Key::Connect, "tcp:1"),
        ];
        for old in [
            "version = 1 # one\n\n# calls\n[syscalls]\nallow = [\n    'write', # two\n]\n# end\n",
            "\u{feff}# top\r\nversion = 1\r\n[limits]\r\ntasks = 3 # few\r\n",
            "version = 1\nfiles = { write = ['/c'] } # inline\nsyscalls.default = 'kill'\n",
            "version = 1\n[[syscalls.rule]]\nnames = ['mkdir'] # no\naction = 'kill'\n",
        ] {
            let new = learn(old, &learned);
            let mut rest = new.chars();
            assert!(old.chars().all(|c| rest.any(|it| it == c)), "{new}");
            assert_eq!(
                new.matches('\n').count() == new.matches('\r').count(),
                old.contains('\r')
            );
            let policy = Policy::parse(&new, "p").unwrap();
            assert!(policy.always_allows(Call::from_name("read").unwrap()));
            assert_eq!(policy.files.unwrap().read[0].path, Path::new("/b"));
            assert_eq!(learn(&new, &learned), new);
        }
    }

    #[test]
    fn a_call_that_has_a_rule_is_not_widened() {
        let rule = "names = ['mmap']\nargs = { prot = 1 }\naction = 'allow'";
        let old = format!("version = 1\n[[syscalls.rule]]\n{rule}");
        let new = learn(&old, &[(Key::Allow, "mmap"), (Key::Allow, "read")]);
        assert!(
            new.contains("\"futex\", # not seen") && !new.contains("\"mmap\""),
            "{new}"
        );
    }
}
