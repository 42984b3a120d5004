//! The `[enclave]` section: what `vmpl enclave build` makes a bundle of.

mod places;
mod sealed;
mod signals;
mod variables;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use vmpl_bundle::{Encrypted, Manifest, Sealed, Untrusted};

use crate::error::Lines;
use crate::value::{Result, Value};
use crate::{Code, Error, ExecuteOnly, PathEntry, Policy, Source, Speed};

pub use places::{in_bundle, is_kernels};
pub use signals::signal_names;
pub use variables::is_unsafe_to_pass;

/// Where the order of a list has no meaning, it is sorted, so that it cannot change an identity.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Enclave {
    /// It is not empty.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub pass_env: BTreeSet<String>,
    /// Bit `n - 1` stands for signal `n`.
    pub signals: u64,
    pub owner: Option<[u8; 32]>,
    pub secrets: BTreeSet<String>,
    /// By their paths in the bundle, like all below. So a relative entry is in `/app`.
    pub trusted: Vec<PathEntry>,
    /// What a trusted directory is packed without.
    pub exclude: BTreeSet<PathBuf>,
    /// Trusted files whose text is in the policy.
    pub inline: BTreeMap<PathBuf, String>,
    pub encrypted: Vec<Encrypted>,
    pub untrusted: Vec<Untrusted>,
    pub sealed: Option<Sealed>,
}

impl Enclave {
    /// The part of a manifest that needs no file and no other section.
    pub fn manifest(&self) -> Manifest {
        let variable = |(name, value)| format!("{name}={value}").into_bytes();
        Manifest {
            program: self.command[0].clone().into(),
            arguments: self.command.iter().cloned().map(Into::into).collect(),
            environment: self.env.iter().map(variable).collect(),
            pass_env: self.pass_env.iter().cloned().collect(),
            signals: self.signals,
            owner: self.owner,
            secrets: self.secrets.iter().cloned().collect(),
            encrypted: self.encrypted.clone(),
            untrusted: self.untrusted.clone(),
            sealed: self.sealed,
            ..Manifest::default()
        }
    }
}

/// Asks the bundle's format about `manifest`, to which `value` has just been added.
fn check(manifest: Manifest, value: Value) -> Result<()> {
    let manifest = Manifest {
        program: b"/".into(),
        ..manifest
    };
    let encoded = manifest.encode().map(drop);
    encoded.map_err(|error| value.mistake(format!("no bundle can have this: {error}")))
}

pub(crate) fn section(section: Value, lines: &Lines) -> Result<Enclave> {
    #[rustfmt::skip]
    let keys = [
        "command", "env", "pass_env", "signals", "owner", "secrets", "trusted", "exclude", "inline",
        "encrypted", "untrusted", "sealed",
    ];
    #[rustfmt::skip]
    let [
        words, env, pass_env, signals, key, names, trusted, exclude, inline, encrypted, untrusted,
        sealed,
    ] = section.table()?.fields("in [enclave]", keys)?;
    let missing = "[enclave] needs a `command`, like [\"python3\", \"app.py\"]";
    let mut enclave = Enclave {
        command: command(words.ok_or_else(|| section.mistake(missing))?)?,
        env: env.map(variables::fixed).transpose()?.unwrap_or_default(),
        signals: signals.map_or(Ok(0), signals::read)?,
        owner: key.map(owner).transpose()?,
        sealed: sealed.map(sealed::section).transpose()?,
        ..Enclave::default()
    };
    if let Some(list) = pass_env {
        enclave.pass_env = variables::passed(list, &enclave.env)?;
    }
    if let Some(list) = names {
        enclave.secrets = secrets(list, enclave.owner)?;
    }
    enclave.read_mounts(encrypted, untrusted)?;
    enclave.read_files(trusted, exclude, inline, lines)?;
    Ok(enclave)
}

/// A string that a program can be given.
fn text<'a>(value: Value<'a>, wanted: &str) -> Result<&'a str> {
    match value.string() {
        Some(text) if text.contains('\0') => Err(value.mistake("this text has a NUL")),
        text => text.ok_or_else(|| value.expected(wanted)),
    }
}

fn command(list: Value) -> Result<Vec<String>> {
    const WANTED: &str = "a list of words, like [\"python3\", \"app.py\"]";
    let words = list.list(WANTED)?.map(|it| Ok(text(it, WANTED)?.into()));
    let words: Vec<String> = words.collect::<Result<_>>()?;
    match words.first().map(String::len) {
        Some(1..4096) => Ok(words),
        _ => Err(list.mistake("`command` must begin with the program's name or path")),
    }
}

fn owner(value: Value) -> Result<[u8; 32]> {
    let mut key = [0; 32];
    let digits = value.string().unwrap_or_default().trim();
    // The value is not shown, since it may be the private half.
    hex::decode_to_slice(digits, &mut key).map_err(|_| {
        value.mistake("`owner` takes the 64 hex digits that `vmpl enclave keygen` prints")
    })?;
    Ok(key)
}

fn secrets(list: Value, owner: Option<[u8; 32]>) -> Result<BTreeSet<String>> {
    const WANTED: &str = "a list of names, like [\"token\"]";
    let mut secrets = Vec::new();
    for item in list.list(WANTED)? {
        let name = text(item, WANTED)?;
        if owner.is_none() {
            return Err(list.mistake(
                "secrets need an `owner`: the public key that `vmpl enclave keygen` prints",
            ));
        }
        if name.contains('=') {
            return Err(item.mistake("give only the name; `vmpl enclave provision` takes the file"));
        }
        secrets.push(name.to_owned());
        let so_far = Manifest {
            owner,
            secrets: secrets.clone(),
            ..Manifest::default()
        };
        check(so_far, item)?;
    }
    Ok(secrets.into_iter().collect())
}

/// Refuses what other sections ask for and a bundle cannot give.
pub(crate) fn reconcile(
    policy: &mut Policy,
    files: Option<Value>,
    code: Option<Value>,
) -> Result<()> {
    if let Some(files) = files {
        return Err(files.mistake(
            "[files] does not go with [enclave]; list the paths in `trusted`, `untrusted` or \
             `encrypted` there",
        ));
    }
    let is_asked_for = policy.code.is_named && policy.code.execute_only != ExecuteOnly::Off;
    if let Some(code) = code.filter(|_| is_asked_for) {
        let table = code.table()?;
        let key = table.get("execute_only").or(table.get("require_rmp"));
        return Err(key.unwrap_or(code).mistake(format!(
            "an enclave has no execute-only code; leave `{}` out",
            key.unwrap_or(code).key()
        )));
    }
    policy.code.execute_only = ExecuteOnly::Off;
    Ok(())
}

impl Policy {
    /// The sections that a bundle keeps as text: all but `[enclave]`, in one form however they were
    /// written. Its rules may have other numbers than this policy's.
    pub fn text_for_bundle(&self) -> String {
        let rest = Self {
            enclave: None,
            code: Code {
                execute_only: ExecuteOnly::Off,
                jit: self.code.jit,
                ..Code::default()
            },
            speed: Speed::PLAIN,
            ..self.clone()
        };
        let text = rest.to_string();
        let lines = text.split_inclusive('\n');
        lines.filter(|line| !line.starts_with('#')).collect()
    }
}

impl Source {
    /// Refuses `[enclave]`, of which only a bundle enforces anything.
    pub fn parse_for_sandbox(&self) -> std::result::Result<Policy, Error> {
        let policy = self.parse()?;
        if policy.enclave.is_some() {
            let message = "a policy with [enclave] applies only as a bundle; use `vmpl enclave \
                           build`, and then `vmpl enclave run`";
            return Err(Error::invalid(&self.name, None, message.to_owned()));
        }
        Ok(policy)
    }
}
