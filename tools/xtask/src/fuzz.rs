//! `cargo xtask fuzz`: builds the targets in `tests/fuzz/` as cargo-fuzz would, and runs them.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::command::{self, Run};
use crate::dist;
use crate::files::{self, Key};
use crate::project::Project;

const TARGETS: [&str; 12] = [
    "code_map",
    "elf",
    "enclave_elf",
    "enclave_replies",
    "enclave_syscalls",
    "evidence",
    "igvm",
    "import",
    "monitor",
    "policy",
    "server",
    "wire",
];
/// Naming it keeps the instrumentation out of build scripts and macros.
const HOST: &str = "x86_64-unknown-linux-gnu";
/// Coverage for libFuzzer. The parsers are safe Rust, so no sanitizer, and no nightly, is needed.
const FLAGS: &str = "--cfg fuzzing -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub struct Options {
    /// Run only this one
    #[arg(value_parser = TARGETS)]
    target: Option<String>,
    /// How long each target runs
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

/// `cargo` in `tests/fuzz/`, with the versions that the workspace has locked.
pub fn cargo(project: &Project, arguments: &str) -> Result<Command> {
    let (dir, lock) = (
        project.root.join("tests/fuzz"),
        project.root.join("Cargo.lock"),
    );
    let key = Key::default().file(&lock)?.finish();
    let entry = project.work.lock("fuzz")?;
    entry.step("locked", &key, || {
        files::copy(&lock, &dir.join("Cargo.lock"))
    })?;
    let mut cargo = project.cargo(arguments);
    cargo.current_dir(dir);
    Ok(cargo)
}

pub fn run(project: &Project, options: &Options) -> Result<()> {
    // The seeds are made from the dist.
    dist::build(project, &[])?;
    let target_dir = project.target.join("fuzz");
    let wanted = |name: &&str| options.target.as_deref().is_none_or(|only| only == *name);

    let mut failed = Vec::new();
    for name in TARGETS.into_iter().filter(wanted) {
        cargo(
            project,
            &format!("build --release --target {HOST} --bin {name}"),
        )?
        .env("CARGO_TARGET_DIR", &target_dir)
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env("RUSTFLAGS", FLAGS)
        .build()?;
        let [corpus, artifacts] =
            ["corpus", "artifacts"].map(|dir| format!("tests/fuzz/{dir}/{name}/"));
        files::create_dir(&project.root.join(&artifacts))?;

        eprintln!("xtask: fuzzing {name} for {} s", options.seconds);
        let outcome = command::new(target_dir.join(HOST).join("release").join(name))
            .arg(format!("-max_total_time={}", options.seconds))
            .arg(format!("-artifact_prefix={artifacts}"))
            .args([
                "-timeout=60",
                "-verbosity=0",
                "-print_final_stats=1",
                &corpus,
            ])
            // The `igvm` crate prints a line for each bad header.
            .args((name == "igvm").then_some("-close_fd_mask=2"))
            .env("VMPL_TARGET", &project.target)
            .current_dir(project.root)
            .run();
        if outcome.is_err() {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}
