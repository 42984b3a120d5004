//! `vmpl policy learn`: audits a run under a policy, and adds to it what the run lacked.

mod calls;
mod list;
mod merge;
mod paths;
mod select;
mod target;

use std::fs::File;
use std::io::{Read, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::fs::MemfdFlags;
use vmpl_policy::{Escaped, Source};
use vmpl_process::exit;
use vmpl_process::message::say;
use vmpl_wire::learned::{self, Entry, Finding, Key};
use vmpl_wire::plan::Mode;

use crate::run::{CommonArgs, Place, PolicyFile};
use target::Target;

#[derive(clap::Args)]
pub struct Args<P: Place> {
    /// The policy to write, or to add to
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    #[command(flatten)]
    common: CommonArgs<P>,
}

pub fn main<P: Place>(args: Args<P>) -> Result<u8> {
    args.common.check()?;
    let name = Escaped(&args.output.to_string_lossy()).to_string();
    let context = || format!("cannot write {name}");
    let target = Target::open(&args.output).with_context(context)?;
    let before = target.read().with_context(context)?;
    let source = completed(before.clone(), &name, &target)?;
    let directory = std::env::current_dir().context("cannot find the working directory")?;

    let learned = rustix::fs::memfd_create(c"learned", MemfdFlags::CLOEXEC);
    let mut learned = File::from(learned.context("cannot make a temporary file")?);
    let path = args.output;
    let (place, mut run) = args.common.prepare(Some(PolicyFile { path, source }))?;
    run.sandbox.mode = Mode::Learn;
    run.outputs.learned = Some(learned.try_clone()?.into());
    let exit = place.start(run)?;
    let learned = read(&mut learned)?;
    // Where the program never ran, the reason is the only message.
    let has_run = learned.iter().any(|it| !matches!(it, Finding::Guest(_)));
    if !has_run && (exit::FAILURE..=exit::NOT_FOUND).contains(&exit.status()) {
        return Ok(exit.status());
    }

    target.lock();
    let now = target.read().with_context(context)?;
    if now != before {
        say(format_args!(
            "{name} changed while the program ran; check that the program did not do it"
        ));
    }
    let mut source = completed(now.clone(), &name, &target)?;
    let new = select::select(&source.parse()?, learned, &source.directory, &directory);
    new.notes.iter().for_each(say);
    source.text = merge::add(&source.text, &new.entries, &new.rules)?;
    source
        .parse()
        .context("what was learned makes no valid policy")?;
    if source.text.as_bytes() != now {
        target.replace(&source.text).with_context(context)?;
    }
    say(format_args!("added {} to {name}", tally(&new.entries)));
    Ok(exit.conclude())
}

fn completed(bytes: Vec<u8>, name: &str, target: &Target) -> Result<Source> {
    let mut source = Source::decode(bytes, name.to_owned())?;
    source.directory.clone_from(&target.directory_path);
    let completed = merge::complete(&source.text).map(|text| Source {
        text,
        ..source.clone()
    });
    // A mistake is shown at its place in the file. Completing mends one: a `deny` that stands alone.
    if !completed.as_ref().is_ok_and(|it| it.parse().is_ok()) {
        source.parse_for_sandbox()?;
    }
    completed
}

/// The last line may be cut short, if the guest was stopped.
fn read(file: &mut File) -> Result<Vec<Finding>> {
    let mut text = Vec::new();
    file.rewind()?;
    file.take(learned::MAX_SIZE as u64).read_to_end(&mut text)?;
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let lines = lines.filter(|line| line.ends_with(b"\n"));
    let entries = lines.map(serde_json::from_slice).collect::<Result<_, _>>();
    entries.context("the supervisor's account of the run is damaged")
}

fn tally(entries: &[Entry]) -> String {
    if entries.is_empty() {
        return "nothing".to_owned();
    }
    let count = |key: Key, one: &str, many: &str| match entries
        .iter()
        .filter(|it| it.key.section() == key.section())
        .count()
    {
        1 => format!("1 {one}"),
        count => format!("{count} {many}"),
    };
    let calls = count(Key::Allow, "call", "calls");
    let paths = count(Key::Read, "path", "paths");
    let endpoints = count(Key::Connect, "endpoint", "endpoints");
    format!("{calls}, {paths} and {endpoints}")
}
