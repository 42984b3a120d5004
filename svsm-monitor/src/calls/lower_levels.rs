//! Our own protocol, as [`vmpl_abi::monitor`] defines it.
//!
//! Linux decides what a lower level may have, but only of its own pages, and never with supervisor
//! execute. So the measured proxy is the only code that runs at CPL0 there.

use vmpl_abi::LowerLevel;
use vmpl_abi::monitor::{
    CALL_CREATE_LEVEL, CALL_DONATE, CALL_LEND, CALL_QUERY, CALL_RECLAIM, CALL_SET_RIGHTS,
    CALL_START_VCPU, FEATURE_ENCLAVES, FEATURE_EXECUTE_ONLY, LIST_FLUSH, RIGHT_EXECUTE, RIGHT_READ,
    RIGHT_WRITE,
};
use vmpl_snp::{Gpa, PAGE_SIZE, PageSize, Rights, RmpError};

use super::batch::Header;
use super::{Refusal, Reply, Request, page_argument, require};
use crate::launch::RESTRICTED_FEATURES;
use crate::levels::vmpl;
use crate::memory::{Claim, Owner};
use crate::ram::must;
use crate::{Platform, Vcpu};

const _: () = {
    assert!(RIGHT_READ == Rights::READ.bits() as u64);
    assert!(RIGHT_WRITE == Rights::WRITE.bits() as u64);
    assert!(RIGHT_EXECUTE == Rights::USER_EXECUTE.bits() as u64);
};

/// How far one vCPU has got with one lower level.
#[derive(Clone, Copy)]
pub enum Progress {
    Absent,
    /// The VMSA is made, and the host has not accepted it yet.
    Made(Gpa),
    Started,
}

fn level_argument(register: u64) -> Result<LowerLevel, Refusal> {
    LowerLevel::new(register).ok_or(Refusal::INVALID_PARAMETER)
}

impl<P: Platform> Vcpu<'_, P> {
    pub(super) fn lower_level_call(&mut self, call: u32, request: Request) -> Reply {
        let Request { rcx, rdx, .. } = request;
        match call {
            CALL_QUERY => {
                let levels = &self.monitor.levels;
                let execute_only = u64::from(levels.execute_only) * FEATURE_EXECUTE_ONLY;
                Ok(Some(
                    execute_only | (u64::from(levels.has_enclave_kernel()) * FEATURE_ENCLAVES),
                ))
            }
            CALL_CREATE_LEVEL => self.create_level(level_argument(rcx)?, page_argument(rdx)?),
            CALL_START_VCPU => {
                let tsc_aux = rdx.try_into().map_err(|_| Refusal::INVALID_PARAMETER)?;
                self.start_vcpu(self.existing_level(rcx)?, tsc_aux)
            }
            CALL_SET_RIGHTS => self.set_rights(page_argument(rcx)?),
            CALL_DONATE => self.donate(rcx, rdx),
            CALL_LEND => self.lend(rcx, rdx),
            CALL_RECLAIM => self.reclaim(rcx, rdx),
            _ => Err(Refusal::UNSUPPORTED_CALL.into()),
        }
    }

    fn existing_level(&self, number: u64) -> Result<LowerLevel, Refusal> {
        let level = level_argument(number)?;
        self.monitor
            .levels
            .exists(level)
            .then_some(level)
            .ok_or(Refusal::INVALID_REQUEST)
    }

    fn create_level(&self, level: LowerLevel, window: Gpa) -> Reply {
        let claim = self.claim_linux(window, PAGE_SIZE)?;
        let is_ring = !self.monitor.levels.runs_proxy(level);
        require(!is_ring || claim.owners().eq([Owner::LINUX]))?;
        let table = self.monitor.levels.create(self.platform, level, window)?;
        let table = table.ok_or(Refusal::INVALID_REQUEST)?;
        must(
            &claim.region(),
            self.grant(&claim, level, Rights::READ_WRITE),
        )?;
        if is_ring {
            claim.set(Owner::Mailboxes);
        }
        Ok(Some(table.0))
    }

    fn start_vcpu(&mut self, level: LowerLevel, tsc_aux: u32) -> Reply {
        let apic_id = self.own_slot().apic_id;
        let progress = &mut self.progress[level.index()];
        if let Progress::Absent = progress {
            let levels = &self.monitor.levels;
            *progress =
                Progress::Made(levels.make_vmsa(self.platform, level, self.slot, tsc_aux)?);
        }
        if let Progress::Made(vmsa) = *progress {
            // Linux can live without lower levels, so a host that has none does not end the guest.
            let created = self
                .platform
                .create_ap(apic_id, vmpl(level), vmsa, RESTRICTED_FEATURES);
            created.map_err(|_| Refusal::INVALID_REQUEST)?;
            *progress = Progress::Started;
        }
        Ok(Some(self.slot as u64))
    }

    fn set_rights(&self, list: Gpa) -> Reply {
        let header: Header = self.read_linux(list)?;
        let [level, flags, reserved @ ..] = header.rest;
        let flush = flags == LIST_FLUSH;
        require((flags == 0 || flush) && reserved == [0; 2])?;
        // A caller that forgot to reset `next` must not believe that it has revoked anything.
        require(header.has_work() || (flush && header.count == 0 && header.next == 0))?;
        let level = self.existing_level(level.into())?;
        require(self.monitor.levels.runs_proxy(level))?;

        self.run_list(list, header, flush, |batch, entry| {
            let page = Gpa(entry).align_down(PageSize::Small);
            let rights = self.requested_rights(entry % PAGE_SIZE)?;
            let claim = batch.claim(page, PageSize::Small, Owner::is_linux)?;
            let before = claim.grants().of(level);
            self.grant(&claim, level, rights)?;
            if !rights.contains(before) {
                // VMPL2 can run RMPADJUST, and may have passed the right on.
                if level == LowerLevel::Two {
                    let below = LowerLevel::Three;
                    must(
                        &claim.region(),
                        self.grant(&claim, below, claim.grants().of(below)),
                    )?;
                }
                batch.release_after_flush(claim);
            }
            Ok(())
        })
    }

    fn requested_rights(&self, bits: u64) -> Result<Rights, Refusal> {
        require(match bits {
            0 => true,
            RIGHT_EXECUTE => self.monitor.levels.execute_only,
            _ => bits & !(RIGHT_WRITE | RIGHT_EXECUTE) == RIGHT_READ,
        })?;
        Ok(Rights::from_bits_truncate(bits as u8))
    }

    fn grant(&self, claim: &Claim, level: LowerLevel, rights: Rights) -> Result<(), RmpError> {
        self.platform
            .set_rights(&claim.region(), PageSize::Small, vmpl(level), rights)?;
        claim.set(Owner::Linux(claim.grants().with(level, rights)));
        Ok(())
    }
}
