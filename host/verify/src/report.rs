//! The report that the security processor signs: ATTESTATION_REPORT in the firmware's ABI.
//!
//! The `sev` crate's parser guesses the processor from the chip's ID, and fails if the host hides that.

use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Certificate, Tcb};

const SIGNED_SIZE: usize = 0x2a0;
/// The first versions that have the processor's model, and the mitigation vectors.
const WITH_CPUID: u32 = 3;
const WITH_MITIGATIONS: u32 = 5;
/// From this family on, a TCB has a part for the FMC.
const TURIN_FAMILY: u8 = 0x1a;
const NOT_ZERO: &str = "the report has reserved bytes that are not zero";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Report {
    version: U32,
    _guest_svn: U32,
    policy: U64,
    _family_and_image: [u8; 32],
    pub vmpl: U32,
    _signature_algorithm: U32,
    current_tcb: [u8; 8],
    platform_info: U64,
    key_info: U32,
    reserved_4c: [u8; 4],
    pub report_data: [u8; 64],
    pub measurement: [u8; 48],
    _host_data_keys_and_ids: [u8; 0xc0],
    reported_tcb: [u8; 8],
    cpuid: Cpuid,
    reserved_18b: [u8; 21],
    pub chip_id: [u8; 64],
    committed_tcb: [u8; 8],
    /// The current and the committed firmware release, each followed by a reserved byte.
    releases: [[u8; 4]; 2],
    launch_tcb: [u8; 8],
    /// At the launch, and now.
    mitigations: [U64; 2],
    reserved_208: [u8; 0x98],
    signature: [Number; 2],
    reserved_330: [u8; 0x170],
}

const _: () = assert!(std::mem::offset_of!(Report, reported_tcb) == 0x180);
const _: () = assert!(std::mem::offset_of!(Report, signature) == SIGNED_SIZE);
const _: () = assert!(size_of::<Report>() == 0x4a0);

const _: () = assert!(size_of::<Report>() == vmpl_evidence::REPORT_SIZE);

/// Family, model and stepping.
pub type Cpuid = [u8; 3];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Number {
    little_endian: [u8; 48],
    padding: [u8; 24],
}

/// The key that signs reports: the chip's own, or one that AMD has given to a cloud provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    Vcek,
    Vlek,
}

#[derive(Clone, Copy)]
pub struct Versions {
    /// What the signing key is for. The firmware that runs is no older.
    pub reported: Tcb,
    pub launch: Tcb,
}

impl Report {
    /// The signature does not cover the padding after it, so that must be zeros like the rest.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let is_zero = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
        if is_zero(bytes) {
            return Err("the report is empty or all zeros".into());
        }
        let (len, size) = (bytes.len(), size_of::<Self>());
        let report = Self::read_from_bytes(bytes);
        let report = report.map_err(|_| format!("the report has {len} bytes, and not {size}"))?;
        let version = report.version.get();
        if version < 2 {
            return Err(format!(
                "the report has version {version}, which is too old"
            ));
        }
        let reserved: [&[u8]; 8] = [
            &report.reserved_4c,
            &report.reserved_18b,
            &report.releases[0][3..],
            &report.releases[1][3..],
            &report.reserved_208,
            &report.signature[0].padding,
            &report.signature[1].padding,
            &report.reserved_330,
        ];
        let is_clean = reserved.into_iter().all(is_zero)
            && (version >= WITH_CPUID || is_zero(&report.cpuid))
            && (version >= WITH_MITIGATIONS || is_zero(report.mitigations.as_bytes()));
        is_clean.then_some(report).ok_or_else(|| NOT_ZERO.into())
    }

    /// The layout of a TCB depends on the processor. Where the report does not name that, the
    /// chip's ID shows it, since Turin fills only 8 bytes. If that is hidden, `leaf` does.
    pub fn versions(&self, leaf: Option<&Certificate>) -> Result<Versions, String> {
        let has_fmc = match (self.cpuid(), leaf) {
            (Some([family, ..]), _) => family >= TURIN_FAMILY,
            _ if !self.hides_chip() => self.chip_id[8..] == [0; 56],
            (None, leaf) => leaf.is_some_and(|leaf| Tcb::certified(leaf).has_fmc()),
        };
        let unpack = |bytes| Tcb::unpack(bytes, has_fmc).ok_or(NOT_ZERO);
        unpack(self.current_tcb)?;
        unpack(self.committed_tcb)?;
        Ok(Versions {
            reported: unpack(self.reported_tcb)?,
            launch: unpack(self.launch_tcb)?,
        })
    }

    pub fn cpuid(&self) -> Option<Cpuid> {
        (self.version.get() >= WITH_CPUID).then_some(self.cpuid)
    }

    pub fn hides_chip(&self) -> bool {
        self.chip_id == [0; 64]
    }

    pub fn key_kind(&self) -> Result<KeyKind, String> {
        match self.key_info.get() >> 2 & 7 {
            0 => Ok(KeyKind::Vcek),
            1 => Ok(KeyKind::Vlek),
            7 => Err("the host has switched off the signing of reports".into()),
            other => Err(format!(
                "the report names a key of the unknown kind {other}"
            )),
        }
    }

    pub fn allows_migration_agent(&self) -> bool {
        self.policy.get() & 1 << 18 != 0
    }

    pub fn allows_debug(&self) -> bool {
        self.policy.get() & 1 << 19 != 0
    }

    /// Whether the firmware has found, since the last reset, that no two addresses share memory.
    pub fn has_checked_aliases(&self) -> bool {
        self.platform_info.get() & 1 << 5 != 0
    }

    /// Those that were in force at the launch, and still are.
    pub fn mitigations(&self) -> u64 {
        self.mitigations[0].get() & self.mitigations[1].get()
    }

    pub fn is_signed_by(&self, leaf: &Certificate) -> bool {
        let [r, s] = self
            .signature
            .each_ref()
            .map(|number| p384::FieldBytes::from_iter(number.little_endian.into_iter().rev()));
        let verify = || {
            let (key, signature) = (
                leaf.public_key::<VerifyingKey>()?,
                Signature::from_scalars(r, s),
            );
            key.verify(&self.as_bytes()[..SIGNED_SIZE], &signature.ok()?)
                .ok()
        };
        verify().is_some()
    }
}
