//! `vmpl guest`: guests that stay, for `vmpl run --guest`.

use anyhow::Result;
use vmpl_launcher::Options;
use vmpl_launcher::staying::{self, Name};
use vmpl_process::message::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Boot a guest that stays in the background, for `vmpl run --guest NAME`
    Start(Box<Start>),
    /// Show your guests, and clean up those that have ended
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop a guest, and all that runs in it
    Stop { name: Name },
}

#[derive(clap::Args)]
pub struct Start {
    /// What to call it
    name: Name,

    /// Boot the enclave image, in which `vmpl run --guest NAME --enclave` works
    #[arg(long)]
    enclave: bool,

    #[command(flatten)]
    options: Options,
}

pub fn main(command: Command) -> Result<u8> {
    match command {
        Command::Start(mut args) => {
            args.options.enclave = args.enclave;
            return staying::start(&args.name, &args.options);
        }
        Command::List { json } => print(staying::list(json)?)?,
        Command::Stop { name } => staying::stop(&name)?,
    }
    Ok(0)
}
