//! Builds the dist from the checkout around this package, and lists its files for `main.rs`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-env-changed=VMPL_DIST");
    let dist = match env::var_os("VMPL_DIST") {
        Some(built) => {
            println!("cargo::rerun-if-changed={}", built.display());
            fs::canonicalize(built)?
        }
        None => build(&out.join("target"))?,
    };

    let (mut table, mut key) = (String::new(), DefaultHasher::new());
    for path in files(&dist)? {
        let name = path.strip_prefix(&dist).expect("it was found there");
        let executable = path.metadata()?.permissions().mode() & 0o100 != 0;
        (name, fs::read(&path)?).hash(&mut key);
        table += &format!(
            "File {{ name: {name:?}, executable: {executable}, bytes: include_bytes!({path:?}) }},"
        );
    }
    println!("cargo::rustc-env=DIST_NAME=dist-{:016x}", key.finish());
    fs::write(out.join("files.rs"), format!("&[{table}]"))
}

fn build(target: &Path) -> io::Result<PathBuf> {
    // No such file exists, so cargo always asks again: only xtask knows what is out of date.
    println!("cargo::rerun-if-changed=always");
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo
        .args(["run", "--locked", "--package", "xtask", "--", "embed"])
        .current_dir("../..")
        .env("CARGO_TARGET_DIR", target)
        .envs(env::var_os("NUM_JOBS").map(|jobs| ("CARGO_BUILD_JOBS", jobs)));
    // What cargo has told this script would mislead the builds that it starts.
    const OURS: &str = "CARGO_CFG_ CARGO_ENCODED_RUSTFLAGS CARGO_MAKEFLAGS DEBUG HOST NUM_JOBS \
                        OPT_LEVEL OUT_DIR PROFILE TARGET";
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        let is = |ours: &str| text == ours || ours.ends_with('_') && text.starts_with(ours);
        if OURS.split(' ').any(is) {
            cargo.env_remove(&name);
        }
    }
    if !cargo.status()?.success() {
        // xtask has said why.
        process::exit(1);
    }
    Ok(target.join("dist"))
}

fn files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        match entry?.path() {
            path if path.is_dir() => found.extend(files(&path)?),
            path => found.push(path),
        }
    }
    found.sort();
    Ok(found)
}
