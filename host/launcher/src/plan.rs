//! Makes the plan that the guest's init gets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use vmpl_files::SYSTEM_PATH;
use vmpl_wire::plan::{Confinement, Mount, Node, Plan, Stdio};
use vmpl_wire::{FIRST_OUTPUT, PREFIX};

use super::etc::{Account, Etc};
use super::options::{Access, Variable};
use super::shares::Shares;
use super::toolchain::{Toolchains, Variables};
use super::{Confined, EMULATED, Job, Options};

/// With `LC_*`, the caller's variables that reach the guest unasked.
const PASSED: [&str; 6] = ["TERM", "COLORTERM", "NO_COLOR", "LANG", "LANGUAGE", "TZ"];

pub fn make(
    options: &Options,
    job: &Job,
    directory: &Path,
    shares: &Shares,
    tools: &Toolchains,
    stdio: Stdio,
) -> Result<Plan> {
    let mut etc = Etc::gather(Path::new("/etc"), options.network.is_on());
    let account = etc.account(&job.user);
    let etc = etc.nodes.into_iter();
    let mut nodes: BTreeMap<PathBuf, Node> = etc
        .map(|(path, node)| (Path::new("/etc").join(path), node))
        .collect();
    for (path, target) in &shares.links {
        nodes.insert(path.clone(), Node::Link(target.into()));
    }

    let mounts = shares.directories.iter().map(|(path, access)| Mount {
        path: path.into(),
        writable: *access == Access::ReadWrite,
    });
    let confinement = job
        .confined
        .as_ref()
        .map(|it| confinement(it, options, shares));
    let umask = rustix::process::umask(Mode::empty());
    rustix::process::umask(umask);
    Ok(Plan {
        command: job.command.clone(),
        confinement: confinement.transpose()?,
        environment: environment(
            std::env::vars_os(),
            &tools.variables,
            &options.env,
            &account,
            directory,
        ),
        directory: directory.into(),
        user: job.user.clone(),
        needs_cgroup: job.needs_cgroup,
        home: account.home.into(),
        umask: umask.bits(),
        mounts: mounts.collect(),
        nodes: nodes.into_iter().map(|(p, n)| (p.into(), n)).collect(),
        toolchains: tools.directories.iter().map(Into::into).collect(),
        stdio,
        unreadable_stdin: None,
        network: options.network.is_on(),
        kernel_log: options.console.is_some(),
        now: Duration::ZERO,
    })
}

fn confinement(confined: &Confined, options: &Options, shares: &Shares) -> Result<Confinement> {
    let mut streams = FIRST_OUTPUT..=u8::MAX;
    let protected = shares.protected.iter().filter(|it| shares.is_writable(it));
    Ok(Confinement {
        sandbox: confined.sandbox.clone(),
        policy: confined.policy.clone(),
        outputs: confined
            .outputs
            .try_map(|_| streams.next().context("too many output files"))?,
        protected: protected.map(Into::into).collect(),
        notice: (!options.kvm).then(|| EMULATED.into()),
    })
}

fn environment(
    callers: impl IntoIterator<Item = (OsString, OsString)>,
    tools: &Variables,
    asked: &[Variable],
    account: &Account,
    directory: &Path,
) -> Vec<(OsString, OsString)> {
    let callers: BTreeMap<_, _> = callers.into_iter().collect();
    let mut result = callers.clone();
    result.retain(|name, _| {
        let name = name.to_string_lossy();
        PASSED.contains(&&*name) || name.starts_with("LC_")
    });
    let mut set = |name: &OsStr, value: &OsStr| result.insert(name.into(), value.into());
    for (name, value) in [
        ("PATH", format!("{PREFIX}/bin:{SYSTEM_PATH}").as_str()),
        ("LD_LIBRARY_PATH", &format!("{PREFIX}/lib")),
        ("HOME", &account.home),
        ("USER", &account.name),
        ("LOGNAME", &account.name),
    ] {
        set(name.as_ref(), value.as_ref());
    }
    set("PWD".as_ref(), directory.as_ref());
    for (name, value) in tools {
        set(name, value);
    }
    for Variable { name, value } in asked {
        if let Some(value) = value.as_ref().or(callers.get(name)) {
            set(name, value);
        }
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
        let asked = [("WANTED", None), ("UNSET", None), ("HOME", Some("/x"))];
        let asked = asked.map(|(name, value)| Variable {
            name: name.into(),
            value: value.map(OsString::from),
        });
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
        assert_eq!((get("TOKEN"), get("UNSET")), (None, None));
        assert_eq!(get("HOME"), Some("/x"));
        assert!(get("PATH").unwrap().starts_with("/run/vmpl/bin:"));
    }
}
