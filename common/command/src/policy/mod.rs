//! `vmpl policy`: the tools that work on policy files.

mod explain;

use std::path::{Path, PathBuf};

use vmpl_policy::Source;
use vmpl_process::message::{print, say};

use crate::run::Place;

#[derive(clap::Subcommand)]
pub enum Command<P: Place> {
    /// Check a policy file; exit with 125 if it is not valid
    Check {
        /// The policy
        file: PathBuf,

        /// Print the effective policy, with groups and defaults spelled out
        #[arg(long)]
        expand: bool,
    },
    /// Show a call's verdict, and what in the policy decides it
    Explain(explain::Args),
    /// Run a program, and write a policy that allows what it did
    Learn(Box<crate::learn::Args<P>>),
}

pub fn main<P: Place>(command: Command<P>) -> anyhow::Result<u8> {
    let text = match command {
        Command::Check { file, expand } => check(&file, expand)?,
        Command::Explain(args) => explain::run(&args)?,
        Command::Learn(args) => return crate::learn::main(*args),
    };
    print(text)?;
    Ok(0)
}

fn check(file: &Path, expand: bool) -> anyhow::Result<String> {
    let policy = Source::read(file)?.parse()?;
    policy.gaps().into_iter().for_each(say);
    Ok(match expand {
        true => policy.to_string(),
        false => format!("{}: ok\n", policy.name()),
    })
}
