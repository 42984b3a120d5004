//! Chooses the entries of `read` and `exec`: whole trees of what is installed, and the parts of the
//! project that the run used.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use vmpl_policy::covers_by_name;
use vmpl_wire::learned::{FileUse, Key, Op, Widened};

use super::places::Places;
use super::{Chosen, secrets};

/// Where software is installed. `*` is any name.
const PREFIXES: [&str; 5] = ["/", "/usr", "/usr/local", "/opt/*", vmpl_wire::PREFIX];
/// What is public in a prefix, unlike its `etc`, `src` or `var`.
#[rustfmt::skip]
const INSTALLED: [&str; 8] = ["bin", "include", "lib", "lib32", "lib64", "libexec", "sbin", "share"];
#[rustfmt::skip]
const PUBLIC: [&str; 12] = [
    "/etc/alternatives", "/etc/fonts", "/etc/ld.so.conf.d", "/etc/perl", "/etc/pki/ca-trust",
    "/etc/ssl/certs", "/etc/terminfo", "/sys/devices/system/cpu", "/sys/devices/system/node",
    "/sys/fs/cgroup", "/sys/kernel/mm", "/usr/x86_64-linux-gnu",
];
/// Toolchains and packages in a home directory, without the settings that lie beside them.
#[rustfmt::skip]
const IN_HOME: [&str; 11] = [
    ".cargo/bin", ".cargo/registry", ".gradle/caches", ".local/lib", ".m2/repository",
    ".npm/_cacache", ".nvm/versions", ".pyenv/versions", ".rbenv/versions", ".rustup", "go/pkg",
];
/// From so many files on, their directory stands for them.
const SEVERAL: usize = 3;
/// The same for a directory of the project's own, which holds all the rest too.
const VERY_MANY: usize = 24;

/// The writes are chosen. `old_names` are the policy's entries of `create`.
pub fn choose(uses: &[FileUse], old_names: &[PathBuf], places: &Places, chosen: &mut Chosen) {
    let mut parts = BTreeMap::<_, BTreeMap<_, _>>::new();
    let names = BTreeSet::from_iter(
        chosen
            .paths(Key::Create)
            .map(PathBuf::from)
            .chain(old_names.to_vec()),
    );
    let starts = Vec::from_iter(
        names
            .iter()
            .map(PathBuf::as_path)
            .filter(|it| it.to_string_lossy().ends_with('*')),
    );
    for FileUse { op, path, made } in uses {
        let (key, why) = match op {
            Op::Read => (Key::Read, None),
            Op::List => (Key::Read, Some(Widened::Listed)),
            Op::Execute => (Key::Exec, None),
            _ => continue,
        };
        // Only `create` can name what is not there yet, or will be replaced.
        let output = path.ancestors().filter(|it| names.contains(*it)).last();
        let output = output.or_else(|| starts.iter().copied().find(|it| covers_by_name(it, path)));
        if let Some(output) = output.or(made.as_deref().and_then(Path::parent)) {
            if key == Key::Exec {
                chosen.add(
                    key,
                    output,
                    (output != path).then_some(Widened::MadeByTheRun),
                );
            }
        } else if places.toolchains.iter().any(|it| path.starts_with(it)) {
            // The supervisor gives a toolchain the rights of these.
            let model = if key == Key::Exec {
                "/usr/bin"
            } else {
                "/usr/lib"
            };
            chosen.replace(key, model.as_ref(), Widened::Toolchain);
        } else if let Some(root) = places.root_of(path) {
            let part = path.ancestors().find(|it| it.parent() == Some(root));
            let part = parts.entry((key, root, part.unwrap_or(root))).or_default();
            part.insert(path.as_path(), why);
        } else if let Some(tree) = installation(path, places) {
            chosen.add(key, tree, Some(Widened::Installed));
        } else {
            chosen.add(key, path, why);
        }
    }
    let mut counts = BTreeMap::<_, usize>::new();
    for ((key, root, _), files) in parts {
        files
            .iter()
            .for_each(|(path, &why)| chosen.add(key, path, why));
        let common = common_directory(files.keys().copied()).filter(|_| files.len() >= SEVERAL);
        if let Some(common) = common.filter(|it| !secrets::is_in_one(it, root)) {
            chosen.add(key, common, Some(Widened::Several));
        }
        *counts.entry((key, root)).or_default() += 1;
    }
    for ((key, root), _) in counts.into_iter().filter(|it| it.1 >= VERY_MANY) {
        chosen.add(key, root, Some(Widened::Several));
    }
}

fn common_directory<'a>(mut paths: impl Iterator<Item = &'a Path> + Clone) -> Option<&'a Path> {
    let mut above = paths.next()?.ancestors();
    above.find(|directory| paths.clone().all(|it| it.starts_with(directory)))
}

/// The tree of installed, public files that holds `path`.
fn installation<'a>(path: &'a Path, places: &Places) -> Option<&'a Path> {
    let is = |path: &Path, patterns: &[&str]| {
        patterns
            .iter()
            .map(Path::new)
            .any(|pattern| match pattern.ends_with("*") {
                true => path.parent() == pattern.parent(),
                false => path == pattern,
            })
    };
    path.ancestors().find(|tree| {
        let is_installed = tree
            .file_name()
            .is_some_and(|it| is(it.as_ref(), &INSTALLED))
            && tree.parent().is_some_and(|it| is(it, &PREFIXES));
        let is_public = match places.in_home(tree) {
            Some(rest) => is(rest, &IN_HOME),
            None => is_installed || is(tree, &PUBLIC),
        };
        is_public && !places.holds_home(tree)
    })
}
