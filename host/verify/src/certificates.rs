//! Certificates, from the user's files and from the host's table.

use std::time::SystemTime;

use p384::ecdsa::signature::Verifier;
use rsa::pkcs8::DecodePublicKey;
use rsa::{RsaPublicKey, pss};
use sha2::Sha384;
use x509_cert::der::asn1::{BitString, Ia5StringRef, ObjectIdentifier};
use x509_cert::der::{Decode, DecodeOwned, Encode};
use x509_cert::name::Name;

use crate::report::KeyKind;

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");

/// A GUID, an offset and a length.
const ENTRY_SIZE: usize = 24;
/// A chain has three. The rest is room for what a host may add, and bounds the work.
const MAX_ENTRIES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate(pub(crate) x509_cert::Certificate);

/// One value as DER, or any number as PEM. Text around those, and PEM with another `label`, is skipped.
pub(crate) fn decode<T: DecodeOwned>(file: &[u8], label: &str) -> Result<Vec<T>, String> {
    let from_der = |der: &[u8]| T::from_der(der).map_err(|error| error.to_string());
    let blocks =
        pem::parse_many(&*encoding_rs::UTF_8.decode(file).0).map_err(|error| error.to_string())?;
    if blocks.is_empty() {
        return Ok(vec![from_der(file)?]);
    }
    let wanted = blocks.iter().filter(|block| block.tag() == label);
    let all: Vec<T> = (wanted.map(|block| from_der(block.contents()))).collect::<Result<_, _>>()?;
    match all.is_empty() {
        true => Err(format!("it holds only a {}", blocks[0].tag())),
        false => Ok(all),
    }
}

impl Certificate {
    /// One certificate as DER, or any number as PEM.
    pub fn parse_all(bytes: &[u8]) -> Result<Vec<Self>, String> {
        let all = decode(bytes, "CERTIFICATE");
        let all = all.map_err(|why| format!("not a certificate in PEM or DER: {why}"))?;
        Ok(all.into_iter().map(Self).collect())
    }

    /// Skips an entry that holds anything else, such as a revocation list. The GUIDs are only the
    /// host's word, so the certificates themselves must show what they are.
    pub(crate) fn from_table(table: &[u8]) -> Vec<Self> {
        let contents = |entry: &[u8; ENTRY_SIZE]| {
            let (numbers, _) = entry[16..].as_chunks();
            let [offset, len] = [0, 1].map(|n| u32::from_le_bytes(numbers[n]) as usize);
            Self::parse_all(table.get(offset..)?.get(..len)?).ok()
        };
        let entries = table.as_chunks().0.iter().take(MAX_ENTRIES);
        let entries = entries.take_while(|entry| **entry != [0; ENTRY_SIZE]);
        let all = entries.filter_map(contents).flatten();
        all.take(MAX_ENTRIES).collect()
    }

    /// The common name, or failing that the whole subject.
    pub(crate) fn name(&self) -> String {
        let subject = &self.0.tbs_certificate.subject;
        let mut parts = subject.0.iter().flat_map(|part| part.0.iter());
        match parts.find(|part| part.oid == COMMON_NAME) {
            Some(name) => String::from_utf8_lossy(name.value.value()).into_owned(),
            None => subject.to_string(),
        }
    }

    /// Anyone can say so, and it gains them nothing.
    pub(crate) fn claims_emulation(&self) -> bool {
        let subject = self.0.tbs_certificate.subject.to_string();
        subject.contains("Emulated SEV-SNP")
    }

    /// `None` for one that signs no reports. A VCEK names its chip, and a VLEK its cloud provider.
    pub(crate) fn kind(&self) -> Option<KeyKind> {
        match (self.chip_id(), self.amd_extension("5")) {
            (Some(_), None) => Some(KeyKind::Vcek),
            (None, Some(_)) => Some(KeyKind::Vlek),
            _ => None,
        }
    }

    pub(crate) fn chip_id(&self) -> Option<&[u8]> {
        self.amd_extension("4")
    }

    pub(crate) fn public_key<T: DecodePublicKey>(&self) -> Option<T> {
        let der = self.0.tbs_certificate.subject_public_key_info.to_der();
        T::from_public_key_der(&der.ok()?).ok()
    }

    pub(crate) fn signed(&self, Self(other): &Self) -> bool {
        let body = &other.tbs_certificate;
        body.signature == other.signature_algorithm
            && self.issued(&body.issuer, body, &other.signature)
    }

    /// AMD's authorities sign with RSA-PSS and SHA-384, and nothing else is taken.
    pub(crate) fn issued(&self, issuer: &Name, body: &impl Encode, signature: &BitString) -> bool {
        let verify = || {
            let key = pss::VerifyingKey::<Sha384>::new(self.public_key::<RsaPublicKey>()?);
            let signature = pss::Signature::try_from(signature.as_bytes()?).ok()?;
            key.verify(&body.to_der().ok()?, &signature).ok()
        };
        self.0.tbs_certificate.subject == *issuer && verify().is_some()
    }

    pub(crate) fn check_dates(&self, now: SystemTime) -> Result<(), String> {
        let validity = self.0.tbs_certificate.validity;
        let (from, to) = (validity.not_before, validity.not_after);
        let valid = (from.to_system_time()..=to.to_system_time()).contains(&now);
        valid
            .then_some(())
            .ok_or_else(|| format!("{} is valid only from {from} to {to}", self.name()))
    }

    /// `arcs` continue AMD's prefix for the extensions of a VCEK.
    pub(crate) fn amd_extension(&self, arcs: &str) -> Option<&[u8]> {
        let id: ObjectIdentifier = format!("1.3.6.1.4.1.3704.1.{arcs}").parse().ok()?;
        let mut extensions = self.0.tbs_certificate.extensions.iter().flatten();
        let found = extensions.find(|extension| extension.extn_id == id)?;
        Some(found.extn_value.as_bytes())
    }

    /// The kind of processor, such as `Milan`, without its stepping.
    pub(crate) fn product(&self) -> Option<&str> {
        let name = Ia5StringRef::from_der(self.amd_extension("2")?).ok()?;
        name.as_str().split('-').next()
    }
}
