//! Finds the way from a chip's certificate to a root that is trusted.

use sev::certs::snp::builtin::{genoa, milan, turin};

use crate::report::KeyKind;
use crate::{Certificate, Expectations, revocation};

const ROOTS: [&[u8]; 3] = [milan::ARK, genoa::ARK, turin::ARK];
const ASKS: [&[u8]; 3] = [milan::ASK, genoa::ASK, turin::ASK];
const ASVKS: [&[u8]; 3] = [
    include_bytes!("../amd/asvk_milan.pem"),
    include_bytes!("../amd/asvk_genoa.pem"),
    include_bytes!("../amd/asvk_turin.pem"),
];
/// The serial numbers on AMD's revocation lists: Genoa's first ASK. No two products share one.
const REVOKED: [&[u8]; 1] = [&[0x02, 0x00, 0x01]];

fn built_in(files: [&[u8]; 3]) -> Vec<Certificate> {
    let parse = |file| Certificate::parse_all(file).expect("AMD's certificates are well formed");
    files.into_iter().flat_map(parse).collect()
}

pub struct Chain {
    /// The leaf, its signer and the root.
    pub names: [String; 3],
    pub is_amds: bool,
}

/// `others` are trusted for nothing.
pub fn find(
    leaf: &Certificate,
    kind: KeyKind,
    others: &[Certificate],
    expected: &Expectations,
) -> Result<Chain, String> {
    let amd_signers = built_in(match kind {
        KeyKind::Vcek => ASKS,
        KeyKind::Vlek => ASVKS,
    });
    let (amd_roots, named) = (built_in(ROOTS), &expected.roots);
    let (roots, whose) = match named.is_empty() {
        true => (
            &amd_roots,
            "any of AMD's roots; a test root counts only if --root names it",
        ),
        false => (named, "the root that --root names"),
    };

    // AMD's own copy comes first, so that the host cannot hide it behind a lookalike.
    let vouched_for = [&amd_signers[..], named].concat();
    let mut signers = vouched_for.iter().chain(others);
    let signer = signers.find(|signer| signer.signed(leaf));
    let signer =
        signer.ok_or_else(|| format!("no certificate at hand has signed {}", leaf.name()))?;
    let root = roots
        .iter()
        .find(|root| root.signed(signer) && root.signed(root));
    let root = root.ok_or_else(|| format!("{} is not signed by {whose}", signer.name()))?;

    // By its key, since AMD can issue another certificate for the same root.
    let key = |one: &Certificate| one.0.tbs_certificate.subject_public_key_info.clone();
    let is_amds = amd_roots.iter().any(|amds| key(amds) == key(root));
    if is_amds {
        check_amd_signer(signer, &vouched_for)?;
    }
    revocation::check(&expected.revocation_lists, root, signer, expected.now)?;
    let chain = [leaf, signer, root];
    (chain.iter()).try_for_each(|link| link.check_dates(expected.now))?;
    Ok(Chain {
        names: chain.map(Certificate::name),
        is_amds,
    })
}

/// AMD's signature on a signer stays good after AMD has withdrawn it, and a host would not say so.
fn check_amd_signer(signer: &Certificate, vouched_for: &[Certificate]) -> Result<(), String> {
    let (name, serial) = (signer.name(), &signer.0.tbs_certificate.serial_number);
    if REVOKED.contains(&serial.as_bytes()) {
        return Err(format!(
            "AMD has revoked {name} with serial number {serial}"
        ));
    }
    vouched_for.contains(signer).then_some(()).ok_or_else(|| {
        format!(
            "{name} with serial number {serial} is not AMD's signer for this kind of key; if AMD \
             has a new one, name AMD's whole chain with --root"
        )
    })
}

#[cfg(test)]
mod tests {
    use x509_cert::serial_number::SerialNumber;

    use super::*;

    #[test]
    fn each_built_in_signer_is_signed_by_its_root_and_not_revoked() {
        for signers in [ASKS, ASVKS].map(built_in) {
            for (root, signer) in built_in(ROOTS).iter().zip(&signers) {
                assert!(root.signed(signer), "{}", signer.name());
                assert_eq!(check_amd_signer(signer, &signers), Ok(()));
            }
        }
    }

    #[test]
    fn a_revoked_signer_is_refused_even_if_the_user_names_it() {
        let mut first = built_in(ASKS).remove(1);
        first.0.tbs_certificate.serial_number = SerialNumber::new(&[2, 0, 1]).unwrap();
        let error = check_amd_signer(&first, &[first.clone()]).unwrap_err();
        assert!(error.starts_with("AMD has revoked SEV-Genoa"), "{error}");
    }

    /// Among the signers of VLEKs, Milan's ASK is just some certificate that AMD's root once signed.
    #[test]
    fn amds_signature_alone_does_not_make_a_signer() {
        let vcek = Certificate::parse_all(include_bytes!("../tests/data/vcek_milan.der")).unwrap();
        let whole_chain = [built_in(ASKS), built_in(ROOTS)].concat();
        let under = |roots: &[Certificate]| {
            let expected = Expectations {
                digests: Vec::new(),
                nonce: crate::Nonce([0; 64]),
                minimum_tcb: None,
                mitigations: None,
                product: None,
                roots: roots.to_vec(),
                certificates: Vec::new(),
                revocation_lists: Vec::new(),
                now: std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_750_000_000),
            };
            find(&vcek[0], KeyKind::Vlek, &whole_chain, &expected).err()
        };
        for roots in [&[][..], &built_in(ROOTS)] {
            assert!(under(roots).unwrap().contains("is not AMD's signer"));
        }
        assert_eq!(under(&whole_chain), None);
    }
}
