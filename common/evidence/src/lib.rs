//! What a guest gives a verifier: the file that `vmpl attest` writes and `vmpl verify` reads.
//!
//! Nothing here judges it. That is for `host/verify`, on a machine that the verifier trusts.

#![forbid(unsafe_code)]

mod preamble;
mod timed;
mod visits;

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vmpl_abi::enclave::Service;
use vmpl_abi::services::{EMPTY, MANIFEST_GUID, WithBundle};
use zerocopy::{FromBytes, IntoBytes};

pub use preamble::{Unanswered, answer_visitor, ask_for_evidence, complain};
pub use timed::Timed;
pub use visits::{Gather, MAX_VISITS, Visit, take_visitors};

/// Version 2 adds the statement. A file without one is written as version 1, which any vmpl reads.
const VERSION: u32 = 2;
/// Far more than any evidence or certificates have.
pub const SIZE_LIMIT: u32 = 1 << 20;
pub const REPORT_SIZE: usize = 0x4a0;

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
    /// Only in evidence from `/dev/attestation`. It is the report's nonce.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub statement: Option<Statement>,
}

/// The enclave kernel's signature on the bytes that its program has chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement(#[serde(with = "hex")] pub [u8; 64]);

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
                    statement: None,
                }),
                len => Err(format!(
                    "its {len} bytes are neither from `vmpl attest` nor a report, which has {REPORT_SIZE}"
                )),
            };
        }
        let damaged = |error| format!("the file is damaged: {error}");
        let Versioned::<Anything> { version, .. } = serde_json::from_str(&text).map_err(damaged)?;
        if !(1..=VERSION).contains(&version) {
            return Err(format!(
                "the file has format {version}, and this vmpl reads only 1 and {VERSION}"
            ));
        }
        let evidence: Self = serde_json::from_str(&text).map_err(damaged)?;
        if version != evidence.version() {
            return Err("the file is damaged: format 2 has a statement, and format 1 none".into());
        }
        // Anything else could be the tail of a longer nonce that only began with the verifier's.
        let manifest = &evidence.manifest;
        let start = [&MANIFEST_GUID[..], &(manifest.len() as u32).to_le_bytes()].concat();
        if !manifest.is_empty() && !manifest.starts_with(&start) {
            return Err("the manifest is not an SVSM's".into());
        }
        Ok(evidence)
    }

    /// For a report whose nonce is `signature`.
    pub fn with_statement(self, signature: [u8; 64]) -> Self {
        let statement = Some(Statement(signature));
        Self { statement, ..self }
    }

    /// The bundle that the manifest names. Each byte of it must be as our monitor writes it.
    pub fn service(&self) -> Result<Service, &'static str> {
        let manifest = &self.manifest[..];
        if manifest.is_empty() {
            return Err("a bare report names no bundle");
        }
        if manifest == EMPTY.as_bytes() {
            return Err("the guest runs no bundle");
        }
        // The monitor of vmpl 0.1 hashes a nonce of any length before its empty manifest, so under it
        // Linux can make up any manifest that ends in that one.
        let found = WithBundle::read_from_bytes(manifest).ok();
        let found = found.filter(|it| *it == WithBundle::new(it.service));
        let found = found.filter(|_| !manifest.ends_with(EMPTY.as_bytes()));
        let service = found
            .ok_or("the manifest is not one that the monitor writes")?
            .service;
        let is_known = service.version == Service::VERSION && service.flags & !Service::DEBUG == 0;
        (is_known.then_some(service))
            .ok_or("the manifest names a bundle in a format that this vmpl does not read")
    }

    fn version(&self) -> u32 {
        if self.statement.is_some() { 2 } else { 1 }
    }

    pub fn to_json(&self) -> String {
        let file = Versioned {
            version: self.version(),
            rest: self,
        };
        serde_json::to_string_pretty(&file).expect("it is plain data") + "\n"
    }
}
