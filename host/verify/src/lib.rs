//! The checks that decide whether to believe attestation evidence.
//!
//! All of the evidence is hostile. The `rsa` and `p384` crates verify the signatures, and the `sev`
//! crate holds AMD's roots. Errors are sentences for the user, and may quote the evidence.

#![forbid(unsafe_code)]

mod bundle;
mod certificates;
mod chain;
mod floor;
mod report;
mod revocation;
mod tcb;
mod verify;

pub use vmpl_abi::enclave::Service;
pub use vmpl_evidence::{Evidence, Nonce};

pub use bundle::{ExpectedBundle, Origin};
pub use certificates::Certificate;
pub use revocation::RevocationList;
pub use tcb::Tcb;
pub use verify::{Check, Expectations, Finding, Verdict, examine, verify};
