//! The `[enclave.sealed]` section.

use vmpl_bundle::{Manifest, Sealed};

use super::check;
use crate::limits::{size, time};
use crate::value::{Result, Value};

const DEFAULT: Sealed = Sealed {
    request: 1 << 20,
    reply: 64 << 10,
    time: 2_000_000_000,
    quantum: None,
    clients: 4,
    memory: None,
};

pub(super) fn section(section: Value) -> Result<Sealed> {
    // The time comes before the quantum, which is checked against it.
    let keys = ["request", "reply", "time", "quantum", "clients", "memory"];
    let values = section.table()?.fields("in [enclave.sealed]", keys)?;
    let mut sealed = DEFAULT;
    for value in values.into_iter().flatten() {
        // A number that does not fit becomes one that the check refuses.
        let bytes = || size(value).map(|it| it.try_into().unwrap_or(u32::MAX));
        let nanoseconds = || time(value).map(|it| it.as_nanos().try_into().unwrap_or(u64::MAX));
        match value.key() {
            "request" => sealed.request = bytes()?,
            "reply" => sealed.reply = bytes()?,
            "time" => sealed.time = nanoseconds()?,
            "quantum" => sealed.quantum = Some(nanoseconds()?),
            "memory" => sealed.memory = Some(size(value)?),
            _ => {
                let count = value
                    .integer()
                    .ok_or_else(|| value.expected("an integer"))?;
                sealed.clients = count.try_into().unwrap_or(0);
            }
        }
        let so_far = Manifest {
            sealed: Some(sealed),
            ..Manifest::default()
        };
        check(so_far, value)?;
    }
    Ok(sealed)
}
