//! `vmpl enclave build`.

use std::path::PathBuf;

use anyhow::Result;
use vmpl_process::message::{print, say};

#[derive(clap::Args)]
pub struct Args {
    /// The policy, with an [enclave] section
    policy: PathBuf,

    /// The bundle to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// Let the operator trace it, and so read its memory; this changes its identity
    #[arg(long)]
    debug: bool,
}

pub fn main(args: &Args) -> Result<u8> {
    let built = vmpl_pack::build(&args.policy, &args.output, args.debug)?;
    built.notes.iter().for_each(say);
    print(hex::encode(built.identity.0) + "\n")?;
    Ok(0)
}
