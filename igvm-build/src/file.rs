//! Reads back the pages that an IGVM file launches.
//!
//! The `igvm` crate's reader panics on some offsets, and anybody can seal a file. This one also
//! refuses every header that [`crate::build`] does not write, so that a host and a verifier cannot
//! read one file in two ways.

use std::collections::BTreeSet;

use igvm_defs::{
    IGVM_FIXED_HEADER, IGVM_FORMAT_VERSION_1, IGVM_VHS_GUEST_POLICY, IGVM_VHS_PAGE_DATA,
    IGVM_VHS_PARAMETER_AREA, IGVM_VHS_PARAMETER_INSERT, IGVM_VHS_SUPPORTED_PLATFORM,
    IGVM_VHS_VARIABLE_HEADER, IGVM_VHS_VP_CONTEXT, IgvmPageDataType, IgvmPlatformType,
    IgvmVariableHeaderType as Type,
};
use vmpl_snp::{Gpa, PAGE_SIZE, PageSize};
use zerocopy::FromBytes;

/// The bit that stands for our only platform in each header.
pub const SNP: u32 = 1;

pub type Bytes = [u8; PAGE_SIZE as usize];

/// The page types of SNP_LAUNCH_UPDATE, with their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageKind {
    Normal = 1,
    Vmsa = 2,
    Unmeasured = 4,
    Secrets = 5,
    Cpuid = 6,
}

#[derive(Clone, Copy)]
pub struct Page<'a> {
    pub gpa: Gpa,
    pub kind: PageKind,
    /// `None` for the kinds whose contents are not measured.
    pub bytes: Option<&'a Bytes>,
}

#[derive(Default)]
pub struct Launch<'a> {
    pub guest_policy: Option<u64>,
    /// In the order in which QEMU has them measured. No address comes twice.
    pub pages: Vec<Page<'a>>,
    /// The same pages, as the file lists them.
    pub listed: Vec<Page<'a>>,
    /// The parameter area that is declared and not yet inserted.
    area: Option<u32>,
    /// The indices of all areas so far.
    areas: BTreeSet<u32>,
    /// How many of the last `pages` QEMU still holds back, to pass them to KVM together.
    held: usize,
    /// What the next header must be to join them: an address, a kind, and whether it has data.
    continuation: Option<(Gpa, PageKind, bool)>,
}

impl<'a> Launch<'a> {
    pub fn read(file: &'a [u8]) -> Option<Self> {
        let (fixed, _) = IGVM_FIXED_HEADER::read_from_prefix(file).ok()?;
        require(fixed.format_version == IGVM_FORMAT_VERSION_1)?;
        let mut headers = file
            .get(fixed.variable_header_offset as usize..)?
            .get(..fixed.variable_header_size as usize)?;
        let mut launch = Self::default();
        while !headers.is_empty() {
            let (header, rest) = IGVM_VHS_VARIABLE_HEADER::read_from_prefix(headers).ok()?;
            let length = header.length as usize;
            launch.add(header.typ, rest.get(..length)?, file)?;
            headers = rest.get(length.next_multiple_of(8)..)?;
        }
        let addresses = BTreeSet::from_iter(launch.pages.iter().map(|page| page.gpa));
        (addresses.len() == launch.pages.len()).then_some(launch)
    }

    /// The measured contents of the page at `gpa`.
    pub fn bytes(&self, gpa: Gpa) -> Option<&'a Bytes> {
        self.pages.iter().find(|page| page.gpa == gpa)?.bytes
    }

    fn add(&mut self, header: Type, body: &[u8], file: &'a [u8]) -> Option<()> {
        let continuation = self.continuation.take();
        match header {
            Type::IGVM_VHT_SUPPORTED_PLATFORM => {
                let platform: IGVM_VHS_SUPPORTED_PLATFORM = parse(body)?;
                require(platform.compatibility_mask == SNP)?;
                require(platform.platform_type == IgvmPlatformType::SEV_SNP)
            }
            Type::IGVM_VHT_GUEST_POLICY => {
                let policy: IGVM_VHS_GUEST_POLICY = parse(body)?;
                require(policy.compatibility_mask == SNP)?;
                require(self.guest_policy.replace(policy.policy).is_none())
            }
            Type::IGVM_VHT_PARAMETER_AREA => {
                let area: IGVM_VHS_PARAMETER_AREA = parse(body)?;
                require(area.number_of_bytes == PAGE_SIZE)?;
                require(self.areas.insert(area.parameter_area_index))?;
                require(self.area.replace(area.parameter_area_index).is_none())
            }
            Type::IGVM_VHT_MEMORY_MAP => Some(()),
            Type::IGVM_VHT_PARAMETER_INSERT => {
                let area: IGVM_VHS_PARAMETER_INSERT = parse(body)?;
                require(area.compatibility_mask == SNP)?;
                // QEMU passes over an area that was never declared.
                require(self.area.take() == Some(area.parameter_area_index))?;
                self.push(area.gpa, PageKind::Unmeasured, None)?;
                // It does not wait for the pages that are held back.
                let first_held = self.pages.len() - 1 - self.held;
                self.pages[first_held..].rotate_right(1);
                Some(())
            }
            Type::IGVM_VHT_PAGE_DATA => {
                let page: IGVM_VHS_PAGE_DATA = parse(body)?;
                require(page.compatibility_mask == SNP && u32::from(page.flags) == 0)?;
                let (kind, bytes) = match page.data_type {
                    IgvmPageDataType::NORMAL => {
                        (PageKind::Normal, Some(data(file, page.file_offset)?))
                    }
                    IgvmPageDataType::SECRETS => (PageKind::Secrets, None),
                    IgvmPageDataType::CPUID_DATA => (PageKind::Cpuid, None),
                    _ => return None,
                };
                self.push(page.gpa, kind, bytes)?;
                let (gpa, has_data) = (Gpa(page.gpa), page.file_offset != 0);
                let continues = continuation == Some((gpa, kind, has_data));
                self.held = if continues { self.held + 1 } else { 1 };
                self.continuation = Some((gpa + PAGE_SIZE, kind, has_data));
                Some(())
            }
            Type::IGVM_VHT_VP_CONTEXT => {
                let vmsa: IGVM_VHS_VP_CONTEXT = parse(body)?;
                require(vmsa.compatibility_mask == SNP && vmsa.vp_index == 0)?;
                let bytes = data(file, vmsa.file_offset)?;
                self.push(vmsa.gpa.get(), PageKind::Vmsa, Some(bytes))
            }
            _ => None,
        }
    }

    fn push(&mut self, gpa: u64, kind: PageKind, bytes: Option<&'a Bytes>) -> Option<()> {
        let gpa = Gpa(gpa);
        require(gpa.is_aligned(PageSize::Small) && gpa.0 < 1 << 52)?;
        // KVM measures the VMSA last, wherever the file has it.
        require(self.pages.last().is_none_or(|p| p.kind != PageKind::Vmsa))?;
        self.pages.push(Page { gpa, kind, bytes });
        self.listed.push(Page { gpa, kind, bytes });
        Some(())
    }
}

/// A page without data is measured as a normal page of zeros.
fn data(file: &[u8], offset: u32) -> Option<&Bytes> {
    match offset {
        0 => Some(&[0; PAGE_SIZE as usize]),
        _ => file.get(offset as usize..)?.first_chunk(),
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Option<T> {
    T::read_from_bytes(body).ok()
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
