//! Folders follow trust: what is measured into the guest must not bring in the host's code.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// What runs in the guest, or is linked into something that does.
const INSIDE: [&str; 6] = [
    "guest",
    "common",
    "enclave-kernel",
    "libvmpl",
    "proxy-kernel",
    "svsm-monitor",
];
const OUTSIDE: [&str; 4] = ["host", "igvm-build", "emulator", "tools"];

/// Each package's directory with that of each dependency that it has in the tree, of any kind.
fn dependencies() -> Vec<(PathBuf, PathBuf)> {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo.args(["metadata", "--format-version=1", "--no-deps"]);
    let metadata: Value = serde_json::from_slice(&output.output().unwrap().stdout).unwrap();
    let root = metadata["workspace_root"].as_str().unwrap();
    let relative = |path: &Value| {
        Some(
            Path::new(path.as_str()?)
                .strip_prefix(root)
                .ok()?
                .to_owned(),
        )
    };

    let mut pairs = Vec::new();
    for package in metadata["packages"].as_array().unwrap() {
        let directory = relative(&package["manifest_path"])
            .unwrap()
            .with_file_name("");
        let dependencies = package["dependencies"].as_array().unwrap().iter();
        let paths = dependencies.filter_map(|dependency| relative(&dependency["path"]));
        pairs.extend(paths.map(|path| (directory.clone(), path)));
    }
    pairs
}

fn is_in(path: &Path, folders: &[&str]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

/// The dependencies that lead from one of the folders `from` to none of `allowed`.
fn leaving(from: &[&str], allowed: &[&str]) -> BTreeSet<(PathBuf, PathBuf)> {
    let pairs = dependencies().into_iter();
    let leaves = |(user, used): &(PathBuf, PathBuf)| is_in(user, from) && !is_in(used, allowed);
    pairs.filter(leaves).collect()
}

#[test]
fn nothing_in_the_guest_depends_on_the_host() {
    assert_eq!(leaving(&INSIDE, &INSIDE), BTreeSet::new());
    // The control: the other way round, there are some.
    assert!(leaving(&OUTSIDE, &OUTSIDE).contains(&("host/launcher".into(), "common/wire".into())));
}

#[test]
fn what_both_sides_share_depends_on_neither() {
    assert_eq!(leaving(&["common"], &["common"]), BTreeSet::new());
}

/// Or one mistake could hide on both sides.
#[test]
fn the_emulator_shares_nothing_with_the_stack() {
    assert_eq!(leaving(&["emulator"], &["emulator"]), BTreeSet::new());
}
