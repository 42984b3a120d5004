//! Moves pages between Linux and the enclave kernel, as [`vmpl_abi::enclave`] draws it.
//!
//! Neither can take a page from the other, and none passes with its contents. A right that Linux has
//! stripped from VMPL2 is never restored: the stall would tell it that the page is in use.

use core::mem::offset_of;

use vmpl_abi::enclave::{KernelCall, RUN_PAGES, SERVICE_OFFSET, kernel_call};
use vmpl_snp::vmsa::{EXIT_VMGEXIT, Vmsa};
use vmpl_snp::{Gpa, PageSize, Rights, Vmpl};

use super::lower_levels::Progress;
use super::{Failure, Refusal, Reply, page_argument, require};
use crate::memory::{Claim, Owner, Region};
use crate::ram::must;
use crate::tenant::Tenant;
use crate::{Platform, Stop, Vcpu};

/// Never supervisor execute: no page of a program can run at CPL0.
const ENCLAVE_RIGHTS: Rights = Rights::READ_WRITE.union(Rights::USER_EXECUTE);

impl<'a, P: Platform> Vcpu<'a, P> {
    pub(super) fn donate(&self, start: u64, pages: u64) -> Reply {
        let claim = self.claim_run(start, pages, Owner::is_linux)?;
        self.close(&claim)?;
        Ok(None)
    }

    pub(super) fn lend(&self, start: u64, pages: u64) -> Reply {
        // With no grants, since the table has no room for them from here on.
        self.claim_run(start, pages, |it| it == Owner::LINUX)?
            .set(Owner::Lent);
        Ok(None)
    }

    pub(super) fn reclaim(&self, start: u64, pages: u64) -> Reply {
        let claim = self.claim_run(start, pages, |it| {
            matches!(it, Owner::Donated | Owner::Lent)
        })?;
        self.set_all(&claim.region(), Vmpl::One, Rights::all())?;
        claim.set(Owner::LINUX);
        Ok(None)
    }

    /// Serves the enclave kernel's call, if it has made one on this vCPU. Returns whether it had.
    pub(crate) fn serve_enclave_kernel(&self) -> Result<bool, Stop> {
        let (Some((area, vmsa)), Progress::Started) = (
            self.monitor.levels.enclave_caller(self.slot),
            self.progress[0],
        ) else {
            return Ok(false);
        };
        // The host can enter VMPL0 whenever it likes, and a program can run VMGEXIT.
        if self.platform.read::<u64>(area.start()) != 1
            || self
                .platform
                .read::<u8>(vmsa + offset_of!(Vmsa, cpl) as u64)
                != 0
            || self
                .platform
                .read::<u64>(vmsa + offset_of!(Vmsa, exit_code) as u64)
                != EXIT_VMGEXIT
        {
            return Ok(false);
        }
        // Only now, since the kernel sets `pending` last.
        let status = match self.enclave_kernel_call(area.start()) {
            Ok(()) => 0,
            Err(Failure::Refused(refusal)) => u64::from(refusal.0),
            Err(Failure::Fatal(stop)) => return Err(stop),
        };
        self.platform
            .write(&area.at(offset_of!(KernelCall, status) as u64), &status);
        self.platform.write(area, &0u64);
        Ok(true)
    }

    fn enclave_kernel_call(&self, area: Gpa) -> Result<(), Failure> {
        let KernelCall {
            call, start, pages, ..
        } = self.platform.read(area);
        let admit = |next| match self.monitor.tenant.lock().admit(next) {
            true => Ok(()),
            false => Err(Refusal::INVALID_REQUEST.into()),
        };
        let accept = |from, to, rights| {
            let claim = self.claim_run(start, pages, |it| it == from)?;
            self.set_all(&claim.region(), Vmpl::Two, rights)?;
            claim.set(to);
            Ok(())
        };
        match call {
            kernel_call::ACCEPT => accept(Owner::Donated, Owner::Enclave, ENCLAVE_RIGHTS),
            kernel_call::ACCEPT_RING => accept(Owner::Lent, Owner::Ring, Rights::READ_WRITE),
            kernel_call::RELEASE => match self.claim_run(start, pages, |it| it == Owner::Enclave) {
                Ok(claim) => Ok(self.close(&claim)?),
                Err(_) => {
                    Ok(self.release_ring(&self.claim_run(start, pages, |it| it == Owner::Ring)?)?)
                }
            },
            kernel_call::FLUSH => {
                self.platform.flush();
                Ok(())
            }
            kernel_call::CLAIM_PLAIN => admit(Tenant::Plain),
            kernel_call::CLAIM_BUNDLE => {
                admit(Tenant::Bundle(self.platform.read(area + SERVICE_OFFSET)))
            }
            _ => Err(Refusal::UNSUPPORTED_CALL.into()),
        }
    }

    fn claim_run(
        &self,
        start: u64,
        pages: u64,
        wanted: impl Fn(Owner) -> bool,
    ) -> Result<Claim<'a>, Refusal> {
        self.monitor
            .levels
            .has_enclave_kernel()
            .then_some(())
            .ok_or(Refusal::UNSUPPORTED_CALL)?;
        require((1..=RUN_PAGES).contains(&pages))?;
        let start: Gpa = page_argument(start)?;
        self.monitor
            .ram
            .pages
            .claim_run(start, pages, wanted)
            .ok_or(Refusal::INVALID_ADDRESS)
    }

    /// Takes the pages from every level. They are zeroed only once no TLB lets anyone write them again.
    fn close(&self, claim: &Claim) -> Result<(), Stop> {
        let run = claim.region();
        run.pages()
            .try_for_each(|page| must(&page, self.revoke_all(&page, PageSize::Small)))?;
        self.platform.flush();
        run.pages()
            .for_each(|page| self.platform.zero(&page, PageSize::Small));
        claim.set(Owner::Donated);
        Ok(())
    }

    fn release_ring(&self, claim: &Claim) -> Result<(), Stop> {
        [Vmpl::Two, Vmpl::Three]
            .into_iter()
            .try_for_each(|level| self.set_all(&claim.region(), level, Rights::NONE))?;
        self.platform.flush();
        claim.set(Owner::Lent);
        Ok(())
    }

    fn set_all(&self, run: &Region, level: Vmpl, rights: Rights) -> Result<(), Stop> {
        run.pages().try_for_each(|page| {
            must(
                &page,
                self.platform
                    .set_rights(&page, PageSize::Small, level, rights),
            )
        })
    }
}
