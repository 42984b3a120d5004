//! What a guest gives a verifier: the file that `vmpl attest` writes and `vmpl verify` reads.
//!
//! Nothing here judges it. That is for `host/verify`, on a machine that the verifier trusts.

#![forbid(unsafe_code)]

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
pub const REPORT_SIZE: usize = 0x4a0;
/// An SVSM's manifest starts with this, and then has its own length.
const MANIFEST_GUID: &[u8] = b"\xbb\x9e\x84\x63\x92\x3d\x70\x46\xa1\xff\x58\xf9\xc9\x4b\x87\xbb";

/// The MEASUREMENT field of an attestation report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchDigest(pub [u8; 48]);

impl Display for LaunchDigest {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for LaunchDigest {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = hex::FromHex::from_hex(text);
        bytes.map(Self).map_err(|_| "expected 96 hex digits")
    }
}

/// What the verifier chose, padded with zeros to the size that Linux takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nonce(pub [u8; 64]);

impl FromStr for Nonce {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut nonce = [0; 64];
        let room = nonce.get_mut(..text.len() / 2).filter(|_| !text.is_empty());
        room.and_then(|room| hex::decode_to_slice(text, room).ok())
            .ok_or("expected 1 to 64 bytes in hex, two digits each")?;
        Ok(Self(nonce))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    /// As the security processor signed it.
    #[serde(with = "hex")]
    pub report: Vec<u8>,
    /// The monitor's list of services. Empty for a report that did not come through a monitor.
    #[serde(with = "hex")]
    pub manifest: Vec<u8>,
    /// The host's certificate table, which may be empty.
    #[serde(with = "hex")]
    pub certificates: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    rest: T,
}

impl Evidence {
    /// Takes our own format, or a bare report as other tools write it.
    pub fn parse(file: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Anything {}

        let text = encoding_rs::UTF_8.decode(file).0;
        if !text.trim_start().starts_with('{') {
            return match file.len() {
                REPORT_SIZE => Ok(Self {
                    report: file.to_vec(),
                    manifest: Vec::new(),
                    certificates: Vec::new(),
                }),
                len => Err(format!(
                    "its {len} bytes are neither from `vmpl attest` nor a report, which has {REPORT_SIZE}"
                )),
            };
        }
        let damaged = |error| format!("the file is damaged: {error}");
        let Versioned::<Anything> { version, .. } = serde_json::from_str(&text).map_err(damaged)?;
        if version != VERSION {
            return Err(format!(
                "the file has format {version}, and this vmpl reads only {VERSION}"
            ));
        }
        let evidence: Self = serde_json::from_str(&text).map_err(damaged)?;
        // Anything else could be the tail of a longer nonce that only began with the verifier's.
        let manifest = &evidence.manifest;
        let start = [MANIFEST_GUID, &(manifest.len() as u32).to_le_bytes()].concat();
        if !manifest.is_empty() && !manifest.starts_with(&start) {
            return Err("the manifest is not an SVSM's".into());
        }
        Ok(evidence)
    }

    pub fn to_json(&self) -> String {
        let file = Versioned {
            version: VERSION,
            rest: self,
        };
        serde_json::to_string_pretty(&file).expect("it is plain data") + "\n"
    }
}
