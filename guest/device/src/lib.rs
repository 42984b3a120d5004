//! The user-space side of `/dev/vmpl`: what the supervisor and `libvmpl.so` share.

mod device;
mod error;
mod guards;
pub mod handover;
mod restrictions;

pub use device::{Device, Sandbox, Settings, in_snp_guest};
pub use error::Error;
pub use guards::mount_table::mount_points;
pub use restrictions::{FileAccess, Grant, Ports, Restrictions};
