//! `vmpl enclave learn`: runs a command in a sandbox, and writes the policy for its bundle.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hex::FromHex;
use vmpl_command::learn::{self, Draft};
use vmpl_command::run::Run;
use vmpl_pack::learn::{Asked, revise, section_of};
use vmpl_policy::{is_unsafe_to_pass, quote};
use vmpl_process::message::say;
use vmpl_wire::plan::Variable;

use super::keygen::OwnerKey;
use crate::place::Anywhere;

const USUAL_KEY: &str = "owner.key";
const MAX_STAND_IN: u64 = 1 << 20;
/// It passes for a token, and for a key in hex.
const FILLER: [u8; 64] = [b'0'; 64];

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The public key that may provision [default: that of owner.key, if it is here]
    #[arg(long, value_name = "HEX", value_parser = parse_owner, conflicts_with = "key")]
    owner: Option<[u8; 32]>,

    /// Take that public key from this file of `vmpl enclave keygen`
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,

    /// List a secret. In this run /run/secrets/NAME holds FILE, or else 64 zeros
    #[arg(long, value_name = "NAME[=FILE]", value_parser = parse_secret)]
    secret: Vec<(String, Option<PathBuf>)>,

    /// Make it a sealed service, for `vmpl enclave serve`
    #[arg(long)]
    sealed: bool,

    #[command(flatten)]
    run: learn::Args<Anywhere>,
}

fn parse_owner(text: &str) -> Result<[u8; 32], &'static str> {
    let key = FromHex::from_hex(text.trim());
    key.map_err(|_| "expected the 64 hex digits that `vmpl enclave keygen` prints")
}

fn parse_secret(text: &str) -> Result<(String, Option<PathBuf>), &'static str> {
    let (name, file) = text.split_once('=').unzip();
    match name.unwrap_or(text) {
        name if ["", ".", ".."].contains(&name) || name.contains('/') || name.len() > 255 => {
            Err("expected a name that a file in /run/secrets could have")
        }
        name => Ok((name.into(), file.map(Into::into))),
    }
}

pub fn main(args: Args) -> Result<u8> {
    let draft = Draft::open(&args.run)?;
    let source = draft.source()?;
    ensure!(
        std::env::current_dir().is_ok_and(|it| it == source.directory),
        "{} must lie in the working directory, which becomes the bundle's /app",
        source.name
    );
    let listed = section_of(&source)?.and_then(|it| it.owner);
    let mut asked = Asked {
        owner: owner(&args, listed, &source.name)?,
        is_sealed: args.sealed,
        ..Asked::default()
    };
    let stand_ins = stand_ins(&args.secret, &mut asked)?;
    let prepare = |place: &mut Anywhere, run: &mut Run| {
        ensure!(
            place.guest.rootfs.is_none(),
            "a bundle is made of this machine's files, so --rootfs does not apply"
        );
        let words = run.command.iter().map(|it| it.to_str().map(String::from));
        asked.command = Option::from_iter(words).context("the command must be UTF-8")?;
        variables(&place.guest.env, &mut asked)?;
        for path in args.key.iter().chain(&asked.stand_ins) {
            run.destinations.spare("a key or a secret", path)?;
        }
        if place.staying.is_none() && !vmpl_device::in_snp_guest() {
            place.guest.files = stand_ins;
        } else if !asked.stand_ins.is_empty() {
            bail!("only a new guest can be given --secret NAME=FILE; give the name alone");
        }
        run.sandbox.learns_names = true;
        Ok(())
    };
    let (exit, findings) = args.run.observe(draft.blank()?, prepare)?;
    let Some(findings) = findings else {
        return Ok(exit.status());
    };
    draft.revise(|source| {
        let learned = revise(&source, &asked, findings, exit.status() == 0)?;
        learned.notes.iter().for_each(say);
        Ok(learned.text)
    })?;
    say(format_args!(
        "wrote {}; read it, and then run `vmpl enclave build`",
        source.name
    ));
    Ok(exit.conclude())
}

/// `listed` is the one that the policy has already.
fn owner(args: &Args, listed: Option<[u8; 32]>, policy: &str) -> Result<Option<[u8; 32]>> {
    let public = |path: &Path| OwnerKey::read(path).map(|it| it.public());
    let mut named = args.owner.or(args.key.as_deref().map(public).transpose()?);
    ensure!(
        listed.is_none() || named.is_none() || listed == named,
        "{policy} names another owner; change it there"
    );
    if named.or(listed).is_none() && Path::new(USUAL_KEY).is_file() {
        named = Some(public(USUAL_KEY.as_ref())?);
        say(format_args!("the owner is the holder of {USUAL_KEY}"));
    }
    ensure!(
        named.or(listed).is_some() || args.secret.is_empty(),
        "secrets need an owner; run `vmpl enclave keygen -o {USUAL_KEY}`, or give --owner or --key"
    );
    Ok(named)
}

/// Their contents, by their paths in the guest.
fn stand_ins(
    secrets: &[(String, Option<PathBuf>)],
    asked: &mut Asked,
) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    ensure!(
        secrets.len() <= vmpl_bundle::MAX_SECRETS,
        "a bundle can have at most {} secrets",
        vmpl_bundle::MAX_SECRETS
    );
    let read = |path: &PathBuf| {
        let mut bytes = Vec::new();
        let file = File::open(path).map(|it| it.take(MAX_STAND_IN + 1));
        let size = file.and_then(|mut it| it.read_to_end(&mut bytes));
        let size = size.with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            size as u64 <= MAX_STAND_IN,
            "{} is larger than 1 MiB",
            path.display()
        );
        Ok(bytes)
    };
    let mut files = BTreeMap::new();
    for (name, file) in secrets {
        let is_new = asked.secrets.insert(name.clone());
        ensure!(is_new, "the secret {} is given twice", quote(name));
        let bytes = file.as_ref().map_or(Ok(FILLER.into()), read)?;
        files.insert(Path::new(vmpl_bundle::SECRETS).join(name), bytes);
        let real = file
            .iter()
            .map(|it| it.canonicalize().unwrap_or(it.clone()));
        asked.stand_ins.extend(real);
    }
    Ok(files)
}

/// The locale that the run inherits, and `--env`.
fn variables(given: &[Variable], asked: &mut Asked) -> Result<()> {
    let callers = std::env::vars_os();
    let callers = callers.filter_map(|it| it.0.into_string().ok().zip(it.1.into_string().ok()));
    let callers = BTreeMap::from_iter(callers);
    let is_locale =
        |name: &str| ["LANG", "LANGUAGE", "TZ"].contains(&name) || name.starts_with("LC_");
    asked.env.clone_from(&callers);
    asked.env.retain(|name, _| is_locale(name));
    for Variable { name, value } in given {
        let name = name.to_str().context("--env must be UTF-8")?;
        let value = value
            .as_ref()
            .map(|it| it.to_str().context("--env must be UTF-8"));
        match value.transpose()? {
            Some(value) => _ = asked.env.insert(name.into(), value.into()),
            None if is_unsafe_to_pass(name) => {
                (asked.env).extend(callers.get(name).map(|it| (name.into(), it.clone())));
            }
            // The caller's value may be a secret, and a bundle is public.
            None => _ = asked.pass_env.insert(name.into()),
        }
    }
    Ok(())
}
