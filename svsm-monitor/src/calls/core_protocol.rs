//! Protocol 0 of the SVSM standard.

use core::mem::offset_of;

use vmpl_abi::LowerLevel;
use vmpl_snp::vmsa::{EFER_SVME, Vmsa};
use vmpl_snp::{Gpa, PAGE_SIZE, PageSize, Rights, RmpError, Vmpl};

use super::batch::{Batch, Header};
use super::{Failure, Refusal, Reply, Request, attestation, page_argument, require};
use crate::launch::LINUX_FEATURES;
use crate::memory::{ClaimError, Owner, Region};
use crate::ram::must;
use crate::vcpu::{LinuxVcpu, set_runnable};
use crate::{Platform, Vcpu, levels};

pub const PROTOCOL: u32 = 0;
pub const VERSION: u32 = 1;

const REMAP_CA: u32 = 0;
const PVALIDATE: u32 = 1;
const CREATE_VCPU: u32 = 2;
const DELETE_VCPU: u32 = 3;
const QUERY_PROTOCOL: u32 = 6;
const CONFIGURE_VTOM: u32 = 7;

// The low bits of a PVALIDATE entry.
const LARGE: u64 = 1 << 0;
const VALIDATE: u64 = 1 << 2;
const IGNORE_UNCHANGED: u64 = 1 << 3;

impl<'a, P: Platform> Vcpu<'a, P> {
    pub(super) fn core_call(&self, call: u32, request: Request) -> Reply {
        let Request { rcx, rdx, r8, .. } = request;
        match call {
            REMAP_CA => self.remap_calling_area(page_argument(rcx)?),
            PVALIDATE => self.pvalidate(Gpa(rcx)),
            CREATE_VCPU => self.create_vcpu(page_argument(rcx)?, page_argument(rdx)?, r8 as u32),
            DELETE_VCPU => self.delete_vcpu(page_argument(rcx)?),
            QUERY_PROTOCOL => Ok(Some(query_protocol((rcx >> 32) as u32, rcx as u32))),
            // Bit 0 asks whether vTOM can be configured. It cannot.
            CONFIGURE_VTOM if rcx & 1 != 0 => Ok(Some(0)),
            CONFIGURE_VTOM => Err(Refusal::INVALID_REQUEST.into()),
            // This covers DEPOSIT_MEM and WITHDRAW_MEM: the boot takes all the memory we need.
            _ => Err(Refusal::UNSUPPORTED_CALL.into()),
        }
    }

    fn remap_calling_area(&self, calling_area: Gpa) -> Reply {
        self.write_linux(calling_area, &0u8)?;
        if let Some(linux) = &mut *self.own_slot().linux.lock() {
            linux.calling_area = calling_area;
        }
        Ok(None)
    }

    fn pvalidate(&self, list: Gpa) -> Reply {
        require(list.0.is_multiple_of(8))?;
        // Linux never writes the reserved bytes of the header, so they can hold anything.
        let header: Header = self.read_linux(list)?;
        require(header.has_work())?;
        self.run_list(list, header, false, |batch, entry| {
            self.pvalidate_entry(batch, entry)
        })
    }

    fn pvalidate_entry(&self, batch: &mut Batch<'a, P>, entry: u64) -> Result<(), Failure> {
        let page = Gpa(entry).align_down(PageSize::Small);
        let size = if entry & LARGE == 0 {
            PageSize::Small
        } else {
            PageSize::Large
        };
        let validate = entry & VALIDATE != 0;
        require((entry % PAGE_SIZE) & !(LARGE | VALIDATE | IGNORE_UNCHANGED) == 0)?;
        require(page.is_aligned(size))?;
        let claim = batch.claim(page, size, |owner| {
            owner.is_linux() || owner == Owner::Unvalidated
        })?;

        // The table answers for a page that is in that state already. If the host has put another
        // frame there, PVALIDATE would succeed, and the host could then swap the two at will.
        let unchanged = |owner: Owner| owner.is_linux() == validate;
        if claim.owners().all(unchanged) {
            let ignore = entry & IGNORE_UNCHANGED != 0;
            return ignore.then_some(()).ok_or(RmpError::UNCHANGED.into());
        }
        if claim.owners().any(unchanged) {
            return Err(RmpError::SIZE_MISMATCH.into());
        }

        let page = &claim.region();
        if validate {
            self.monitor
                .ram
                .give_to_linux(self.platform, page, size)??;
            claim.set(Owner::LINUX);
            return Ok(());
        }
        // The first step finds out whether the size is right, before anything has changed.
        self.platform
            .set_rights(page, size, Vmpl::Three, Rights::NONE)?;
        self.finish_rescinding(page, size)?;
        claim.set(Owner::Unvalidated);
        batch.release_after_flush(claim);
        Ok(())
    }

    fn finish_rescinding(&self, page: &Region, size: PageSize) -> Result<(), Failure> {
        let result = self
            .revoke_all(page, size)
            .and_then(|()| self.platform.pvalidate(page, size, false));
        if size == PageSize::Large && result == Err(RmpError::SIZE_MISMATCH) {
            // The host has split the page in the meantime.
            return page
                .pages()
                .try_for_each(|part| self.finish_rescinding(&part, PageSize::Small));
        }
        Ok(must(page, result)?)
    }

    /// From the top down: a level that still had a right could pass it to one already cleared.
    pub(super) fn revoke_all(&self, page: &Region, size: PageSize) -> Result<(), RmpError> {
        [Vmpl::One, Vmpl::Two, Vmpl::Three]
            .into_iter()
            .try_for_each(|level| self.platform.set_rights(page, size, level, Rights::NONE))
    }

    fn create_vcpu(&self, vmsa: Gpa, calling_area: Gpa, apic_id: u32) -> Reply {
        // An erratum forbids a VMSA at the start of a large page.
        require(!vmsa.is_aligned(PageSize::Large) && vmsa != calling_area)?;
        let slot = self
            .monitor
            .slots
            .iter()
            .find(|slot| slot.apic_id == apic_id);
        let slot = slot.ok_or(Refusal::INVALID_PARAMETER)?;
        self.read_linux::<u8>(calling_area)?;
        let claim = self.claim_linux(vmsa, PAGE_SIZE)?;

        let page = &claim.region();
        // Until nobody else can write the page, checking it would prove nothing.
        must(page, self.revoke_all(page, PageSize::Small))?;
        self.platform.flush();
        if !self.is_linux_vmsa(vmsa) {
            let lower =
                LowerLevel::ALL.map(|level| (levels::vmpl(level), claim.grants().of(level)));
            for (level, rights) in lower.into_iter().chain([(Vmpl::One, Rights::all())]) {
                must(
                    page,
                    self.platform
                        .set_rights(page, PageSize::Small, level, rights),
                )?;
            }
            return Err(Refusal::INVALID_PARAMETER.into());
        }

        // Linux reads the features back when it tells the host.
        must(page, self.platform.make_vmsa(page, Rights::READ))?;
        claim.set(Owner::Vmsa);
        *slot.linux.lock() = Some(LinuxVcpu { vmsa, calling_area });
        Ok(None)
    }

    /// A VMSA at VMPL0 would be the monitor, and one at a lower level would be the proxy.
    fn is_linux_vmsa(&self, vmsa: Gpa) -> bool {
        let field = |offset: usize| vmsa + offset as u64;
        self.platform.read::<u8>(field(offset_of!(Vmsa, vmpl))) == Vmpl::One as u8
            && self.platform.read::<u64>(field(offset_of!(Vmsa, efer))) & EFER_SVME != 0
            && self
                .platform
                .read::<u64>(field(offset_of!(Vmsa, sev_features)))
                == LINUX_FEATURES
    }

    fn delete_vcpu(&self, vmsa: Gpa) -> Reply {
        let pages = &self.monitor.ram.pages;
        let claim = match pages.try_claim(vmsa, PageSize::Small, |owner| owner == Owner::Vmsa) {
            Ok(claim) => claim,
            Err(ClaimError::WrongOwner) => return Err(Refusal::INVALID_PARAMETER.into()),
            // Its vCPU is in a call, perhaps this one.
            Err(ClaimError::Busy) => return Err(RmpError::IN_USE.into()),
        };

        let page = &claim.region();
        // The write waits for the VMSA to stop running, and the host cannot start it again.
        set_runnable(self.platform, page, false);
        if let Err(error) =
            self.platform
                .set_rights(page, PageSize::Small, Vmpl::One, Rights::all())
        {
            set_runnable(self.platform, page, true);
            return Err(error.into());
        }
        for slot in &self.monitor.slots {
            slot.linux.lock().take_if(|linux| linux.vmsa == vmsa);
        }
        claim.set(Owner::LINUX);
        Ok(None)
    }
}

/// The highest and the lowest version that we serve, if `version` is between them.
fn query_protocol(protocol: u32, version: u32) -> u64 {
    match (protocol, version) {
        (PROTOCOL, VERSION)
        | (attestation::PROTOCOL, attestation::VERSION)
        | (vmpl_abi::monitor::PROTOCOL, vmpl_abi::monitor::PROTOCOL_VERSION) => {
            u64::from(version) << 32 | u64::from(version)
        }
        _ => 0,
    }
}
