//! Makes the plan of one run.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use vmpl_files::SYSTEM_PATH;
use vmpl_wire::plan::{Confinement, Plan, Stdio};
use vmpl_wire::{FIRST_OUTPUT, PREFIX};

use super::boot::Setting;
use super::etc::Account;
use super::run::Run;
use super::toolchain::Variables;
use super::{Confined, EMULATED};

/// With `LC_*`, the caller's variables that reach the guest unasked.
const PASSED: [&str; 6] = ["TERM", "COLORTERM", "NO_COLOR", "LANG", "LANGUAGE", "TZ"];

/// What the module has to protect, since the file servers started too early to know of it.
#[derive(Default)]
pub struct Unserved {
    pub files: Vec<PathBuf>,
    pub work_tree: Option<PathBuf>,
}

pub fn make(run: &Run, setting: &Setting, unserved: &Unserved, stdio: Stdio) -> Result<Plan> {
    let confined = run.job.confined.as_ref();
    let confinement = confined.map(|it| confinement(it, setting, unserved));
    // A report has the peak of the sandbox's memory, which only a cgroup knows.
    let has_report = confined.is_some_and(|it| it.outputs.report.is_some());
    let umask = rustix::process::umask(Mode::empty());
    rustix::process::umask(umask);
    Ok(Plan {
        command: run.job.command.clone(),
        confinement: confinement.transpose()?,
        environment: environment(
            std::env::vars_os(),
            &run.tools.variables,
            &run.variables,
            &setting.account,
            &run.directory,
        ),
        directory: run.directory.clone().into(),
        needs_cgroup: run.job.needs_cgroup || setting.needs_cgroup || has_report,
        umask: umask.bits(),
        stdio,
        unreadable_stdin: None,
        changes: run.changes.as_ref().map(|it| it.base.clone().into()),
        now: Duration::ZERO,
    })
}

fn confinement(confined: &Confined, setting: &Setting, unserved: &Unserved) -> Result<Confinement> {
    let (mut streams, shares) = (FIRST_OUTPUT..=u8::MAX, &setting.shares);
    let protected = shares.protected.iter().filter(|it| shares.is_writable(it));
    Ok(Confinement {
        sandbox: confined.sandbox.clone(),
        policy: confined.policy.clone(),
        outputs: confined
            .outputs
            .try_map(|_| streams.next().context("too many output files"))?,
        protected: protected.map(Into::into).collect(),
        own_files: unserved.files.iter().map(Into::into).collect(),
        work_tree: unserved.work_tree.as_ref().map(Into::into),
        notice: setting.is_emulated.then(|| EMULATED.into()),
    })
}

pub fn environment(
    callers: impl IntoIterator<Item = (OsString, OsString)>,
    tools: &Variables,
    asked: &[(OsString, OsString)],
    account: &Account,
    directory: &Path,
) -> Vec<(OsString, OsString)> {
    let mut result = BTreeMap::from_iter(callers);
    result.retain(|name, _| {
        let name = name.to_string_lossy();
        PASSED.contains(&&*name) || name.starts_with("LC_")
    });
    let mut set = |name: &OsStr, value: &OsStr| result.insert(name.into(), value.into());
    for (name, value) in [
        ("PATH", format!("{PREFIX}/bin:{SYSTEM_PATH}").as_str()),
        ("LD_LIBRARY_PATH", &format!("{PREFIX}/lib")),
        ("PKG_CONFIG_PATH", &format!("{PREFIX}/lib/pkgconfig")),
        ("HOME", &account.home),
        ("USER", &account.name),
        ("LOGNAME", &account.name),
    ] {
        set(name.as_ref(), value.as_ref());
    }
    set("PWD".as_ref(), directory.as_ref());
    for (name, value) in tools
        .iter()
        .chain(asked.iter().map(|(name, value)| (name, value)))
    {
        set(name, value);
    }
    result.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_and_requested_variables_pass() {
        let callers = ["TERM", "LC_TIME", "TOKEN", "WANTED", "PATH", "HOME"];
        let callers = callers.map(|name| (name.into(), "host".into()));
        let asked = [("WANTED", "host"), ("HOME", "/x")].map(|it| (it.0.into(), it.1.into()));
        let account = Account {
            name: "me".into(),
            home: "/home/me".into(),
        };
        let result = environment(
            callers,
            &Variables::new(),
            &asked,
            &account,
            Path::new("/project"),
        );
        let get = |name: &str| result.iter().find(|(n, _)| n == name)?.1.to_str();
        for name in ["TERM", "LC_TIME", "WANTED"] {
            assert_eq!(get(name), Some("host"));
        }
        assert_eq!(get("TOKEN"), None);
        assert_eq!(get("HOME"), Some("/x"));
        assert!(get("PATH").unwrap().starts_with("/run/vmpl/bin:"));
    }
}
