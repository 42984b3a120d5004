//! `vmpl run --enclave`, and bundles.
//!
//! The supervisor's child becomes the enclave's server, in place of the program. It is in the sandbox as
//! far as files, ports and limits go, and passes the kernel's reports on over a socket.

mod bundle;
mod reports;
mod server;

use vmpl_error::Error;
use vmpl_policy::{ExecuteOnly, Policy};

pub use bundle::Bundle;
pub use reports::{Informant, Milestone, Reports};
pub use server::{Enclave, conclude, name_program, streams};

/// Refuses what an enclave cannot give. `chosen` is the option that overrides the policy.
pub fn check_code(policy: &Policy, chosen: Option<ExecuteOnly>) -> Result<(), Error> {
    let asks = |it: &Policy| it.code.is_named && it.code.execute_only != ExecuteOnly::Off;
    let who = match chosen {
        Some(ExecuteOnly::Auto | ExecuteOnly::Strict) => "--execute-only asks for".to_owned(),
        _ if policy.image().is_some_and(asks) => "the image's policy asks for".to_owned(),
        None if asks(policy) => format!(
            "{} asks for; set execute_only = \"off\", or leave it out",
            policy.name()
        ),
        _ => return Ok(()),
    };
    Err(Error::new(
        libc::EOPNOTSUPP,
        format!("an enclave has no execute-only code, which {who}"),
    ))
}
