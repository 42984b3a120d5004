//! The enclave kernel's side: it makes its calls, and keeps a secret in every page that it accepts.

use std::collections::BTreeMap;

use vmpl_abi::enclave::KernelCall;
use vmpl_abi::proxy::{BLOCK_SIZE, block};
use vmpl_snp::vmsa::{EXIT_VMGEXIT, Vmsa};
use vmpl_snp::{Gpa, PAGE_SIZE, Rights, Vmpl};
use zerocopy::IntoBytes;

use crate::machine::State;

pub const SECRETS: [u8; PAGE_SIZE as usize] = [0xec; _];
pub const ZEROS: [u8; PAGE_SIZE as usize] = [0; _];
pub const ENCLAVE_RIGHTS: Rights = Rights::READ_WRITE.union(Rights::USER_EXECUTE);
/// The status of a call that the monitor has not served.
pub const UNANSWERED: u64 = !0;

/// On one vCPU.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub vmsa: Gpa,
    pub calling_area: Gpa,
}

impl Kernel {
    /// Unless the vCPU has no VMSA at VMPL2, or that level has no calling area.
    pub fn find(state: &State, apic_id: u32) -> Option<Self> {
        let vmsa = *state.host.vmsas.get(&(apic_id, Vmpl::Two))?;
        let Vmsa { cr3, rsp, .. } = state.get(vmsa);
        let address = rsp - BLOCK_SIZE + block::CALLING_AREA.start;
        let (calling_area, _) = state.translate(Vmpl::Two, cr3, address)?;
        Some(Self { vmsa, calling_area })
    }

    /// Leaves the VMSA as it is when the level exits.
    pub fn exit(self, state: &mut State, cpl: u8, exit_code: u64) {
        let mut vmsa: Vmsa = state.get(self.vmsa);
        (vmsa.cpl, vmsa.exit_code) = (cpl, exit_code);
        state.poke(self.vmsa, vmsa.as_bytes());
    }

    /// Makes a call, which the vCPU's next step should serve.
    pub fn ask(self, state: &mut State, call: u64, start: u64, pages: u64) {
        let call = KernelCall {
            pending: 1,
            call,
            start,
            pages,
            status: UNANSWERED,
        };
        state.poke(self.calling_area, call.as_bytes());
        self.exit(state, 0, EXIT_VMGEXIT);
    }

    pub fn status(self, state: &State) -> u64 {
        let call: KernelCall = state.get(self.calling_area);
        assert_eq!(call.pending == 0, call.status != UNANSWERED);
        call.status
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    Donate,
    Lend,
    Reclaim,
    Accept,
    AcceptRing,
    Release,
}

impl Move {
    /// Takes RAX.
    pub fn of_linux(rax: u64) -> Option<Self> {
        use vmpl_abi::monitor::{CALL_DONATE, CALL_LEND, CALL_RECLAIM, PROTOCOL};
        match ((rax >> 32) as u32, rax as u32) {
            (PROTOCOL, CALL_DONATE) => Some(Self::Donate),
            (PROTOCOL, CALL_LEND) => Some(Self::Lend),
            (PROTOCOL, CALL_RECLAIM) => Some(Self::Reclaim),
            _ => None,
        }
    }

    pub fn of_kernel(call: u64) -> Option<Self> {
        use vmpl_abi::enclave::kernel_call::{ACCEPT, ACCEPT_RING, RELEASE};
        match call {
            ACCEPT => Some(Self::Accept),
            ACCEPT_RING => Some(Self::AcceptRing),
            RELEASE => Some(Self::Release),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Held {
    Donated,
    Enclave,
    Lent,
    Ring,
}

/// The pages that Linux has given away, going only by which calls have succeeded.
#[derive(Default)]
pub struct Ledger(BTreeMap<Gpa, Held>);

impl Ledger {
    /// Takes a call that has succeeded, and panics if it should not have.
    pub fn record(&mut self, state: &mut State, call: Move, start: u64, pages: u64) {
        for page in (0..pages).map(|n| Gpa(start) + n * PAGE_SIZE) {
            let before = self.0.remove(&page);
            if before == Some(Held::Donated) {
                assert!(holds(state, page, &ZEROS), "{page:?} passed with contents");
            }
            let after = match (before, call) {
                (None, Move::Donate) | (Some(Held::Enclave), Move::Release) => Held::Donated,
                (None, Move::Lend) | (Some(Held::Ring), Move::Release) => Held::Lent,
                (Some(Held::Donated), Move::Accept) => Held::Enclave,
                (Some(Held::Lent), Move::AcceptRing) => Held::Ring,
                (Some(Held::Donated | Held::Lent), Move::Reclaim) => continue,
                _ => panic!("{call:?} took {page:?}, which was {before:?}"),
            };
            if after == Held::Enclave {
                state.poke(page, &SECRETS);
            }
            self.0.insert(page, after);
        }
    }

    pub fn has(&self, page: Gpa) -> bool {
        self.0.contains_key(&page)
    }

    /// An enclave's page is open to no other level, and its secret lasts just as long as it is held.
    pub fn check(&self, state: &State) {
        let (all, none) = (Rights::all(), Rights::NONE);
        for (&page, held) in &self.0 {
            let (rights, contents) = match held {
                Held::Donated => ([none; 3], Some(&ZEROS)),
                Held::Enclave => ([none, ENCLAVE_RIGHTS, none], Some(&SECRETS)),
                Held::Lent => ([all, none, none], None),
                Held::Ring => ([all, Rights::READ_WRITE, none], None),
            };
            let entry = state.entry(page);
            assert!(
                entry.validated && !entry.vmsa && entry.rights == rights,
                "{page:?} is {held:?} and {entry:?}"
            );
            assert!(
                contents.is_none_or(|contents| holds(state, page, contents)),
                "{page:?} is {held:?}, and has other contents"
            );
        }
    }
}

pub fn holds(state: &State, page: Gpa, contents: &[u8]) -> bool {
    state.peek(page, contents.len()) == contents
}
