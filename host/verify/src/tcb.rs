//! The security versions of a processor's firmware.

use std::fmt;
use std::str::FromStr;

use x509_cert::der::Decode;

use crate::Certificate;

/// Each part's name, and its extension in a chip's certificate.
const PARTS: [(&str, &str); 5] = [
    ("fmc", "3.9"),
    ("bootloader", "3.1"),
    ("tee", "3.2"),
    ("snp", "3.3"),
    ("microcode", "3.8"),
];

/// A version for some of the parts. Only Turin and later have an FMC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tcb([Option<u8>; PARTS.len()]);

impl Tcb {
    /// From a report. `None` if a reserved byte is not zero.
    pub(crate) fn unpack(bytes: [u8; 8], has_fmc: bool) -> Option<Self> {
        let (fmc, rest) = match (has_fmc, bytes) {
            (true, [fmc, loader, tee, snp, 0, 0, 0, code]) => (Some(fmc), [loader, tee, snp, code]),
            (false, [loader, tee, 0, 0, 0, 0, snp, code]) => (None, [loader, tee, snp, code]),
            _ => return None,
        };
        let [bootloader, tee, snp, microcode] = rest.map(Some);
        Some(Self([fmc, bootloader, tee, snp, microcode]))
    }

    pub(crate) fn new(snp: u8, microcode: Option<u8>) -> Self {
        Self([None, None, None, Some(snp), microcode])
    }

    pub(crate) fn has_fmc(self) -> bool {
        self.0[0].is_some()
    }

    pub(crate) fn snp(self) -> Option<u8> {
        self.0[3]
    }

    pub(crate) fn microcode(self) -> Option<u8> {
        self.0[4]
    }

    /// Takes from `other` the parts that this lacks.
    pub(crate) fn or(self, other: Self) -> Self {
        Self(std::array::from_fn(|n| self.0[n].or(other.0[n])))
    }

    pub(crate) fn certified(leaf: &Certificate) -> Self {
        Self(PARTS.map(|(_, arcs)| u8::from_der(leaf.amd_extension(arcs)?).ok()))
    }

    /// The parts of `minimum` that this lacks or falls short of. Each part counts by itself.
    pub(crate) fn shortfall(self, minimum: Self) -> Option<Self> {
        let missed = std::array::from_fn(|n| minimum.0[n].filter(|_| self.0[n] < minimum.0[n]));
        missed.iter().any(Option::is_some).then_some(Self(missed))
    }
}

impl FromStr for Tcb {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut tcb = [None; PARTS.len()];
        for item in text.split(',') {
            let (name, number) = item.split_once('=').unwrap_or((item, ""));
            let Some(part) = PARTS.iter().position(|(known, _)| *known == name) else {
                let known = PARTS.map(|(name, _)| name).join(", ");
                return Err(format!("expected PART=NUMBER, with one of {known}"));
            };
            let number = number.parse();
            let number = number.map_err(|_| format!("{name} needs a number from 0 to 255"))?;
            if tcb[part].replace(number).is_some() {
                return Err(format!("{name} is given twice"));
            }
        }
        Ok(Self(tcb))
    }
}

impl fmt::Display for Tcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = PARTS.iter().zip(self.0);
        let parts = parts.filter_map(|((name, _), number)| Some(format!("{name}={}", number?)));
        f.write_str(&Vec::from_iter(parts).join(","))
    }
}
