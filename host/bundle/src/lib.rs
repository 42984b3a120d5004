//! Builds bundles, and reads them back.

#![forbid(unsafe_code)]

mod read;

use std::path::Path;

pub use read::read_head;

/// For a message.
fn shown(path: &Path) -> String {
    vmpl_policy::Escaped(&path.to_string_lossy()).to_string()
}
