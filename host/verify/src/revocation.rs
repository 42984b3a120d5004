//! The lists in which a root withdraws the certificates that it has signed.

use std::time::SystemTime;

use x509_cert::crl::CertificateList;

use crate::Certificate;
use crate::certificates::decode;

#[derive(Clone, Debug)]
pub struct RevocationList(CertificateList);

impl RevocationList {
    /// One list as DER, or any number as PEM.
    pub fn parse_all(bytes: &[u8]) -> Result<Vec<Self>, String> {
        let all = decode(bytes, "X509 CRL");
        let all = all.map_err(|why| format!("not a revocation list in PEM or DER: {why}"))?;
        Ok(all.into_iter().map(Self).collect())
    }
}

/// If there are any `lists`, one must be `root`'s, and each of those must be current and spare `signer`.
pub(crate) fn check(
    lists: &[RevocationList],
    root: &Certificate,
    signer: &Certificate,
    now: SystemTime,
) -> Result<(), String> {
    let mut found = lists.is_empty();
    for RevocationList(list) in lists {
        let body = &list.tbs_cert_list;
        if !root.issued(&body.issuer, body, &list.signature) {
            continue;
        }
        found = true;
        let mut revoked = body.revoked_certificates.iter().flatten();
        if revoked.any(|entry| entry.serial_number == signer.0.tbs_certificate.serial_number) {
            return Err(format!("{} has revoked {}", root.name(), signer.name()));
        }
        if let Some(end) = body.next_update.filter(|end| end.to_system_time() < now) {
            return Err(format!("the list that --crl names ran out on {end}"));
        }
    }
    let foreign = || format!("no list that --crl names is signed by {}", root.name());
    found.then_some(()).ok_or_else(foreign)
}
