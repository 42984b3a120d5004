//! Adds to a policy's text, and leaves the rest as it was written.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use toml_edit::{Array, InlineTable, Item, Table, Value};
use vmpl_bundle::DIRECTORY;
use vmpl_command::learn::{edit, extend_list};
use vmpl_policy::{Enclave, Escaped, List};

const HEADER: &str = "\
# Learned by `vmpl enclave learn`. A bundle is public, with its command, its environment and all
# that is `trusted`: read this before you build one.
version = 1
";
const OPEN: &str =
    "The operator can read and change all that is in these. For secrecy, use `encrypted`.";

/// As a policy names `place`.
pub(super) fn written(place: &Path) -> String {
    let Ok(rest) = place.strip_prefix(DIRECTORY) else {
        return place.to_string_lossy().into_owned();
    };
    match rest.to_string_lossy().into_owned() {
        rest if rest.is_empty() => ".".into(),
        // These mean something else at the start of an entry.
        rest if rest.starts_with(['?', '~']) => format!("./{rest}"),
        rest => rest,
    }
}

/// On one line, and harmless to a terminal.
fn string(text: &str) -> Value {
    let escaped = Vec::from_iter(text.split('\n').map(|it| Escaped(it).to_string()));
    let quoted = format!("\"{}\"", escaped.join("\\n"));
    quoted.parse().expect("it is escaped")
}

/// Adds what `new` has beyond `old`, which is what `text` holds.
pub(super) fn add(
    text: &str,
    old: Option<&Enclave>,
    new: &Enclave,
    trusted: &BTreeSet<PathBuf>,
    is_sealed: bool,
) -> Result<String> {
    let first = format!(
        "{HEADER}\n[enclave]\n{}",
        List::quoted("command", &new.command)
    );
    let (text, old) = old.map_or((&*first, Enclave::default()), |old| (text, old.clone()));
    edit(text, |document| {
        let section = document["enclave"].as_table_mut();
        let section = section.context("write `enclave` as a section, headed [enclave]")?;
        let env = new.env.iter().filter(|it| !old.env.contains_key(it.0));
        let env = env.map(|(name, value)| (name.clone(), value));
        add_to_table(
            section,
            "env",
            Item::Value(InlineTable::new().into()),
            env.collect(),
        )?;
        add_to_list(
            section,
            "pass_env",
            new.pass_env.difference(&old.pass_env).cloned(),
        )?;
        if let (None, Some(owner)) = (old.owner, new.owner) {
            section["owner"] = toml_edit::value(hex::encode(owner));
        }
        add_to_list(
            section,
            "secrets",
            new.secrets.difference(&old.secrets).cloned(),
        )?;
        add_to_list(section, "trusted", trusted.iter().map(|it| written(it)))?;
        let excluded = new.exclude.difference(&old.exclude);
        add_to_list(section, "exclude", excluded.map(|it| written(it)))?;
        for mount in new
            .untrusted
            .iter()
            .filter(|it| !old.untrusted.contains(it))
        {
            let path = written(OsStr::from_bytes(&mount.path).as_ref());
            add_untrusted(section, &path, &String::from_utf8_lossy(&mount.from))?;
        }
        let inline = new
            .inline
            .iter()
            .filter(|it| !old.inline.contains_key(it.0));
        let inline = inline.map(|(place, text)| (written(place), text));
        add_to_table(section, "inline", Table::new().into(), inline.collect())?;
        if is_sealed && old.sealed.is_none() {
            let usual = [("request", "1MiB"), ("reply", "64KiB"), ("time", "2s")];
            section["sealed"] = Table::from_iter(usual).into();
        }
        Ok(())
    })
}

fn add_to_table(
    section: &mut Table,
    key: &str,
    empty: Item,
    new: BTreeMap<String, &String>,
) -> Result<()> {
    for (name, text) in new {
        let table = section
            .entry(key)
            .or_insert(empty.clone())
            .as_table_like_mut();
        let table = table.with_context(|| format!("`{key}` is not a table"))?;
        table.insert(&name, Item::Value(string(text)));
    }
    Ok(())
}

fn add_to_list(section: &mut Table, key: &str, new: impl Iterator<Item = String>) -> Result<()> {
    let new = Vec::from_iter(new.map(|it| (it, None)));
    if !new.is_empty() {
        let list = section.entry(key).or_insert(toml_edit::value(Array::new()));
        let list = list.as_array_mut();
        extend_list(
            list.with_context(|| format!("`{key}` is not a list"))?,
            &new,
        );
    }
    Ok(())
}

fn add_untrusted(section: &mut Table, path: &str, from: &str) -> Result<()> {
    let entry = InlineTable::from_iter([("path", string(path)), ("from", string(from))]);
    if !section.contains_key("untrusted") {
        section["untrusted"] = toml_edit::value(Array::new());
        if let Some(mut key) = section.key_mut("untrusted") {
            key.leaf_decor_mut().set_prefix(format!("# {OPEN}\n"));
        }
    }
    match &mut section["untrusted"] {
        Item::ArrayOfTables(list) => list.push(entry.into_table()),
        list => (list.as_array_mut().context("`untrusted` is not a list")?).push(entry),
    }
    Ok(())
}

/// Adds `[net]` and `[syscalls]` where they are missing, since then they allow nearly all.
pub(super) fn with_rules(text: &str) -> Result<String> {
    edit(text, |document| {
        let net = Table::from_iter(["connect", "listen"].map(|it| (it, Array::new())));
        document.entry("net").or_insert(net.into());
        let syscalls = Table::from_iter([("default", "deny")]);
        document.entry("syscalls").or_insert(syscalls.into());
        Ok(())
    })
}

/// Puts the `notes` that it lacks above `[enclave]`.
pub(super) fn comment(text: &str, notes: &[String]) -> Result<String> {
    const WIDTH: usize = 100;
    let wrapped = |note: &String| {
        let mut lines = vec!["# Note:".to_owned()];
        for word in vmpl_process::message::inert(note).split(' ') {
            match lines.last_mut().filter(|it| it.len() + word.len() < WIDTH) {
                Some(line) => *line += &format!(" {word}"),
                None => lines.push(format!("#   {word}")),
            }
        }
        lines.join("\n") + "\n"
    };
    edit(text, |document| {
        if let Some(section) = document["enclave"].as_table_mut() {
            let old = section.decor().prefix().and_then(|it| it.as_str());
            let mut above = old.unwrap_or("\n").replace("\r\n", "\n");
            for note in notes.iter().map(wrapped) {
                if !above.contains(&note) {
                    above += &note;
                }
            }
            section.decor_mut().set_prefix(above);
        }
        Ok(())
    })
}
