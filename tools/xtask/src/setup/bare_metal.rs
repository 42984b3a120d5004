//! The Rust target of the monitor and the proxy.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cache::Entry;
use crate::command::{self, Run};
use crate::files::{self, Key};
use crate::project::Project;
use crate::release;

pub const TARGET: &str = "x86_64-unknown-none";

/// `cargo VERB` for the bare-metal images of `packages`.
pub fn cargo(project: &Project, verb: &str, packages: &[&str]) -> Result<Command> {
    let mut cargo = release::cargo(project, verb, TARGET)?;
    for package in packages {
        cargo.args([
            "--package",
            package,
            "--features",
            &format!("{package}/image"),
        ]);
    }
    without_host_flags(&mut cargo);
    if let Some(sysroot) = sysroot(project)? {
        cargo.arg("--config").arg(format!(
            "target.{TARGET}.rustflags = ['--sysroot', {sysroot:?}]"
        ));
    }
    Ok(cargo)
}

/// Flags that are meant for the host would replace those in `.cargo/config.toml`.
pub fn without_host_flags(cargo: &mut Command) -> &mut Command {
    cargo
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
}

/// A private sysroot, if the toolchain lacks the target and cannot get it.
fn sysroot(project: &Project) -> Result<Option<PathBuf>> {
    let rustc = |argument: &str| {
        command::new("rustc")
            .arg(argument)
            .current_dir(project.root)
            .read()
    };
    let toolchain = PathBuf::from(rustc("--print=sysroot")?.trim());
    let installed = || toolchain.join("lib/rustlib").join(TARGET).exists();
    if installed() {
        return Ok(None);
    }

    let version = rustc("--version")?;
    let name = format!("sysroot-{}", Key::default().bytes(&version).finish());
    // With a sysroot in the cache, rustup has already failed once, and we may be offline.
    if !project.cache.has(&name) {
        let mut rustup = command::new("rustup");
        rustup
            .args(["target", "add", TARGET])
            .current_dir(project.root);
        match project
            .cache
            .lock("rustup")?
            .run(&format!("adding the Rust target {TARGET}"), &mut rustup)
        {
            Ok(_) if installed() => return Ok(None),
            Ok(_) => eprintln!("xtask: rustup does not manage {}", toolchain.display()),
            Err(error) => eprintln!("xtask: {error:#}"),
        }
    }
    let number = version.split(' ').nth(1).context("rustc has no version")?;
    project
        .cache
        .once(&name, |entry| build(project, entry, &toolchain, number))
        .map(Some)
}

fn build(project: &Project, entry: &Entry, toolchain: &Path, version: &str) -> Result<()> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let scratch = entry.path("scratch");
    let mut source = toolchain.join(LIBRARY);
    if !source.exists() {
        let prefix = scratch.join("rust-src");
        let mut micromamba = command::new("micromamba");
        micromamba
            .args([
                "create",
                "--yes",
                "--no-deps",
                "--override-channels",
                "--channel",
                "conda-forge",
            ])
            .args([&format!("rust-src={version}"), "--prefix"])
            .arg(&prefix);
        entry
            .run(
                "fetching the source of Rust's library from conda-forge",
                &mut micromamba,
            )
            .with_context(|| format!("Rust needs the target {TARGET}, rust-src or micromamba"))?;
        source = prefix.join(LIBRARY);
    }

    // Cargo builds the library only for the sake of some crate.
    let manifest = scratch.join("Cargo.toml");
    files::write(
        &manifest,
        "[package]\nname = 'empty'\nedition = '2024'\n[workspace]\n",
    )?;
    files::write(&scratch.join("src/lib.rs"), "#![no_std]\n")?;
    let mut cargo = project.cargo(&format!(
        "build --release --target {TARGET} -Zbuild-std=core,alloc -Zbuild-std-features=compiler-builtins-mem"
    ));
    without_host_flags(&mut cargo)
        .arg("--manifest-path")
        .arg(manifest)
        .env("CARGO_TARGET_DIR", &scratch)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
    entry.run(&format!("building core and alloc for {TARGET}"), &mut cargo)?;

    files::mirror(
        &scratch.join(TARGET).join("release/deps"),
        &entry.path(format!("lib/rustlib/{TARGET}/lib")),
        |name| {
            name.extension()
                .is_some_and(|extension| extension == "rlib" || extension == "rmeta")
        },
    )?;
    files::remove(&scratch)
}
