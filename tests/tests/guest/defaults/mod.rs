//! With no options, a run loses nothing, leaks nothing and tells the truth.

mod endings;
mod files;
mod programs;

use std::fs;
use std::process::Command;

use vmpl_tests::{Output, SYSTEM_PATH, Test, Trial};

pub fn trials() -> Vec<Trial> {
    let topics = [files::trials(), programs::trials(), endings::trials()];
    topics.into_iter().flatten().collect()
}

/// A bash on the host, with the dist's `vmpl` first on its `PATH`.
fn bash(t: &Test, script: &str) -> Command {
    let search_path = format!("{}:{SYSTEM_PATH}", t.dist().join("bin").display());
    let mut bash = Command::new("bash");
    bash.args(["-c", script]).current_dir(t.dir());
    bash.env("PATH", search_path)
        .env("XDG_STATE_HOME", t.dir().join("state"));
    bash
}

#[track_caller]
fn on_host(t: &Test, script: &str) -> Output {
    t.run(&mut bash(t, script), b"")
}

#[track_caller]
fn read(t: &Test, name: &str) -> String {
    fs::read_to_string(t.dir().join(name)).unwrap()
}
