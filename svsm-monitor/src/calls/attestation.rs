//! Protocol 1 of the SVSM standard: a report for VMPL0, which Linux cannot get with its own key.

use sha2::{Digest, Sha512};
use vmpl_abi::services::{EMPTY, WithBundle};
use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE};
use zerocopy::{FromBytes, IntoBytes};

use super::{Refusal, Request, page_argument, require};
use crate::psp::{CERTIFICATES, Report};
use crate::{Platform, Vcpu};

pub const PROTOCOL: u32 = 1;
pub const VERSION: u32 = 1;

const ATTEST_SERVICES: u32 = 0;
const ATTEST_SINGLE_SERVICE: u32 = 1;

/// The first of this protocol's own results.
const NO_REPORT: Refusal = Refusal(0x8000_1000);
/// How much is copied at a time. It divides a page.
const CHUNK: usize = 512;

type Nonce = [u8; 64];

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Buffer {
    start: Gpa,
    len: u32,
    reserved: u32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Operation {
    report: Buffer,
    nonce: Buffer,
    manifest: Buffer,
    certificates: Buffer,
}

impl<P: Platform> Vcpu<'_, P> {
    pub(super) fn attestation_call(
        &self,
        call: u32,
        registers: &mut Request,
    ) -> Result<(), Refusal> {
        match call {
            ATTEST_SERVICES => self.attest(registers),
            // Only the whole manifest is attested.
            ATTEST_SINGLE_SERVICE => Err(Refusal::INVALID_PARAMETER),
            _ => Err(Refusal::UNSUPPORTED_CALL),
        }
    }

    fn attest(&self, registers: &mut Request) -> Result<(), Refusal> {
        require(registers.rcx.is_multiple_of(8))?;
        let operation: Operation = self.read_linux(Gpa(registers.rcx))?;
        // Read once: another vCPU may claim a bundle between the hash and the copy.
        let bundle = self.monitor.tenant.lock().service().map(WithBundle::new);
        let manifest = bundle
            .as_ref()
            .map_or(EMPTY.as_bytes(), IntoBytes::as_bytes);
        let data = self.report_data(operation.nonce, manifest)?;
        let manifest_room = self.check_output(operation.manifest, manifest.len() as u64)?;
        let report_room = self.check_output(operation.report, size_of::<Report>() as u64)?;
        let certificate_room = self.check_output(operation.certificates, CERTIFICATES.len())?;

        // Linux gets the sizes after a refusal too, and tries again with more room.
        registers.rcx = manifest.len() as u64;
        registers.rdx = 0;
        registers.r8 = size_of::<Report>() as u64;
        require(manifest_room >= registers.rcx && report_room >= registers.r8)?;

        // No claim on a page of Linux's is held while this waits.
        let mut channel = self.monitor.psp.lock();
        let report = channel.report(self.platform, &data, certificate_room != 0);
        let report = report.ok_or(NO_REPORT)?;
        if certificate_room != 0 {
            registers.rdx = channel.certificates_len(self.platform);
            require(certificate_room >= registers.rdx)?;
            self.copy_certificates(operation.certificates.start, registers.rdx)?;
        }
        self.write_linux(operation.manifest.start, manifest)?;
        self.write_linux(operation.report.start, &report)
    }

    /// The hash of the nonce and then the manifest. Linux picks the nonce, so with any other length a part
    /// of it could pose as the start of a manifest.
    fn report_data(&self, nonce: Buffer, manifest: &[u8]) -> Result<[u8; 64], Refusal> {
        require(nonce.reserved == 0 && nonce.len as usize == size_of::<Nonce>())?;
        let hash = Sha512::new_with_prefix(self.read_linux::<Nonce>(nonce.start)?);
        Ok(hash.chain_update(manifest).finalize().into())
    }

    /// Checks all of a buffer that could be written, which is `most` bytes, and returns its size.
    /// Each write checks again, because another vCPU can take a page away in between.
    fn check_output(&self, buffer: Buffer, most: u64) -> Result<u64, Refusal> {
        require(buffer.reserved == 0)?;
        let len = most.min(buffer.len.into());
        if len != 0 {
            let range = GpaRange::checked(page_argument(buffer.start.0)?, len);
            for page in range.ok_or(Refusal::INVALID_ADDRESS)?.pages() {
                drop(self.claim_linux(page, PAGE_SIZE)?);
            }
        }
        Ok(len)
    }

    fn copy_certificates(&self, to: Gpa, len: u64) -> Result<(), Refusal> {
        let mut chunk = [0; CHUNK];
        for offset in (0..len).step_by(CHUNK) {
            let chunk = &mut chunk[..CHUNK.min((len - offset) as usize)];
            self.platform
                .read_shared(CERTIFICATES.start() + offset, chunk);
            self.write_linux(to + offset, chunk)?;
        }
        Ok(())
    }
}
