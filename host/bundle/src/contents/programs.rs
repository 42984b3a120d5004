//! Finds the command, and the interpreters that start it and other trusted programs.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use vmpl_bundle::DIRECTORY;
use vmpl_process::executable::{Executable, MAX_CHAIN};

use super::way::Way;
use super::{Contents, is_own};
use crate::shown;

/// A bundle's `PATH`, unless `env` has one.
pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

impl Contents<'_> {
    /// Returns the program's place. Unlike other trusted files, it must have all that it needs.
    pub fn add_command(&mut self) -> Result<PathBuf> {
        let program = self.search(self.enclave.command[0].as_ref())?;
        self.add_program(&program, true, 0)?;
        for name in self.loader.preloaded.clone() {
            self.add_preloaded(&name)?;
        }
        Ok(program)
    }

    /// As a shell in the bundle would.
    fn search(&self, name: &OsStr) -> Result<PathBuf> {
        let whole = |path: &Path| PathBuf::from_iter(Path::new(DIRECTORY).join(path).components());
        if name.as_encoded_bytes().contains(&b'/') {
            return Ok(whole(name.as_ref()));
        }
        let list = self.enclave.env.get("PATH").map_or(DEFAULT_PATH, |it| it);
        let mut places = std::env::split_paths(list).map(|it| whole(&it.join(name)));
        let found = places.find(|it| self.find(it).as_ref().is_ok_and(Way::is_executable));
        found.with_context(|| {
            format!(
                "{} is not in {}; give its path, or set PATH in `env`",
                shown(name.as_ref()),
                shown(list.as_ref())
            )
        })
    }

    fn add_program(&mut self, place: &Path, is_command: bool, depth: usize) -> Result<()> {
        let name = self.name(place);
        ensure!(depth < MAX_CHAIN, "the interpreters form a loop");
        let way = self.find(place)?;
        ensure!(way.is_executable(), "{name} is not an executable file");
        let Some(executable) = Executable::open(&self.on_host(&way.end)) else {
            self.refuse_secret(&way.end)?;
            bail!("{name} is neither an ELF file nor a script that begins with `#!`");
        };
        self.keep(&way)?;
        if executable.is_script() {
            return self.add_interpreter(&executable, is_command, depth);
        }
        if let Some(processor) = executable.foreign_processor() {
            bail!("{name} is built for {processor}, and only x86-64 programs run");
        }
        self.add_libraries(&way.end, &way.end, is_command)
    }

    fn add_interpreter(
        &mut self,
        script: &Executable,
        is_command: bool,
        depth: usize,
    ) -> Result<()> {
        let interpreter = script.interpreter().context("a `#!` line names nothing")?;
        let added = self.add_program(&interpreter, is_command, depth + 1);
        added.context("its interpreter")?;
        if let Some(name) = script.command_for_env() {
            let found = self.search(&name);
            let added = found.and_then(|it| self.add_program(&it, is_command, depth + 1));
            added.context("its interpreter")?;
        }
        Ok(())
    }

    /// For the file at `end`, which has been added and is reached as `place`. It may never be run, so
    /// what is missing is no error. It `is_listed`, or else merely lies in a trusted directory.
    pub(super) fn add_needs(&mut self, place: &Path, end: &Path, is_listed: bool) -> Result<()> {
        let file = Executable::open(&self.on_host(end));
        let Some(file) = file.filter(|_| !self.inline.contains_key(end)) else {
            return Ok(());
        };
        if !file.is_script() {
            return self.add_libraries(place, end, false);
        }
        // Many modules have a `#!` line, for another Python than the one that imports them.
        let is_module = end.ancestors().skip(1).any(|it| {
            let name = it.file_name().unwrap_or_default();
            name.as_encoded_bytes().starts_with(b"python") && it.with_file_name("").ends_with("lib")
        });
        // And the scripts of a virtual environment would bring the project's path in.
        let names_project = (file.interpreter()).is_some_and(|it| it.starts_with(&self.project));
        let is_wanted = !is_module && (is_listed || !names_project);
        if is_wanted
            && self.find(end)?.is_executable()
            && let Err(error) = self.add_interpreter(&file, false, 0)
            && (is_listed || is_own(end))
        {
            let note = format!("{} cannot be executed: {error:#}", self.name(place));
            self.notes.insert(note);
        }
        Ok(())
    }
}
