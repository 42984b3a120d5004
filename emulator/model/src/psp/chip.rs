//! The identity of the emulated chip: its key and certificates, kept in a directory.

use std::error::Error;
use std::fmt::Display;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey, VerifyingKey};
use p384::pkcs8::{DecodePrivateKey, Document, EncodePrivateKey, LineEnding, der};
use rand_core::OsRng;
use sha2::{Digest, Sha512};

use super::firmware::Firmware;
use super::{authority, random};

const FORMAT: &str = "2\n";
/// A chip in this format has one VCEK, which is for the old firmware.
const FIRST_FORMAT: &str = "1\n";
const FORMAT_FILE: &str = "version";
const FIRMWARE_FILE: &str = "firmware";
const PEM_LABEL: &str = "CERTIFICATE";

pub(crate) struct Chip {
    /// The same under every firmware. The chip's ID and derived keys come from it.
    identity: SigningKey,
    /// The VCEK of the firmware that runs.
    key: SigningKey,
    pub(super) firmware: Firmware,
    /// The ARK, the ASK and the VCEK, as DER.
    pub certificates: [Vec<u8>; 3],
}

impl Chip {
    /// Makes the chip first, if `directory` is missing or empty.
    pub(super) fn open(directory: Option<&Path>) -> Result<Self, String> {
        let directory = directory.map(PathBuf::from).or_else(default_directory);
        let directory = directory.ok_or("there is no home directory")?;
        let exists = || directory.join(FORMAT_FILE).exists();
        let created = if exists() { Ok(()) } else { create(&directory) };
        // Another emulator may have been first.
        let chip = created
            .or_else(|error| if exists() { Ok(()) } else { Err(error) })
            .and_then(|()| Self::read(&directory));
        chip.map_err(|error| format!("{}: {error}", directory.display()))
    }

    fn read(directory: &Path) -> Result<Self, Box<dyn Error>> {
        fn load<T, E: Display>(
            directory: &Path,
            name: &str,
            parse: impl FnOnce(&str) -> Result<T, E>,
        ) -> Result<T, String> {
            let text = fs::read_to_string(directory.join(name));
            let text = text.map_err(|error| format!("{name}: {error}"))?;
            parse(&text).map_err(|error| format!("{name}: {error}"))
        }

        let firmware = match &*fs::read_to_string(directory.join(FORMAT_FILE))? {
            FORMAT => load(directory, FIRMWARE_FILE, Firmware::named)?,
            FIRST_FORMAT => Firmware {
                vcek: Firmware::NEW.vcek,
                ..Firmware::OLD
            },
            _ => return Err("its format is not version 1 or 2".into()),
        };
        let [ark, ask, vcek] = ["ark", "ask", firmware.vcek].map(|name| {
            let parse = |text: &str| match Document::from_pem(text)? {
                (PEM_LABEL, certificate) => Ok(certificate.into_vec()),
                _ => Err(der::Error::from(der::pem::Error::Label)),
            };
            load(directory, &format!("{name}.pem"), parse)
        });
        let key = |name| {
            load(
                directory,
                &format!("{name}.key"),
                SigningKey::from_pkcs8_pem,
            )
        };
        Ok(Self {
            identity: key(Firmware::NEW.vcek)?,
            key: key(firmware.vcek)?,
            firmware,
            certificates: [ark?, ask?, vcek?],
        })
    }

    pub(super) fn id(&self) -> [u8; 64] {
        id_of(self.identity.verifying_key())
    }

    pub(super) fn secret(&self) -> Vec<u8> {
        self.identity.to_bytes().to_vec()
    }

    pub(super) fn sign(&self, message: &[u8]) -> Signature {
        self.key.sign(message)
    }
}

fn id_of(key: &VerifyingKey) -> [u8; 64] {
    Sha512::digest(key.to_sec1_bytes()).into()
}

fn default_directory() -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let state = state.filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(env::home_dir()?.join(".local/state")))?;
    Some(state.join("vmpl/test-chip"))
}

/// The directory appears whole or not at all, and replaces nothing but an empty one.
fn create(directory: &Path) -> Result<(), Box<dyn Error>> {
    let mut files = vec![
        (FORMAT_FILE.to_owned(), FORMAT.to_owned()),
        (FIRMWARE_FILE.to_owned(), "new\n".to_owned()),
    ];
    let (mut names, mut keys) = (vec!["ark", "ask"], Vec::new());
    for Firmware { tcb, vcek, .. } in [Firmware::NEW, Firmware::OLD] {
        let key = SigningKey::random(&mut OsRng);
        let text = key.to_pkcs8_pem(LineEnding::LF)?.to_string();
        files.push((format!("{vcek}.key"), text));
        names.push(vcek);
        keys.push((*key.verifying_key(), tcb));
    }
    let certificates = authority::certify(&keys, &id_of(&keys[0].0))?;
    for (name, certificate) in names.into_iter().zip(certificates) {
        let text = certificate.to_pem(PEM_LABEL, LineEnding::LF)?;
        files.push((format!("{name}.pem"), text));
    }

    let draft = directory.with_extension(format!("{:x}", u64::from_le_bytes(random())));
    let publish = || -> io::Result<()> {
        let mut private = DirBuilder::new();
        private.recursive(true).mode(0o700).create(&draft)?;
        for (name, text) in &files {
            fs::write(draft.join(name), text)?;
        }
        fs::rename(&draft, directory)
    };
    Ok(publish().inspect_err(|_| drop(fs::remove_dir_all(&draft)))?)
}
