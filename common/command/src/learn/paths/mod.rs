//! Chooses what `[files]` gains from the files that a run used.
//!
//! The entries must fit another checkout, clean or used, and another user's toolchains. For that,
//! reading and executing are widened to trees, but never to a home directory or a secret.

mod names;
mod places;
mod reads;
mod secrets;
#[cfg(test)]
mod tests;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use vmpl_policy::{Escaped, Files, PathEntry};
use vmpl_wire::learned::{Entry, FileUse, Key, Op, Widened};

use super::select::Additions;
pub use places::Places;
pub use secrets::looks_secret;

/// Any other path gets a `?`.
#[rustfmt::skip]
const ON_EVERY_MACHINE: [&str; 12] = [
    "/dev/null", "/dev/pts", "/dev/random", "/dev/shm", "/dev/tty", "/dev/urandom", "/dev/zero",
    "/proc", "/tmp", "/usr/bin", "/usr/lib", "/usr/share",
];

/// Entries by their absolute paths, each with the first reason for it.
#[derive(Default)]
struct Chosen(BTreeMap<Key, BTreeMap<PathBuf, Option<Widened>>>);

impl Chosen {
    fn add(&mut self, key: Key, path: &Path, why: Option<Widened>) {
        self.0
            .entry(key)
            .or_default()
            .entry(path.into())
            .or_insert(why);
    }

    fn replace(&mut self, key: Key, path: &Path, why: Widened) {
        self.0
            .entry(key)
            .or_default()
            .insert(path.into(), Some(why));
    }

    fn has(&self, key: Key, path: &Path) -> bool {
        self.0.get(&key).is_some_and(|list| list.contains_key(path))
    }

    fn paths(&self, key: Key) -> impl Iterator<Item = &Path> {
        self.0
            .get(&key)
            .into_iter()
            .flat_map(BTreeMap::keys)
            .map(PathBuf::as_path)
    }

    fn iter(&self) -> impl Iterator<Item = (Key, &Path, Option<Widened>)> {
        let lists = self.0.iter();
        lists.flat_map(|(&key, list)| list.iter().map(move |(path, &why)| (key, &**path, why)))
    }

    /// Whether another entry allows all that this one does, wherever the project is moved.
    fn implies(&self, key: Key, path: &Path, places: &Places) -> bool {
        let (above, here): (&[Key], &[Key]) = match key {
            Key::Read => (&[Key::Read], &[Key::Write, Key::Create, Key::Exec]),
            Key::Write => (&[Key::Write], &[Key::Create]),
            // It is what lets the entry of `exec` be missing.
            Key::Create if self.has(Key::Exec, path) => (&[Key::Create], &[]),
            Key::Create => (&[Key::Write, Key::Create], &[]),
            _ => (&[key], &[]),
        };
        let has = |keys: &[Key], path| keys.iter().any(|&key| self.has(key, path));
        let moves_along =
            |it: &&Path| places.root_of(it).is_some() == places.root_of(path).is_some();
        let mut directories = path.ancestors().skip(1).take_while(moves_along);
        has(here, path) || directories.any(|it| has(above, it) || has(here, it))
    }
}

/// `uses` are in the order of the run. For `settled` the supervisor has chosen the path already.
pub fn select(
    old: &Files,
    uses: &[FileUse],
    settled: &[Entry],
    places: &Places,
    new: &mut Additions,
) {
    let old = listed(old, places);
    let mut chosen = Chosen::default();
    for Entry { key, text, widened } in settled {
        match key {
            Key::Write => writes::add_directory(text.as_ref(), *widened, places, &mut chosen),
            _ => chosen.add(*key, text.as_ref(), *widened),
        }
    }
    writes::choose(uses, places, &mut chosen);
    let old_names = Vec::from_iter(old.paths(Key::Create).map(PathBuf::from));
    reads::choose(uses, &old_names, places, &mut chosen);

    for (key, list) in &mut chosen.0 {
        for (path, _) in list.extract_if(.., |path, _| places.holds_home(path)) {
            new.notes.push(format!(
                "the program also needed \"{}\" in `{}`. That opens the whole home directory, and \
                 it was not added",
                Escaped(&places.name(&path)),
                key.name()
            ));
        }
    }
    let mut fewest = Chosen::default();
    for (key, path, why) in chosen.iter() {
        if !chosen.implies(key, path, places) && !old.has(key, path) {
            fewest.add(key, path, why);
        }
    }
    for secret in opened_secrets(&fewest, &old, uses, settled, places) {
        fewest.add(Key::Deny, &secret, Some(Widened::Secret));
    }
    new.entries
        .extend(fewest.iter().map(|(key, path, widened)| {
            let is_name = |it| fewest.has(Key::Create, it) || old.has(Key::Create, it);
            let is_sure = key == Key::Deny
                || path.ancestors().any(is_name)
                || places.holds_policy(path)
                || ON_EVERY_MACHINE.iter().any(|it| path == Path::new(it));
            let text = format!("{}{}", if is_sure { "" } else { "?" }, places.name(path));
            Entry { key, text, widened }
        }));
}

fn listed(files: &Files, places: &Places) -> Chosen {
    let lists: [(Key, &[PathEntry]); 5] = [
        (Key::Read, &files.read),
        (Key::Write, &files.write),
        (Key::Create, &files.create),
        (Key::Exec, &files.exec),
        (Key::Deny, &files.deny),
    ];
    let mut listed = Chosen::default();
    for (key, list) in lists {
        list.iter()
            .for_each(|it| listed.add(key, &places.path(it), None));
    }
    listed
}

/// Those that the `new` entries open, and that the run did not use.
fn opened_secrets(
    new: &Chosen,
    old: &Chosen,
    uses: &[FileUse],
    settled: &[Entry],
    places: &Places,
) -> BTreeSet<PathBuf> {
    let used = uses.iter().map(|it| it.path.as_path());
    let used = used.chain(settled.iter().map(|it| it.text.as_ref()));
    let used = BTreeSet::from_iter(used.flat_map(Path::ancestors));
    let made = BTreeSet::from_iter(uses.iter().filter_map(|it| it.made.as_deref()));
    // `deny` also keeps the directories above it in place.
    let moved = uses.iter().filter(|it| it.op == Op::Remove);
    let moved = BTreeSet::from_iter(moved.map(|it| it.path.as_path()));
    let found = new.iter().flat_map(|(key, path, _)| {
        let start = path
            .to_str()
            .and_then(|it| it.strip_suffix('*'))
            .filter(|_| key == Key::Create);
        let mut found = secrets::beneath(start.and(path.parent()).unwrap_or(path), &made, places);
        found.retain(|it| start.is_none_or(|start| it.to_string_lossy().starts_with(start)));
        found
    });
    let unused = found.filter(|secret| {
        // The supervisor does not tell of a use that the old policy allows.
        let is_decided = old
            .iter()
            .any(|(_, path, _)| secret.starts_with(path) || path.starts_with(secret));
        !is_decided && !used.contains(&**secret) && !secret.ancestors().any(|it| moved.contains(it))
    });
    unused.collect()
}
