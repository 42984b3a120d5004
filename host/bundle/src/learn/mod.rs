//! Turns what a run in a sandbox did into a policy with `[enclave]`, or adds it to one.
//!
//! The program chose every name here, and the bundle will be public. So a file of the user's is
//! trusted only if it was read, and never if it looks like a secret.

mod inputs;
mod outputs;
mod start;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vmpl_bundle::{DIRECTORY, SECRETS};
use vmpl_command::learn::add_calls_and_endpoints;
use vmpl_policy::{Enclave, Escaped, Policy, Source};
use vmpl_wire::learned::{FileUse, Finding, Guest, Named};

use crate::shown;

/// What the user has asked for.
#[derive(Default)]
pub struct Asked {
    pub command: Vec<String>,
    /// The run's variables that the bundle should have too.
    pub env: BTreeMap<String, String>,
    pub pass_env: BTreeSet<String>,
    pub owner: Option<[u8; 32]>,
    pub secrets: BTreeSet<String>,
    /// The real paths of the files that stood in for them.
    pub stand_ins: BTreeSet<PathBuf>,
    pub is_sealed: bool,
}

pub struct Learned {
    pub text: String,
    /// What the user should know.
    pub notes: Vec<String>,
}

/// What the run did.
#[derive(Default)]
struct Run {
    /// Where it started, and where the policy lies.
    project: PathBuf,
    guest: Guest,
    program: Option<Named>,
    /// In the order of the run, like `uses`.
    names: Vec<Named>,
    uses: Vec<FileUse>,
}

impl Run {
    fn new(findings: &[Finding], project: &Path) -> Self {
        let mut run = Self {
            project: project.into(),
            ..Self::default()
        };
        for finding in findings.iter().cloned() {
            match finding {
                Finding::Guest(guest) => run.guest = guest,
                Finding::Program(named) => run.program = Some(named),
                Finding::Named(named) => run.names.push(named),
                Finding::File(used) => run.uses.push(used),
                Finding::Lacks(_) => {}
            }
        }
        run
    }

    /// Where a bundle has `path`.
    fn place(&self, path: &Path) -> PathBuf {
        match path.strip_prefix(&self.project) {
            Ok(rest) => Path::new(DIRECTORY).iter().chain(rest).collect(),
            Err(_) => path.into(),
        }
    }

    /// Whether `path` is the guest's or the kernel's, so that no bundle packs or mounts it.
    fn is_fleeting(&self, path: &Path) -> bool {
        let tops = ["/dev", "/proc", "/sys", SECRETS, vmpl_wire::PREFIX];
        !path.starts_with(&self.project) && tops.iter().any(|it| path.starts_with(it))
    }

    /// For a message.
    fn name(&self, path: &Path) -> String {
        shown(text::written(&self.place(path)).as_ref())
    }
}

/// One note for all `names`, if there are any.
fn remark(what: &str, names: impl IntoIterator<Item = String>) -> Option<String> {
    const SHOWN: usize = 12;
    let mut names = Vec::from_iter(BTreeSet::from_iter(names));
    let more = names.split_off(SHOWN.min(names.len())).len();
    names.extend((more > 0).then(|| format!("and {more} more")));
    (!names.is_empty()).then(|| format!("{what}: {}", names.join(", ")))
}

/// The section that `source` has already. `None` if it is empty.
pub fn section_of(source: &Source) -> Result<Option<Enclave>> {
    if source.text.trim_start_matches('\u{feff}').trim().is_empty() {
        return Ok(None);
    }
    let enclave = source.parse()?.enclave;
    ensure!(
        enclave.is_some(),
        "{} is a policy without [enclave], and is left as it is; name another file",
        source.name
    );
    Ok(enclave)
}

/// `source` is the policy so far, in whose directory the run has started.
pub fn revise(
    source: &Source,
    asked: &Asked,
    findings: Vec<Finding>,
    has_succeeded: bool,
) -> Result<Learned> {
    let (old, run) = (section_of(source)?, Run::new(&findings, &source.directory));
    let (mut new, mut notes) = (old.clone().unwrap_or_default(), Vec::new());
    new.owner = new.owner.or(asked.owner);
    start::choose(&run, asked, &mut new, &mut notes)?;
    // It is about this run alone, and so stays out of the policy.
    let mut advice = Vec::new();
    let was_starved = secrets(&run, asked, &mut new, &mut advice);
    let written = outputs::choose(&run, asked, &mut new, &mut notes);
    let trusted = inputs::choose(&run, asked, &written, &mut new, &mut notes)?;
    // The run had these, and without them programs ask `/etc/passwd`.
    for (name, value) in [("HOME", "/tmp"), ("USER", "app")] {
        if !new.pass_env.contains(name) {
            new.env.entry(name.into()).or_insert(value.into());
        }
    }

    let mut text = text::add(&source.text, old.as_ref(), &new, &trusted, asked.is_sealed)?;
    // Rules from a run that has only begun would stop the program once it has its secret.
    let is_cut_short = was_starved && !has_succeeded;
    if !is_cut_short {
        text = text::with_rules(&text)?;
    }
    let (text, more) = add_calls_and_endpoints(&text, findings)?;
    let text = text::comment(&text, &notes)?;
    let policy = Policy::parse(&text, &source.name);
    let policy = policy.context("what was learned makes no valid policy")?;
    if policy.has_built_in_syscalls() {
        advice.push("the program failed early, so [syscalls] and [net] are left open".into());
    }
    notes.extend(more.into_iter().chain(advice));
    Ok(Learned { text, notes })
}

/// Returns whether the program has missed something that only its enclave will have.
fn secrets(run: &Run, asked: &Asked, new: &mut Enclave, notes: &mut Vec<String>) -> bool {
    let tried = run.names.iter().filter_map(|it| {
        let name = it.path.strip_prefix(SECRETS).ok()?.to_str()?;
        let is_name = !["", ".."].contains(&name) && !name.contains(['/', '=']);
        is_name.then(|| (name.to_owned(), it.real.is_some()))
    });
    let tried = BTreeMap::from_iter(tried);
    let escaped = |name: &String| Escaped(name).to_string();
    let missed = Vec::from_iter(tried.iter().filter(|it| !it.1).map(|it| escaped(it.0)));
    match new.owner {
        Some(_) => {
            new.secrets
                .extend(tried.into_keys().chain(asked.secrets.clone()));
            notes.extend(remark(
                "to learn what the program does once it has these secrets, learn again with \
                 --secret NAME=FILE",
                missed.clone(),
            ));
        }
        None => notes.extend(remark(
            "these secrets are not listed, since they need an owner; run `vmpl enclave keygen -o \
             owner.key`, and learn again",
            tried.keys().map(escaped),
        )),
    }
    let attests = run.names.iter().any(|it| it.path == *"/dev/attestation");
    if attests {
        notes.push("only a bundle has /dev/attestation, so this run did not".into());
    }
    attests || !missed.is_empty()
}
