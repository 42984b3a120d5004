//! Chooses the entries of `write` and `create`. Each reaches as little as the next run allows.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use vmpl_wire::learned::{FileUse, Key, Op, Widened};

use super::Chosen;
use super::names::{self, History};
use super::places::{Places, is_temporary};

/// In a home directory, these hold the files of many programs, or credentials beside a cache. That a
/// run had to make one says nothing of what it holds elsewhere.
#[rustfmt::skip]
const SHARED: [&str; 12] = [
    ".cache", ".cargo", ".config", ".docker", ".gem", ".gradle", ".local", ".local/lib",
    ".local/share", ".local/state", ".m2", "go",
];
/// From so many entries on, a directory that holds nothing else stands for them.
const MANY: usize = 4;

/// By directory, the names in it that the run did not make. Each is listed once.
type Untouched = BTreeMap<PathBuf, BTreeSet<String>>;

pub fn choose(uses: &[FileUse], places: &Places, chosen: &mut Chosen) {
    let is_shared = |path: &Path| {
        let rest = places.in_home(path);
        rest.is_some_and(|rest| SHARED.iter().any(|it| rest == Path::new(it)))
    };
    let histories = histories(uses);
    let (mut on_the_way, mut untouched) = (Vec::new(), Untouched::new());
    for FileUse { op, path, made } in uses {
        let is_exact = match op {
            Op::Read | Op::List | Op::Execute => continue,
            Op::Attributes => true,
            Op::Write => is_the_kernels(path),
            Op::Create | Op::CreatePrivate | Op::Remove => false,
        };
        if is_exact && made.is_none() {
            chosen.add(Key::Write, path, None);
            continue;
        }
        let top = made.as_ref().unwrap_or(path);
        let way = path.ancestors().take_while(|it| it.starts_with(top));
        match way.filter(|it| !is_shared(it)).last() {
            None if matches!(op, Op::Create | Op::CreatePrivate) => on_the_way.push(path),
            own => {
                let own = own.unwrap_or(path);
                add_name(own, &histories, &mut untouched, places, chosen);
            }
        }
    }
    // An entry lets the directories that lead to it be made.
    for directory in on_the_way.into_iter().rev() {
        if !chosen
            .paths(Key::Create)
            .any(|it| it.starts_with(directory))
        {
            chosen.add(Key::Create, directory, None);
        }
    }
    fold_outputs(places, chosen);
}

/// For a directory in which the run needs every name. A clean checkout may lack it.
pub fn add_directory(path: &Path, why: Option<Widened>, places: &Places, chosen: &mut Chosen) {
    let in_home = places.in_home(path).is_some_and(|it| it != Path::new(""));
    match places.is_part_of_project(path) || in_home && places.root_of(path).is_none() {
        true if !path.to_string_lossy().contains('*') => chosen.add(Key::Create, path, why),
        _ => chosen.add(Key::Write, path, why),
    }
}

fn add_name(
    path: &Path,
    histories: &BTreeMap<&Path, History>,
    untouched: &mut Untouched,
    places: &Places,
    chosen: &mut Chosen,
) {
    let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else {
        return;
    };
    let can_be_named = directory.parent().is_some()
        && !is_temporary(directory)
        && !is_the_kernels(path)
        && !path.to_string_lossy().contains('*');
    let history = histories.get(path).copied().unwrap_or_default();
    // `sr*` would open `src`, though `sr123456` has nothing to do with it.
    let mut has_stranger = |start: &str| {
        let others = untouched.entry(directory.into()).or_insert_with(|| {
            let all = fs::read_dir(directory).into_iter().flatten().flatten();
            let others = all.filter(|it| !histories.contains_key(&*it.path()));
            others
                .map(|it| it.file_name().to_string_lossy().into_owned())
                .collect()
        });
        let mut alike = others
            .range(start.to_owned()..)
            .take_while(|it| it.starts_with(start));
        alike.any(|it| names::fixed_start(it, history) != Some(start))
    };
    match names::fixed_start(&name.to_string_lossy(), history) {
        None if can_be_named => chosen.add(Key::Create, path, None),
        Some(start) if can_be_named && !start.is_empty() && has_stranger(start) => {
            chosen.add(Key::Create, path, None)
        }
        // With less, as in `.*`, the entry would only look narrow.
        Some(start) if can_be_named && start.matches(char::is_alphanumeric).count() >= 2 => {
            let names = directory.join(format!("{start}*"));
            chosen.add(Key::Create, &names, Some(Widened::EndingVaries));
        }
        _ => add_directory(directory, Some(Widened::EntriesChanged), places, chosen),
    }
}

fn is_the_kernels(path: &Path) -> bool {
    ["/dev", "/proc", "/sys"]
        .iter()
        .any(|it| path.starts_with(it))
        && !path.starts_with("/dev/shm")
}

fn histories(uses: &[FileUse]) -> BTreeMap<&Path, History> {
    let mut histories = BTreeMap::<_, History>::new();
    for FileUse { op, path, .. } in uses {
        match op {
            Op::Create | Op::CreatePrivate => {
                histories.entry(path.as_path()).or_default().is_private |= *op == Op::CreatePrivate;
            }
            Op::Remove => {
                _ = histories
                    .entry(path)
                    .and_modify(|it| it.is_transient = true)
            }
            _ => {}
        }
    }
    histories
}

/// A run in a used checkout finds the directories that a clean one makes.
fn fold_outputs(places: &Places, chosen: &mut Chosen) {
    let written = BTreeSet::from_iter(chosen.paths(Key::Create).map(PathBuf::from));
    let mut counts = BTreeMap::<_, usize>::new();
    for path in &written {
        let above = path.ancestors().skip(1);
        for directory in above.take_while(|it| places.is_part_of_project(it)) {
            *counts.entry(directory).or_default() += 1;
        }
    }
    for (directory, count) in counts {
        if directory.ends_with("__pycache__") || directory.join("CACHEDIR.TAG").is_file() {
            chosen.add(Key::Create, directory, Some(Widened::Cache));
        } else if count >= MANY && holds_only(directory, &written) {
            chosen.add(Key::Create, directory, Some(Widened::Outputs));
        }
    }
}

fn holds_only(directory: &Path, written: &BTreeSet<PathBuf>) -> bool {
    fs::read_dir(directory).is_ok_and(|mut entries| {
        entries.all(|entry| {
            entry.is_ok_and(|entry| {
                let is_directory = entry.file_type().is_ok_and(|it| it.is_dir());
                written.contains(&entry.path())
                    || is_directory && holds_only(&entry.path(), written)
            })
        })
    })
}
