//! SVSM calls. Linux is hostile here: each argument is copied once, checked, and then used.

mod attestation;
mod batch;
mod core_protocol;
mod enclave;
mod lower_levels;

use vmpl_snp::{Gpa, PAGE_SIZE, PageSize, RmpError};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use core_protocol::VERSION as CORE_VERSION;
pub use lower_levels::Progress;

use crate::memory::{Claim, Owner};
use crate::{Platform, Stop, Vcpu};

/// Linux's registers. A call may change the last three.
#[derive(Clone, Copy)]
pub struct Request {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub r8: u64,
}

/// An SVSM result other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal(pub u32);

impl Refusal {
    const UNSUPPORTED_PROTOCOL: Self = Self(0x8000_0001);
    const UNSUPPORTED_CALL: Self = Self(0x8000_0002);
    const INVALID_ADDRESS: Self = Self(0x8000_0003);
    const INVALID_PARAMETER: Self = Self(0x8000_0005);
    const INVALID_REQUEST: Self = Self(0x8000_0006);
}

pub enum Failure {
    /// Linux gets a code.
    Refused(Refusal),
    /// The guest ends.
    Fatal(Stop),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<RmpError> for Failure {
    fn from(error: RmpError) -> Self {
        Self::Refused(Refusal(0x8000_1000 | error.0))
    }
}

impl From<Stop> for Failure {
    fn from(stop: Stop) -> Self {
        Self::Fatal(stop)
    }
}

/// Success may come with a new value for RCX.
type Reply = Result<Option<u64>, Failure>;

fn require(condition: bool) -> Result<(), Refusal> {
    condition.then_some(()).ok_or(Refusal::INVALID_PARAMETER)
}

fn page_argument(register: u64) -> Result<Gpa, Refusal> {
    require(Gpa(register).is_aligned(PageSize::Small)).map(|()| Gpa(register))
}

impl<'a, P: Platform> Vcpu<'a, P> {
    pub(crate) fn dispatch(&mut self, request: &mut Request) -> Result<(), Failure> {
        let call = request.rax as u32;
        let rcx = match (request.rax >> 32) as u32 {
            core_protocol::PROTOCOL => self.core_call(call, *request)?,
            attestation::PROTOCOL => return Ok(self.attestation_call(call, request)?),
            vmpl_abi::monitor::PROTOCOL => self.lower_level_call(call, *request)?,
            _ => return Err(Refusal::UNSUPPORTED_PROTOCOL.into()),
        };
        request.rcx = rcx.unwrap_or(request.rcx);
        Ok(())
    }

    pub(crate) fn read_linux<T: FromBytes + IntoBytes>(&self, from: Gpa) -> Result<T, Refusal> {
        let _claim = self.claim_linux(from, size_of::<T>() as u64)?;
        Ok(self.platform.read(from))
    }

    pub(crate) fn write_linux<T: IntoBytes + Immutable + ?Sized>(
        &self,
        to: Gpa,
        value: &T,
    ) -> Result<(), Refusal> {
        let claim = self.claim_linux(to, size_of_val(value) as u64)?;
        self.platform
            .write_bytes(&claim.region().at(to.offset()), value.as_bytes());
        Ok(())
    }

    /// Keeps bytes within one page validated and Linux's. An address with the C-bit is beyond RAM.
    fn claim_linux(&self, start: Gpa, len: u64) -> Result<Claim<'a>, Refusal> {
        require(start.offset() + len <= PAGE_SIZE)?;
        let claim = self
            .monitor
            .ram
            .pages
            .claim(start, PageSize::Small, Owner::is_linux);
        claim.ok_or(Refusal::INVALID_ADDRESS)
    }
}
