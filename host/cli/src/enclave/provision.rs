//! `vmpl enclave provision`: attests an enclave, and then gives it its secrets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use vmpl_bundle::MAX_SECRETS;
use vmpl_channel::visitor::encode_lengths;
use vmpl_channel::{Answer, MAX_SECRET, Purpose, Receipt};

use super::keygen::OwnerKey;
use super::visit::{self, Visit, by_enclave};

#[derive(clap::Args)]
pub struct Args {
    /// The owner's key, from `vmpl enclave keygen`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,

    /// A secret that the bundle lists, and the file with its exact bytes; give each once
    #[arg(long, value_name = "NAME=FILE", value_parser = OsStringValueParser::new().try_map(parse_secret))]
    secret: Vec<(String, PathBuf)>,

    #[command(flatten)]
    visit: visit::Args,
}

fn parse_secret(text: OsString) -> Result<(String, PathBuf), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    match (parts.next().map(str::from_utf8), parts.next()) {
        (Some(Ok(name)), Some(path)) if !name.is_empty() && !path.is_empty() => {
            Ok((name.into(), OsStr::from_bytes(path).into()))
        }
        _ => Err("expected NAME=FILE"),
    }
}

/// By name.
struct Secrets(BTreeMap<String, Vec<u8>>);

impl Secrets {
    fn read(named: Vec<(String, PathBuf)>) -> Result<Self> {
        ensure!(
            named.len() <= MAX_SECRETS,
            "a bundle has at most {MAX_SECRETS} secrets"
        );
        let mut secrets = BTreeMap::new();
        for (name, path) in named {
            ensure!(
                !secrets.contains_key(&name),
                "the secret {name} is given twice"
            );
            let mut bytes = Vec::new();
            File::open(&path)
                .and_then(|file| file.take(MAX_SECRET as u64 + 1).read_to_end(&mut bytes))
                .with_context(|| {
                    format!("cannot read the secret {name} from {}", path.display())
                })?;
            ensure!(
                bytes.len() <= MAX_SECRET,
                "the secret {name} has more than {} MiB",
                MAX_SECRET >> 20
            );
            secrets.insert(name, bytes);
        }
        Ok(Self(secrets))
    }

    /// They must be exactly those that are `wanted`.
    fn in_order(&self, wanted: &[String]) -> Result<Vec<&[u8]>> {
        if let Some(unknown) = self.0.keys().find(|it| !wanted.contains(it)) {
            bail!(
                "the bundle has no secret {unknown}; it has {}",
                wanted.join(", ")
            );
        }
        let find = |name| {
            let bytes = self.0.get(name).map(Vec::as_slice);
            bytes.with_context(|| format!("the secret {name} is missing; add --secret {name}=FILE"))
        };
        wanted.iter().map(find).collect()
    }
}

pub fn main(args: Args) -> Result<u8> {
    let visit = Visit::prepare(args.visit)?;
    let (key, secrets) = (OwnerKey::read(&args.key)?, Secrets::read(args.secret)?);
    if let Some(manifest) = &visit.manifest {
        ensure!(!manifest.secrets.is_empty(), "the bundle wants no secrets");
        ensure!(
            manifest.owner == Some(key.public()),
            "{} is not the key of the bundle's owner: its public half is {}, and the owner's {}",
            args.key.display(),
            hex::encode(key.public()),
            hex::encode(manifest.owner.unwrap_or_default())
        );
        secrets.in_order(&manifest.secrets)?;
    }

    let address = &visit.address;
    let (mut channel, answer) = visit.open(Purpose::Provision, &key.0)?;
    let secrets = match answer {
        Answer::Provision { secrets: wanted } => secrets.in_order(&wanted)?,
        Answer::Refused(why) => bail!("the enclave at {address} refuses: {}", by_enclave(why)),
        _ => bail!("the enclave at {address} has answered another question"),
    };
    // The kernel opens the encrypted directories before it answers.
    channel.allow(visit.timeout);
    let mut give = || -> Result<Receipt> {
        channel.send(&encode_lengths(secrets.iter().map(|it| it.len())))?;
        channel.send(&secrets.concat())?;
        Ok(Receipt::decode(&channel.receive_frame()?)?)
    };
    let receipt = give().with_context(|| {
        format!("the enclave at {address} gave no receipt, and may or may not have the secrets")
    })?;
    let why = match receipt {
        Receipt::Accepted => return Ok(0),
        Receipt::WrongKey(name) => {
            format!("the secret {name} is not the key of its encrypted directory")
        }
        Receipt::ShortKey(name) => {
            format!(
                "the secret {name} is the key of an encrypted directory, and needs 16 bytes or more"
            )
        }
        Receipt::Refused(why) => by_enclave(why).into(),
    };
    bail!("the enclave at {address} refuses: {why}")
}
