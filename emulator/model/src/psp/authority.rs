//! Stands in for AMD's key distribution service, once for each chip.
//!
//! The chain has the algorithms and extensions of AMD's, so that any verifier can read it. Its
//! names say what it is, and the keys of its two authorities are thrown away after use.
//!
//! `x509-cert` would be shorter, but it links `flagset`, whose licence does not suit QEMU's.

use std::error::Error;
use std::time::Duration;

use p384::ecdsa::VerifyingKey;
use p384::pkcs8::der::asn1::{
    Any, BitString, GeneralizedTime, Ia5StringRef, OctetString, UintRef, UtcTime, Utf8StringRef,
};
use p384::pkcs8::der::{DateTime, Document, Encode, Tag, TagNumber};
use p384::pkcs8::spki::DynSignatureAlgorithmIdentifier;
use p384::pkcs8::{EncodePublicKey, ObjectIdentifier};
use rand_core::OsRng;
use rsa::RsaPrivateKey;
use rsa::pss::SigningKey;
use rsa::signature::{Keypair, RandomizedSigner, SignatureEncoding};
use sha2::Sha384;

use super::random;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
/// One encoded value. RFC 5280 has the structures.
type Der = Vec<u8>;

const ORGANIZATION: &str = "Emulated SEV-SNP - NOT AMD - for tests only";
/// AMD's keys have 4096 bits. Those take many seconds to find, and a vCPU is waiting.
const RSA_BITS: usize = 2048;

struct Authority {
    name: Der,
    key: SigningKey<Sha384>,
}

/// Returns the ARK, the ASK, and a VCEK for each key and its TCB.
pub(super) fn certify(keys: &[(VerifyingKey, [u8; 8])], chip_id: &[u8]) -> Result<Vec<Document>> {
    let (ark, ask) = (Authority::new("TEST-ARK")?, Authority::new("TEST-ASK")?);
    let amd = |arcs: &str, value| extension(&format!("1.3.6.1.4.1.3704.1.{arcs}"), false, value);
    let mut certificates = vec![ark.delegate(&ark)?, ark.delegate(&ask)?];
    for (key, tcb) in keys {
        let extensions = [
            amd("1", 0u8.to_der()?)?,
            amd("2", Ia5StringRef::new("Milan-B0")?.to_der()?)?,
            amd("3.1", tcb[0].to_der()?)?,
            amd("3.2", tcb[1].to_der()?)?,
            amd("3.3", tcb[6].to_der()?)?,
            amd("3.8", tcb[7].to_der()?)?,
            amd("4", chip_id.to_vec())?,
        ];
        certificates.push(ask.issue(name("TEST-VCEK")?, key, &extensions)?);
    }
    Ok(certificates)
}

fn constructed(tag: Tag, parts: &[Der]) -> Result<Der> {
    Ok(Any::new(tag, parts.concat())?.to_der()?)
}

fn sequence(parts: &[Der]) -> Result<Der> {
    constructed(Tag::Sequence, parts)
}

fn explicit(number: TagNumber, value: Der) -> Result<Der> {
    constructed(number.context_specific(true), &[value])
}

fn oid(text: &str) -> Result<Der> {
    let oid = ObjectIdentifier::new(text).map_err(|error| error.to_string())?;
    Ok(oid.to_der()?)
}

fn name(common: &str) -> Result<Der> {
    const COMMON_NAME: &str = "2.5.4.3";
    const ORGANIZATION_NAME: &str = "2.5.4.10";
    let part = |kind, text: &str| {
        let attribute = sequence(&[oid(kind)?, Utf8StringRef::new(text)?.to_der()?])?;
        constructed(Tag::Set, &[attribute])
    };
    sequence(&[
        part(ORGANIZATION_NAME, ORGANIZATION)?,
        part(COMMON_NAME, common)?,
    ])
}

fn extension(id: &str, critical: bool, value: Vec<u8>) -> Result<Der> {
    // DER leaves out a value that is the default.
    let critical = if critical { true.to_der()? } else { Vec::new() };
    sequence(&[oid(id)?, critical, OctetString::new(value)?.to_der()?])
}

impl Authority {
    fn new(common_name: &str) -> Result<Self> {
        Ok(Self {
            name: name(common_name)?,
            key: RsaPrivateKey::new(&mut OsRng, RSA_BITS)?.into(),
        })
    }

    fn delegate(&self, to: &Self) -> Result<Document> {
        const KEY_USAGE: &str = "2.5.29.15";
        const BASIC_CONSTRAINTS: &str = "2.5.29.19";
        let signs_certificates = BitString::new(2, [0b0000_0100])?.to_der()?;
        let is_an_authority = sequence(&[true.to_der()?])?;
        let extensions = [
            extension(KEY_USAGE, true, signs_certificates)?,
            extension(BASIC_CONSTRAINTS, true, is_an_authority)?,
        ];
        self.issue(to.name.clone(), &to.key.verifying_key(), &extensions)
    }

    fn issue(
        &self,
        subject: Der,
        key: &impl EncodePublicKey,
        extensions: &[Der],
    ) -> Result<Document> {
        const VERSION_3: u8 = 2;
        let algorithm = self.key.signature_algorithm_identifier()?.to_der()?;
        let body = sequence(&[
            explicit(TagNumber::N0, VERSION_3.to_der()?)?,
            UintRef::new(&random::<16>())?.to_der()?,
            algorithm.clone(),
            self.name.clone(),
            sequence(&[
                UtcTime::from_unix_duration(Duration::ZERO)?.to_der()?,
                GeneralizedTime::from_date_time(DateTime::INFINITY).to_der()?,
            ])?,
            subject,
            key.to_public_key_der()?.into_vec(),
            explicit(TagNumber::N3, sequence(extensions)?)?,
        ])?;
        let signature = self.key.try_sign_with_rng(&mut OsRng, &body)?;
        let signature = BitString::from_bytes(&signature.to_bytes())?.to_der()?;
        Ok(sequence(&[body, algorithm, signature])?.try_into()?)
    }
}
