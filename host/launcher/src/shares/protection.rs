//! What stays as it is in a writable share, because a later command would run it or believe it.

use std::collections::BTreeSet;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use vmpl_files::repository::{GIT, Repository};
use vmpl_files::route::Route;

use super::Shares;
use crate::options::Access;
use crate::{staying, toolchain};

impl Shares {
    /// Keeps a confined program from `files`, and from all that a later command would run.
    pub fn protect_from_program<'a>(
        &mut self,
        working_directory: &Path,
        files: impl Iterator<Item = &'a Path>,
    ) -> Result<()> {
        self.protect_repositories(working_directory)?;
        self.protect_commands(working_directory, &toolchain::command_directories());
        self.protect(&std::env::current_exe().context("cannot find the vmpl executable")?);
        files.for_each(|path| self.protect(path));
        Ok(())
    }

    /// What a guest left in vmpl's own directories would decide what a later command runs.
    pub fn keep_out_of_ours(&mut self) -> Result<()> {
        let places = staying::places().chain(crate::remote::place_of_roots());
        let mut places = places.chain(vmpl_rootfs::cache());
        places.try_for_each(|it| self.keep_out_of(&it))
    }

    /// Keeps what `path` leads to from being seen, too.
    pub fn hide(&mut self, path: &Path) {
        self.protect(path);
        self.hidden.extend(Route::to(path).map(|route| route.end));
    }

    /// Keeps the guest from changing the file at `path`, or where that name leads.
    pub fn protect(&mut self, path: &Path) {
        let stops = Route::to(path).into_iter().flat_map(Route::stops);
        // A file that lies elsewhere may have a hard link in a share.
        let stops = Vec::from_iter(
            stops.filter(|it| self.is_writable(it) || it.is_file() && !it.is_symlink()),
        );
        self.protected.extend(stops);
    }

    /// Protects a directory of vmpl's own, even from a guest that is trusted with the rest.
    pub fn keep_out_of(&mut self, directory: &Path) -> Result<()> {
        let real = Route::to(directory).map_or(directory.into(), |route| route.end);
        let is_exposed = |path: &&PathBuf| path.starts_with(&real) && self.is_writable(path);
        if let Some(path) = self.directories.keys().find(is_exposed) {
            bail!(
                "cannot share {}: vmpl keeps its own files there",
                path.display()
            );
        }
        // Otherwise the guest could not make a directory on the way, such as `.cache`, for its own use.
        if let Some(parent) = real.parent().filter(|it| self.is_writable(it)) {
            let _ = std::fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(parent);
        }
        self.protect(directory);
        Ok(())
    }

    /// Keeps the guest from what git would run later, but for what `--share` names.
    pub fn protect_repositories(&mut self, working_directory: &Path) -> Result<()> {
        let is_in_git = |path: &Path| path.iter().any(|name| name == GIT);
        self.protect_git = true;
        if is_in_git(working_directory)
            && self.is_writable(working_directory)
            && !self
                .asked
                .iter()
                .any(|it| is_in_git(it) && working_directory.starts_with(it))
        {
            self.directories
                .insert(working_directory.into(), Access::ReadOnly);
        }
        let writable = self.directories.keys().filter(|it| self.is_writable(it));
        let starts = BTreeSet::from_iter(writable.map(PathBuf::as_path).chain([working_directory]));
        let starts = starts.into_iter().filter(|it| !is_in_git(it));
        let repositories: Vec<_> = starts.map(Repository::around).collect::<Result<_>>()?;
        for mut repository in repositories {
            for named in &self.asked {
                repository.release(named);
            }
            repository
                .protected
                .iter()
                .for_each(|path| self.protect(path));
            self.work_trees.extend(repository.work_tree);
        }
        Ok(())
    }

    /// Keeps the guest from planting a command that the caller's shell would run in place of `ls`
    /// or `git`: in the project's part of the `PATH`, unless `--share` names that.
    pub fn protect_commands(&mut self, working_directory: &Path, directories: &[PathBuf]) {
        if self.holds_home(working_directory) {
            return;
        }
        let is_within = |it: &Path| it.starts_with(working_directory) && it != working_directory;
        let named = Vec::from_iter(self.asked.iter().filter(|it| is_within(it)));
        // It need not exist yet, and a link of the project's may lead out of it.
        let routes = directories.iter().filter_map(|path| Route::to(path));
        let mut stops = Vec::from_iter(routes.flat_map(Route::stops));
        stops.retain(|it| {
            is_within(it) && self.is_writable(it) && !named.iter().any(|name| it.starts_with(name))
        });
        self.protected.extend(stops);
    }

    /// What git would run in `directory`, and the file servers may leave open: they spare a repository
    /// that their guest has made, though for a later run it is the user's.
    pub fn unprotected_repository(&self, directory: &Path) -> Result<Repository> {
        let is_known = self.work_trees.iter().any(|it| directory.starts_with(it));
        if is_known || !self.is_writable(directory) || directory.iter().any(|name| name == GIT) {
            return Ok(Repository::default());
        }
        let mut repository = Repository::around(directory)?;
        for named in &self.asked {
            repository.release(named);
        }
        Ok(repository)
    }
}
