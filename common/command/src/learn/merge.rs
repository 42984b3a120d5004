//! Adds what a run has taught to a policy's text, and leaves the rest as it was written.

use anyhow::{Context, Result};
use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table, Value};
use vmpl_wire::learned::{Entry, Key, Widened};

use super::list;

const BOM: char = '\u{feff}';
const NEW_POLICY: &str = r#"# Learned by `vmpl policy learn`. It allows whatever the program did, good or bad: read it.
version = 1

[syscalls]
default = "deny"
"#;

/// Adds the three sections where they are missing, since an absent one would allow too much.
pub fn complete(text: &str) -> Result<String> {
    let is_new = text.trim().is_empty();
    edit(if is_new { NEW_POLICY } else { text }, |document| {
        let files = document.get("files").and_then(Item::as_table_like);
        let only_denies = files.is_some_and(|it| it.len() == 1 && it.contains_key("deny"));
        let keys = Key::ALL.into_iter().filter(|key| {
            let is_missing = is_new || !document.contains_key(key.section());
            let is_usual = ![Key::Create, Key::Deny].contains(key);
            is_usual && (is_missing || only_denies && key.section() == "files")
        });
        for key in Vec::from_iter(keys) {
            list_of(document, key)?;
        }
        Ok(())
    })
}

/// `rules` go after the policy's own.
pub fn add(text: &str, entries: &[Entry], rules: &[Table]) -> Result<String> {
    edit(text, |document| {
        for key in Key::ALL {
            let entries = entries.iter().filter(|entry| entry.key == key);
            let new = Vec::from_iter(entries.map(|it| (it.text.clone(), it.widened.map(comment))));
            if !new.is_empty() {
                list::extend(list_of(document, key)?, &new);
            }
        }
        let mut rules = rules.iter().cloned();
        rules.try_for_each(|rule| add_rule(document, rule).context("`syscalls.rule` is not a list"))
    })
}

fn add_rule(document: &mut DocumentMut, mut rule: Table) -> Option<()> {
    let section = document.get_mut("syscalls")?;
    let empty = match section.is_inline_table() {
        true => Item::Value(Array::new().into()),
        false => ArrayOfTables::new().into(),
    };
    match section.as_table_like_mut()?.entry("rule").or_insert(empty) {
        Item::ArrayOfTables(rules) => {
            rule.decor_mut()
                .set_prefix("\n# As in the built-in policy.\n");
            rules.push(rule);
        }
        inline => inline.as_array_mut()?.push(rule.into_inline_table()),
    }
    Some(())
}

fn comment(reason: Widened) -> &'static str {
    match reason {
        Widened::Listed => "it was listed; this allows all beneath it",
        Widened::EntriesChanged => "the names of new files in it vary; this allows all beneath it",
        Widened::MadeByTheRun => "for files that the run made; this allows all beneath it",
        Widened::NameVaries => "the number differs from run to run",
        Widened::NotUnicode => "for a name that is not UTF-8; this allows all beneath it",
        Widened::Fallback => "not seen, but it is the older form of a call that was",
        Widened::Timing => "not seen, but that depends on timing",
        Widened::Leftovers => "not seen, but that depends on what an earlier run has left",
        Widened::Toolchain => "all of it, and with it the toolchains on PATH",
        Widened::Installed => "all of it, since its files differ between machines",
        Widened::Several => "several files in it were used; this allows all beneath it",
        Widened::Outputs => "the run wrote all that it holds",
        Widened::EndingVaries => "the rest of the name differs from run to run",
        Widened::Cache => "a cache; this allows all beneath it",
        Widened::InBundle => "not seen, but a bundle has other files and another user",
        Widened::Secret => "it looks like a secret, and the run did not use it",
    }
}

/// Keeps the byte order mark and the line endings.
pub fn edit(text: &str, change: impl FnOnce(&mut DocumentMut) -> Result<()>) -> Result<String> {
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

#[cfg(test)]
mod tests {
    use std::path::Path;

    use vmpl_policy::{Call, Errno, Policy};
    use vmpl_wire::learned::Finding;

    use super::super::select::select;
    use super::*;

    fn learn(text: &str, learned: &[(Key, &str)]) -> String {
        let text = complete(text).unwrap();
        let learned = learned.iter().map(|&(key, text)| Entry::exact(key, text));
        let (policy, top) = (Policy::parse(&text, "p").unwrap(), Path::new("/no/project"));
        let new = select(&policy, learned.map(Finding::Lacks).collect(), top, top);
        let text = add(&text, &new.entries, &new.rules).unwrap();
        Policy::parse(&text, "p").unwrap();
        text
    }

    #[test]
    fn the_built_in_policys_denials_stay() {
        let calls = ["ioctl", "mount", "keyctl", "chroot", "uselib"].map(|it| (Key::Allow, it));
        for old in [
            "",
            "version = 1\nsyscalls = { allow = ['read'] }",
            "version = 1\nsyscalls.allow = ['read']",
            "version = 1\n[syscalls]\nrule = [{ names = ['read'], action = 'log' }]",
            "version = 1\n[[syscalls.rule]]\nnames = ['read']\naction = 'log'\n[net]",
        ] {
            let text = learn(old, &calls);
            let policy = Policy::parse(&text, "p").unwrap();
            for (call, command, errno) in [
                ("ioctl", 0x5401, None),
                ("ioctl", 0x5412, Some(Errno::EPERM)),
                ("ioctl", 0x541c, Some(Errno::EPERM)),
                ("mount", 0, Some(Errno::EPERM)),
                ("keyctl", 0, Some(Errno::EPERM)),
                ("chroot", 0, None),
                ("uselib", 0, Some(Errno::ENOSYS)),
            ] {
                let verdict = policy.verdict(Call::from_name(call).unwrap(), &[command; 6]);
                let expected = errno.map_or(vmpl_filter::Action::Allow, |it| {
                    vmpl_filter::Action::Deny(it.0)
                });
                assert_eq!(verdict.action, expected, "{call} in {text}");
            }
            assert_eq!(learn(&text, &calls), text);
        }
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
            "version = 1\n[files]\ndeny = ['.env'] # alone\n",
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
