//! What a bundle's guest sees.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use vmpl_wire::plan::Bundle;

use super::{Shares, belongs_to_guest, homes};
use crate::options::{Access, Share};

impl Shares {
    /// Shows only the bundle and its directories. Those lie in the share that `vmpl run` would have, so
    /// that the same is protected.
    pub fn plan_bundle(working_directory: &Path, asked: &[Share], bundle: &Bundle) -> Result<Self> {
        let mut shares = Self {
            homes: homes().collect(),
            ..Self::default()
        };
        shares.add_asked(asked, working_directory)?;
        let directories = bundle.directories.iter().map(Path::new);
        let is_here = |path: &Path| path.starts_with(working_directory);
        let is_named =
            |path: &Path| (shares.asked.iter()).any(|it| is_here(it) && path.starts_with(it));
        if directories.clone().any(|it| is_here(it) && !is_named(it)) {
            shares.add_working_directory(working_directory)?;
        }
        let file = Path::new(&bundle.path);
        if let Some(parent) = file.parent().filter(|_| !shares.contains(file)) {
            ensure!(
                !belongs_to_guest(parent),
                "the guest needs its own {}, so move the bundle to another directory",
                parent.display()
            );
            shares.directories.insert(parent.into(), Access::ReadOnly);
        }
        let wanted = directories.chain([file]).map(PathBuf::from);
        shares.only = wanted.chain(shares.asked.clone()).collect();
        shares.check_served()?;
        Ok(shares)
    }
}
