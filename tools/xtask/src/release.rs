//! Release builds whose output does not depend on where the sources are, since they are measured.
//!
//! Cargo names the workspace's files by relative paths, and all others by absolute ones.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::command::{self, Run};
use crate::project::{Project, path_from_env};

pub const HOST: &str = "x86_64-unknown-linux-gnu";

/// `cargo VERB --release`. The target is named even for the host, or else the flags would reach the
/// procedural macros, which the other builds share.
pub fn cargo(project: &Project, verb: &str, target: &str) -> Result<Command> {
    with_profile(project, verb, "release", target)
}

pub fn with_profile(project: &Project, verb: &str, profile: &str, target: &str) -> Result<Command> {
    let flags = prefixes(project)?.into_iter();
    let flags = flags.map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
    let flags = Vec::from_iter(flags);
    let mut cargo = project.cargo(&format!(
        "{verb} --profile {profile} --target {target} --config"
    ));
    cargo.arg(format!("target.{target}.rustflags = {flags:?}"));
    Ok(cargo)
}

pub fn output(project: &Project, target: &str, file: &str) -> PathBuf {
    project.target.join(target).join("release").join(file)
}

fn prefixes(project: &Project) -> Result<Vec<(PathBuf, String)>> {
    let home = path_from_env("CARGO_HOME").or_else(|| Some(env::home_dir()?.join(".cargo")));
    // Each mirror has a directory of its own.
    let registries = home.and_then(|home| fs::read_dir(home.join("registry/src")).ok());
    let registries = registries.into_iter().flatten().flatten();
    let mut prefixes = Vec::from_iter(registries.map(|it| (it.path(), "/crates".to_owned())));
    prefixes.sort();

    // With rust-src installed, rustc gives the library's files their local names.
    let rustc = |argument| {
        command::new("rustc")
            .arg(argument)
            .current_dir(project.root)
            .read()
    };
    let library = PathBuf::from(rustc("--print=sysroot")?.trim()).join("lib/rustlib/src/rust");
    if library.exists() {
        let version = rustc("-vV")?;
        let commit = version
            .lines()
            .find_map(|it| it.strip_prefix("commit-hash: "));
        prefixes.push((
            library,
            format!("/rustc/{}", commit.context("rustc has no commit")?),
        ));
    }
    Ok(prefixes)
}
