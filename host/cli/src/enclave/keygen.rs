//! `vmpl enclave keygen`, and the file in which an owner keeps the key.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hex::FromHex;

use super::visit::random;

const VERSION: &str = "1";
/// Several times a key's size, in any encoding.
const SIZE_LIMIT: u64 = 4096;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Args {
    /// The file for the new key; it must not exist
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Print the public half of this key, and make none
    #[arg(long, value_name = "FILE")]
    public: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<u8> {
    let key = match (args.output, args.public) {
        (Some(path), _) => OwnerKey::create(&path)?,
        (None, path) => OwnerKey::read(&path.context("give --output or --public")?)?,
    };
    vmpl_process::message::print(hex::encode(key.public()) + "\n")?;
    Ok(0)
}

/// The secret half of an X25519 key.
pub struct OwnerKey(pub [u8; 32]);

impl OwnerKey {
    pub fn public(&self) -> [u8; 32] {
        vmpl_channel::public_key(&self.0)
    }

    fn create(path: &Path) -> Result<Self> {
        let key = Self(random()?);
        let [public, secret] = [key.public(), key.0].map(hex::encode);
        let text = format!("vmpl owner key {VERSION}\npublic {public}\nsecret {secret}\n");
        let failed = || format!("cannot write {}", path.display());
        let mut file = match File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!(
                    "{}: it exists, and may be a key; --public prints a key's public half",
                    failed()
                )
            }
            file => file.with_context(failed)?,
        };
        let written = file
            .write_all(text.as_bytes())
            .and_then(|()| file.sync_all());
        written
            .inspect_err(|_| drop(fs::remove_file(path)))
            .with_context(failed)?;
        Ok(key)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?
                .take(SIZE_LIMIT + 1)
                .read_to_end(&mut bytes)?;
            ensure!(
                bytes.len() as u64 <= SIZE_LIMIT,
                "it is too large to be one"
            );
            Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)
        };
        read().with_context(|| format!("cannot use {} as an owner's key", path.display()))
    }

    /// No error quotes the text.
    fn parse(text: &str) -> Result<Self> {
        let words = Vec::from_iter(text.split_whitespace());
        let ["vmpl", "owner", "key", version, rest @ ..] = &words[..] else {
            bail!("it is not the file that `vmpl enclave keygen -o` writes");
        };
        ensure!(*version == VERSION, "this vmpl reads only format {VERSION}");
        let ["public", public, "secret", secret] = rest else {
            bail!("it is damaged");
        };
        let key = FromHex::from_hex(secret).ok().map(Self);
        key.filter(|it| FromHex::from_hex(public) == Ok(it.public()))
            .context("it is damaged")
    }
}
