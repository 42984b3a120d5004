//! Finds the Pythons that pyenv's shims would run, so that the guest needs only those.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use super::Variables;
use super::installation::entries;

/// If `entry` of the `PATH` holds pyenv's shims, the entries that do the same in `directory`: those
/// that take its place, and those that come after the system's.
/// `None` also if a version is not installed, for the shims would fail then.
pub fn selected(
    entry: &Path,
    caller: &Variables,
    directory: &Path,
) -> Option<(Vec<PathBuf>, Vec<PathBuf>)> {
    let root = entry.parent().filter(|_| entry.ends_with("shims"))?;
    let is_shim = |path: &PathBuf| {
        let text = path.is_file().then(|| fs::read_to_string(path));
        text.is_some_and(|text| text.is_ok_and(|text| text.contains("PYENV_ROOT=")))
    };
    entries(entry).iter().any(is_shim).then_some(())?;

    let names = names(root, caller, directory);
    let installed = entries(&root.join("versions"));
    let find_all = |names: &[String]| -> Option<_> {
        names
            .iter()
            .map(|name| Some(find(name, &installed)?.join("bin")))
            .collect()
    };
    let mut parts = names.split(|name| name == "system");
    Some((
        find_all(parts.next()?)?,
        find_all(parts.next().unwrap_or_default())?,
    ))
}

fn names(root: &Path, caller: &Variables, directory: &Path) -> Vec<String> {
    let asked = caller.get(OsStr::new("PYENV_VERSION"));
    if let Some(list) = asked.filter(|list| !list.is_empty()) {
        return list
            .to_string_lossy()
            .split(':')
            .map(String::from)
            .collect();
    }
    let local = directory.ancestors().map(|it| it.join(".python-version"));
    let file = local.chain([root.join("version")]).find(|it| it.is_file());
    let text = file.and_then(|file| fs::read_to_string(file).ok());
    let text = text.unwrap_or_default();
    let words = text
        .lines()
        .filter_map(|line| line.split_whitespace().next());
    words
        .filter(|word| !word.starts_with('#'))
        .map(String::from)
        .collect()
}

/// The version of that name, or else the latest release that it is the start of.
fn find<'a>(name: &str, installed: &'a [PathBuf]) -> Option<&'a PathBuf> {
    let name = name.strip_prefix("python-").unwrap_or(name);
    let rank = |path: &PathBuf| match path.file_name()?.to_str()?.strip_prefix(name)? {
        "" => Some(vec![u32::MAX]),
        rest => (rest.strip_prefix('.')?.split('.'))
            .map(|number| number.parse().ok())
            .collect(),
    };
    let ranked = installed
        .iter()
        .filter_map(|path| Some((rank(path)?, path)));
    Some(ranked.max()?.1)
}
