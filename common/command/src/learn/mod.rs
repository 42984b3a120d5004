//! `vmpl policy learn`: audits a run under a policy, and adds to it what the run lacked.
//!
//! What is public here is what `vmpl enclave learn` shares.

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
use vmpl_policy::{Escaped, Policy, Source};
use vmpl_process::exit::{self, Exit};
use vmpl_process::message::say;
use vmpl_wire::learned::{self, Entry, Finding, Key};
use vmpl_wire::plan::Mode;

use crate::run::{CommonArgs, Place, PolicyFile, Run};
pub use list::extend as extend_list;
pub use merge::edit;
pub use paths::looks_secret;
use target::Target;

#[derive(clap::Args)]
pub struct Args<P: Place> {
    /// The policy to write, or to add to
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    #[command(flatten)]
    common: CommonArgs<P>,
}

/// The policy that is learned into.
pub struct Draft {
    target: Target,
    name: String,
    /// What it held before the run.
    before: Vec<u8>,
}

impl Draft {
    /// Checks `args` too.
    pub fn open<P: Place>(args: &Args<P>) -> Result<Self> {
        args.common.check()?;
        let name = Escaped(&args.output.to_string_lossy()).to_string();
        let context = || format!("cannot write {name}");
        let target = Target::open(&args.output).with_context(context)?;
        let before = target.read().with_context(context)?;
        Ok(Self {
            target,
            name,
            before,
        })
    }

    fn decode(&self, bytes: Vec<u8>) -> Result<Source> {
        let mut source = Source::decode(bytes, self.name.clone())?;
        source.directory.clone_from(&self.target.directory_path);
        Ok(source)
    }

    /// Its text is empty if there is no file.
    pub fn source(&self) -> Result<Source> {
        self.decode(self.before.clone())
    }

    /// A policy that allows nothing, so that a run under it tells all that it uses.
    pub fn blank(&self) -> Result<Source> {
        completed(self.decode(Vec::new())?)
    }

    /// Gives `change` what the file holds now, and keeps other learners out meanwhile.
    pub fn revise(self, change: impl FnOnce(Source) -> Result<String>) -> Result<()> {
        let name = &self.name;
        let context = || format!("cannot write {name}");
        self.target.lock();
        let now = self.target.read().with_context(context)?;
        if now != self.before {
            say(format_args!(
                "{name} changed while the program ran; check that the program did not do it"
            ));
        }
        let text = change(self.decode(now.clone())?)?;
        if text.as_bytes() != now {
            self.target.replace(&text).with_context(context)?;
        }
        Ok(())
    }
}

impl<P: Place> Args<P> {
    /// Runs the command under `source`. There are no findings if it never ran.
    pub fn observe(
        self,
        source: Source,
        prepare: impl FnOnce(&mut P, &mut Run) -> Result<()>,
    ) -> Result<(Exit, Option<Vec<Finding>>)> {
        let learned = rustix::fs::memfd_create(c"learned", MemfdFlags::CLOEXEC);
        let mut learned = File::from(learned.context("cannot make a temporary file")?);
        let path = self.output;
        let (mut place, mut run) = self.common.prepare(Some(PolicyFile { path, source }))?;
        run.sandbox.mode = Mode::Learn;
        run.outputs.learned = Some(learned.try_clone()?.into());
        prepare(&mut place, &mut run)?;
        let exit = place.start(run)?;
        let learned = read(&mut learned)?;
        // Where the program never ran, the reason is the only message.
        let has_run = (learned.iter())
            .any(|it| !matches!(it, Finding::Guest(_) | Finding::Program(_)))
            || !(exit::FAILURE..=exit::NOT_FOUND).contains(&exit.status());
        Ok((exit, has_run.then_some(learned)))
    }
}

pub(crate) fn main<P: Place>(args: Args<P>) -> Result<u8> {
    let draft = Draft::open(&args)?;
    let source = completed(draft.source()?)?;
    let directory = std::env::current_dir().context("cannot find the working directory")?;
    let (exit, learned) = args.observe(source, |_, _| Ok(()))?;
    let Some(learned) = learned else {
        return Ok(exit.status());
    };
    let mut summary = String::new();
    draft.revise(|source| {
        let mut source = completed(source)?;
        let new = select::select(&source.parse()?, learned, &source.directory, &directory);
        new.notes.iter().for_each(say);
        source.text = merge::add(&source.text, &new.entries, &new.rules)?;
        source
            .parse()
            .context("what was learned makes no valid policy")?;
        summary = format!("added {} to {}", tally(&new.entries), source.name);
        Ok(source.text)
    })?;
    say(summary);
    Ok(exit.conclude())
}

/// For a policy without `[files]`. Returns its new text, and what the user should know.
pub fn add_calls_and_endpoints(text: &str, found: Vec<Finding>) -> Result<(String, Vec<String>)> {
    let policy = Policy::parse(text, "what was learned")?;
    let new = select::select(&policy, found, "".as_ref(), "".as_ref());
    Ok((merge::add(text, &new.entries, &new.rules)?, new.notes))
}

fn completed(source: Source) -> Result<Source> {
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
