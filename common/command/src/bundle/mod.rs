//! `vmpl enclave run` and `serve`: turn a bundle and the options into a sandbox's plan.
//!
//! Anyone may have made the bundle, so it gets of the operator's files only what `vmpl run` would give.

mod directories;
mod head;
mod missed;

use std::ffi::OsString;
use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use vmpl_bundle::Manifest;
use vmpl_files::destinations::Sink;
use vmpl_policy::Source;
use vmpl_process::exit::Exit;
use vmpl_process::message::say;
use vmpl_wire::plan::{Bundle, Variable};

use crate::run::{self, PolicyFile, Run};
pub use directories::STORE;
pub use head::open;
use missed::Missed;

/// Where a bundle runs, with the options that only this place has.
pub trait Place: clap::Args {
    /// Refuses the options that a bundle cannot have.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Those of `--env`.
    fn variables(&self) -> &[Variable];

    /// Whether `vmpl run` gives a program the caller's variables here. A bundle's author gets no more.
    fn passes_environment(&self) -> bool;

    /// The directories of `--share`.
    fn shares(&self) -> Vec<PathBuf>;

    fn start(self, run: Run, manifest: &Manifest) -> Result<Exit>;
}

#[derive(clap::Subcommand)]
pub enum Command<P: Place> {
    /// Run a bundle; with secrets, its program starts once its owner has sent them
    Run(Box<Args<P>>),
    /// Serve a sealed bundle to the clients of `vmpl enclave call`
    Serve(Box<Args<P>>),
}

#[derive(clap::Args)]
pub struct Args<P: Place> {
    /// A file from `vmpl enclave build`
    bundle: PathBuf,

    /// Where its owner and its clients connect; with port 0, a free one is taken and named
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_address)]
    listen: Option<SocketAddr>,

    /// Write how the run ended, what it used and what was refused, as JSON [default: $VMPL_REPORT]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// For a debug bundle: write denied and logged calls, as JSON lines [default: $VMPL_LOG]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,

    /// For a debug bundle: show every syscall, signal and fault, on stderr or in FILE
    #[arg(long, value_name = "FILE", require_equals = true)]
    trace: Option<Option<PathBuf>>,

    /// Refused: a bundle's policy is always enforced
    #[arg(long)]
    audit: bool,

    #[command(flatten)]
    place: P,
}

pub fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = match text.strip_prefix("localhost:").unwrap_or(text).parse() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.parse(),
    };
    address.map_err(|_| "expected an address and a port, such as 127.0.0.1:7000 or [::]:7000")
}

pub fn main<P: Place>(command: Command<P>) -> Result<u8> {
    let (args, serves) = match command {
        Command::Run(args) => (args, false),
        Command::Serve(args) => (args, true),
    };
    args.place.check()?;
    let name = args.bundle.display();
    let cannot_use = || format!("cannot use the bundle {name}");
    let (head, bytes, _) = open(&args.bundle).with_context(cannot_use)?;
    let manifest = &head.manifest;
    args.check_kind(manifest, serves)?;
    args.check_disclosure(manifest)?;
    let variables = args.variables(manifest)?;

    let directory = std::env::current_dir().context("cannot find the working directory")?;
    let bundle = Bundle {
        path: args.bundle.canonicalize().with_context(cannot_use)?.into(),
        head: bytes,
        directories: directories::find(manifest, &directory, &args.place.shares())?,
        listen: args.listen,
        published: None,
    };
    let source = Source {
        name: format!("the policy of {name}"),
        text: manifest.policy.clone(),
        directory,
    };
    let path = args.bundle.clone();
    let policy = Some(PolicyFile { path, source });
    let mut run = Run::new(policy, "the bundle", args.log, args.report)?;
    run.trace(args.trace)?;
    let missed = Missed::new()?;
    run.outputs.missed = Some(Sink::from(missed.writer()?));
    run.command = vec![bundle.path.clone()];
    run.sandbox.enclave = true;
    run.sandbox.variables = variables;
    run.sandbox.bundle = Some(bundle);
    if serves {
        // Each client brings the program's input. What is typed here stays with the caller.
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    }
    let exit = args.place.start(run, manifest)?;
    missed.tell(exit.status());
    Ok(exit.conclude())
}

impl<P: Place> Args<P> {
    fn check_kind(&self, manifest: &Manifest, serves: bool) -> Result<()> {
        let (name, has_secrets) = (self.bundle.display(), !manifest.secrets.is_empty());
        match (manifest.sealed.is_some(), serves, self.listen.is_some()) {
            (true, false, _) => bail!(
                "{name} is a sealed service; start it with \
                 `vmpl enclave serve {name} --listen ADDR:PORT`"
            ),
            (false, true, _) => bail!(
                "{name} has no [enclave.sealed], so it serves no clients; start it with \
                 `vmpl enclave run {name}`"
            ),
            (true, _, false) => bail!("a service needs --listen ADDR:PORT, for its clients"),
            (false, _, false) if has_secrets => {
                bail!("{name} has secrets, and needs --listen ADDR:PORT for them to arrive at")
            }
            (false, _, true) if !has_secrets => {
                say(format_args!(
                    "{name} has no secrets to wait for; --publish leads to a port of the program's own"
                ));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn check_disclosure(&self, manifest: &Manifest) -> Result<()> {
        ensure!(
            !self.audit,
            "--audit would lift the policy, which is part of the bundle; \
             try it with `vmpl run --enclave --audit`"
        );
        let opening = [
            ("--trace", self.trace.is_some()),
            ("--log", self.log.is_some()),
            ("VMPL_LOG", run::implied("VMPL_LOG").is_some()),
        ];
        match opening.iter().find(|it| it.1 && !manifest.is_debug) {
            Some((option, _)) => bail!(
                "{option} would show the program's memory, which only a bundle from \
                 `vmpl enclave build --debug` allows"
            ),
            None => Ok(()),
        }
    }

    /// Those of `pass_env` that have a value.
    fn variables(&self, manifest: &Manifest) -> Result<Vec<(OsString, OsString)>> {
        let (given, passed) = (self.place.variables(), &manifest.pass_env);
        if let Some(other) = (given.iter()).find(|it| !passed.iter().any(|name| it.name == **name))
        {
            bail!(
                "--env {}: the bundle's environment is fixed, and its pass_env lacks that name",
                other.name.display()
            );
        }
        let value = |name: &String| {
            let callers = Variable {
                name: name.into(),
                value: None,
            };
            let last = given.iter().rfind(|it| it.name == callers.name);
            if last.is_none() && !self.place.passes_environment() && callers.resolve().is_some() {
                say(format_args!(
                    "the bundle can take {name}, but gets yours only with --env {name}"
                ));
                return None;
            }
            last.unwrap_or(&callers).resolve()
        };
        Ok(passed.iter().filter_map(value).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_the_loopback_unless_one_is_named() {
        let parse = |text| parse_address(text).map(|it| it.to_string());
        for (text, meaning) in [
            ("7000", "127.0.0.1:7000"),
            ("localhost:0", "127.0.0.1:0"),
            ("0.0.0.0:1", "0.0.0.0:1"),
            ("[::1]:80", "[::1]:80"),
        ] {
            assert_eq!(parse(text).as_deref(), Ok(meaning));
        }
        for bad in ["", ":80", "127.0.0.1", "host:80", "65536"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
