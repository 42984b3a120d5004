//! The launch digest that the security processor computes for an image.

use sha2::{Digest, Sha384};
use svsm_monitor::launch::Parameters;
use svsm_monitor::layout;
use vmpl_evidence::LaunchDigest;
use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE};
use zerocopy::{Immutable, IntoBytes};

use crate::file::{Page, PageKind};
use crate::{ImageError, Init, image};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Measurement {
    /// Under QEMU.
    pub digest: LaunchDigest,
    /// Under a host that loads the pages in the file's order, if that differs. Both digests stand for
    /// the same memory.
    pub digest_as_listed: Option<LaunchDigest>,
    /// Whose init the builder found in the initrd. An image in format 2 does not say.
    pub init: Option<Init>,
    /// What the image asks for. It is not in the digest, and a report has the one that the host used.
    pub guest_policy: u64,
    /// All that goes into the digest, in that order.
    pub regions: Vec<Region>,
}

/// Adjacent pages with one purpose.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub name: &'static str,
    pub range: GpaRange,
    pub kind: PageKind,
    /// Of all its pages. `None` where only their addresses and kind are measured.
    pub sha384: Option<[u8; 48]>,
}

/// Checks `file` as [`crate::inspect`] does, and measures it.
pub fn measure(file: &[u8]) -> Result<Measurement, ImageError> {
    let (launch, parameters) = image::open(file)?;
    let name = |page: &Page| purpose(page, &parameters);
    let runs = launch
        .pages
        .chunk_by(|a, b| (a.gpa + PAGE_SIZE, a.kind, name(a)) == (b.gpa, b.kind, name(b)));
    let regions = runs.map(|run| {
        let first = run[0];
        let hash = |_| {
            let pages = run.iter().filter_map(|page| page.bytes);
            pages.fold(Sha384::new(), Sha384::chain_update).finalize()
        };
        Region {
            name: name(&first),
            range: GpaRange::between(first.gpa, first.gpa + run.len() as u64 * PAGE_SIZE),
            kind: first.kind,
            sha384: first.bytes.map(hash).map(Into::into),
        }
    });
    let [digest, as_listed] = [&launch.pages, &launch.listed].map(|pages| digest(pages));
    Ok(Measurement {
        digest,
        digest_as_listed: (as_listed != digest).then_some(as_listed),
        init: Init::from_number(parameters.init),
        guest_policy: launch.guest_policy.ok_or(ImageError::Damaged)?,
        regions: regions.collect(),
    })
}

fn purpose(page: &Page, parameters: &Parameters) -> &'static str {
    let one = |gpa: Gpa| GpaRange::between(gpa, gpa + PAGE_SIZE);
    let places = [
        (one(layout::PARAMETERS), "parameters"),
        (one(layout::MEMORY_MAP), "memory map"),
        (one(layout::SECRETS), "secrets"),
        (one(layout::CPUID), "CPUID"),
        (layout::PAGE_TABLES, "page tables"),
        (layout::STACK, "stack"),
        (layout::PROGRAM, "monitor"),
        (parameters.proxy_text(), "proxy"),
        (parameters.proxy_rodata(), "proxy"),
        (parameters.acpi(), "ACPI tables"),
        (parameters.policy(), "policy"),
        (parameters.enclave_text(), "enclave kernel"),
        (parameters.enclave_rodata(), "enclave kernel"),
    ];
    match places.iter().find(|(range, _)| range.contains(page.gpa)) {
        _ if page.kind == PageKind::Vmsa => "VMSA",
        Some((_, name)) => name,
        None => "unknown",
    }
}

/// PAGE_INFO in the firmware's ABI.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct PageInfo {
    digest_so_far: [u8; 48],
    contents: [u8; 48],
    length: u16,
    kind: u8,
    /// The flag for a migration image, and the rights of the lower levels. KVM sets none.
    unused: [u8; 5],
    gpa: Gpa,
}

fn digest(pages: &[Page]) -> LaunchDigest {
    LaunchDigest(pages.iter().fold([0; 48], |digest_so_far, page| {
        let info = PageInfo {
            digest_so_far,
            contents: page.bytes.map_or([0; 48], |it| Sha384::digest(it).into()),
            length: size_of::<PageInfo>() as u16,
            kind: page.kind as u8,
            unused: [0; 5],
            gpa: page.gpa,
        };
        Sha384::digest(info.as_bytes()).into()
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_vector_is_reproduced() {
        let page = Page {
            gpa: Gpa(0xffff_f000),
            kind: PageKind::Normal,
            bytes: Some(include_bytes!("../tests/data/ovmf_AmdSev_suffix.bin")),
        };
        assert_eq!(
            digest(&[page]).to_string(),
            "086e2e9149ebf45abdc3445fba5b2da8270bdbb04094d7a2\
             c37faaa4b24af3aa16aff8c374c2a55c467a50da6d466b74"
        );
    }
}
