//! The monitor's decisions, run on a fake machine and seen from the host's and from Linux's side.

mod attestation;
mod boot;
mod core_protocol;
mod enclave;
mod enclave_kernel;
mod guest;
mod host;
mod lower_levels;
mod machine;
mod psp;
mod races;
mod random_calls;
mod tenant;
