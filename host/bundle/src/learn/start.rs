//! Chooses the command and the environment, so that they mean in a bundle what they meant in the run.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use vmpl_policy::Enclave;
use vmpl_process::exec::can_run;
use vmpl_wire::learned::Named;

use super::{Asked, Run, text};
use crate::contents::DEFAULT_PATH;

/// The path that the program used, if it leads to the same file on this machine, or else the file's.
/// The guest has links of its own, as in place of pyenv's shims.
pub(super) fn best_name(named: &Named) -> Option<PathBuf> {
    let real = named.real.as_ref().filter(|it| it.exists())?;
    let is_plain = !(named.path.components()).any(|it| it == Component::ParentDir);
    let is_same = is_plain && named.path.canonicalize().is_ok_and(|it| it == *real);
    Some(
        if is_same { &named.path } else { real }
            .components()
            .collect(),
    )
}

pub(super) fn choose(
    run: &Run,
    asked: &Asked,
    new: &mut Enclave,
    notes: &mut Vec<String>,
) -> Result<()> {
    let program = run.program.as_ref().and_then(best_name);
    let program = program.context("the program is not one of this machine's files")?;
    let mut program = text::written(&run.place(&program));
    if !program.contains('/') {
        program.insert_str(0, "./");
    }
    let arguments = asked.command.iter().skip(1).map(|it| moved(it, run));
    let command = Vec::from_iter([program].into_iter().chain(arguments));
    if new.command.is_empty() {
        new.command = command;
    } else if new.command != command {
        notes.push("`command` stays as it was, though another one has run".into());
    }

    let path = search_path(run).map(|it| ("PATH".to_owned(), it));
    let variables = (asked.env.iter()).map(|(name, value)| (name.clone(), moved(value, run)));
    for (name, value) in path.into_iter().chain(variables) {
        if !new.pass_env.contains(&name) {
            new.env.entry(name).or_insert(value);
        }
    }
    let passed = asked
        .pass_env
        .iter()
        .filter(|it| !new.env.contains_key(*it));
    new.pass_env.extend(passed.cloned());
    Ok(())
}

/// `word`, with each full path into the project as the bundle has it.
fn moved(word: &str, run: &Run) -> String {
    let piece = |piece: &str| {
        let path = piece.trim_end_matches([':', '=']);
        match path.strip_prefix(&*run.project.to_string_lossy()) {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                format!("{}{rest}{}", vmpl_bundle::DIRECTORY, &piece[path.len()..])
            }
            _ => piece.to_owned(),
        }
    };
    word.split_inclusive([':', '=']).map(piece).collect()
}

/// `None` if the default finds all that the program looked for.
fn search_path(run: &Run) -> Option<String> {
    // Every search in the guest begins here, and the first file of that name ends it.
    let first = Path::new(vmpl_wire::PREFIX).join("bin");
    let (mut sought, mut directories) = (BTreeSet::new(), Vec::new());
    for named in &run.names {
        let (Some(directory), Some(name)) = (named.path.parent(), named.path.file_name()) else {
            continue;
        };
        if directory == first {
            sought.insert(name);
        } else if named.real.is_some() && can_run(&named.path) && sought.remove(name) {
            let directory = run.place(directory).to_string_lossy().into_owned();
            let is_usual = DEFAULT_PATH.split(':').any(|it| it == directory);
            if !is_usual && !directories.contains(&directory) {
                directories.push(directory);
            }
        }
    }
    (!directories.is_empty()).then(|| format!("{}:{DEFAULT_PATH}", directories.join(":")))
}
