//! Builds bundles, and reads them back.

#![forbid(unsafe_code)]

mod build;
mod contents;
pub mod learn;
mod read;
mod review;
mod rules;

use std::path::Path;

pub use build::{Built, build};
pub use read::read_head;
pub use review::Review;

/// For a message.
fn shown(path: &Path) -> String {
    vmpl_policy::Escaped(&path.to_string_lossy()).to_string()
}
