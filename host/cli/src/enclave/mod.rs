//! `vmpl enclave`: bundles, their secrets and sealed services.

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn main(command: Command) -> Result<u8> {
    match command {}
}
