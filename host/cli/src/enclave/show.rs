//! `vmpl enclave show`.

use std::path::PathBuf;

use anyhow::Result;
use vmpl_pack::Review;
use vmpl_process::message::{print, say};

#[derive(clap::Args)]
pub struct Args {
    /// The bundle
    bundle: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<u8> {
    let review = Review::of(&args.bundle)?;
    print(match args.json {
        true => review.to_json(),
        false => review.to_string(),
    })?;
    // Again, since thousands of files have scrolled by.
    review.warnings().iter().for_each(say);
    Ok(u8::from(!review.has_true_policy()))
}
