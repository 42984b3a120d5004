//! `vmpl policy`: tools that work on policy files, and need no guest.

mod explain;
mod import;

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use vmpl_policy::Source;

const _: () = assert!(vmpl_filter::MAX_SIZE == vmpl_abi::device::MAX_FILTER_SIZE as usize);

#[derive(clap::Subcommand)]
pub enum Command {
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
    /// Print another sandbox's filter as a policy, and on stderr what differs
    Import(import::Args),
    /// Run a program, and write a policy that allows what it did
    Learn(Box<crate::learn::Args>),
}

pub fn main(command: Command) -> anyhow::Result<u8> {
    let text = match command {
        Command::Check { file, expand } => check(&file, expand)?,
        Command::Explain(args) => explain::run(&args)?,
        Command::Import(args) => import::run(&args)?,
        Command::Learn(args) => return crate::learn::main(*args),
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        result => result.context("cannot write to stdout")?,
    }
    Ok(0)
}

fn check(file: &Path, expand: bool) -> anyhow::Result<String> {
    let policy = Source::read(file)?.parse()?;
    policy.gaps().into_iter().for_each(crate::supervisor::say);
    Ok(match expand {
        true => policy.to_string(),
        false => format!("{}: ok\n", policy.name()),
    })
}
