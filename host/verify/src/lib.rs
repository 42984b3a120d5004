//! Attestation evidence: its file format, and the checks that decide whether to believe it.
//!
//! All of the evidence is hostile. The `rsa` and `p384` crates verify the signatures, and the `sev`
//! crate holds AMD's roots. Errors are sentences for the user, and may quote the evidence.

#![forbid(unsafe_code)]

mod certificates;
mod chain;
mod evidence;
mod floor;
mod report;
mod revocation;
mod tcb;
mod verify;

pub use certificates::Certificate;
pub use evidence::{Evidence, Nonce};
pub use revocation::RevocationList;
pub use tcb::Tcb;
pub use verify::{Check, Expectations, Finding, verify};

/// Takes UTF-8, or whatever a byte order mark says.
fn text(file: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode(file).0
}
