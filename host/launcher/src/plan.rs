//! Describes a job to the guest's init.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;

use super::etc::{Account, Etc};
use super::options::{Access, Variable};
use super::shares::Shares;
use super::toolchain::Variables;
use super::wire::{self, Launch, Mount, Node};
use super::{FILES_DIR, Job, Options, PREFIX, SYSTEM_PATH};

/// With `LC_*`, the caller's variables that reach the guest unasked.
const PASSED: [&str; 6] = ["TERM", "COLORTERM", "NO_COLOR", "LANG", "LANGUAGE", "TZ"];
const MAX_FILES_SIZE: usize = 16 << 20;

pub fn describe(
    options: &Options,
    job: &Job,
    directory: &Path,
    shares: &Shares,
    tools: &Variables,
    stdio: wire::Stdio,
) -> Result<Launch> {
    let mut etc = Etc::gather(Path::new("/etc"), options.network.is_on());
    let account = etc.account(&job.user);
    let etc = etc.nodes.into_iter();
    let mut nodes: BTreeMap<PathBuf, Node> = etc
        .map(|(path, node)| (Path::new("/etc").join(path), node))
        .collect();
    for (path, target) in &shares.links {
        nodes.insert(path.clone(), Node::Link(target.into()));
    }
    let size: usize = job.files.iter().map(|(_, bytes)| bytes.len()).sum();
    ensure!(
        size <= MAX_FILES_SIZE,
        "the files to copy into the guest exceed {} MiB",
        MAX_FILES_SIZE >> 20
    );
    for (name, bytes) in &job.files {
        nodes.insert(Path::new(FILES_DIR).join(name), Node::File(bytes.clone()));
    }

    let mounts = shares.directories.iter().map(|(path, access)| Mount {
        path: path.into(),
        writable: *access == Access::ReadWrite,
    });
    let outputs = u8::try_from(job.outputs.len()).ok();
    let umask = rustix::process::umask(Mode::empty());
    rustix::process::umask(umask);
    Ok(Launch {
        argv: [&job.wrapper[..], &job.command].concat(),
        inner_program: (job.wrapper.first()).and(job.command.first().cloned()),
        environment: environment(
            std::env::vars_os(),
            tools,
            &options.env,
            &account,
            directory,
        ),
        directory: directory.into(),
        user: job.user.clone(),
        home: account.home.into(),
        umask: umask.bits(),
        mounts: mounts.collect(),
        nodes: nodes.into_iter().map(|(p, n)| (p.into(), n)).collect(),
        outputs: outputs
            .filter(|count| count.checked_add(wire::FIRST_OUTPUT).is_some())
            .context("too many output files")?,
        stdio,
        network: options.network.is_on(),
        kernel_log: options.console.is_some(),
        now: Duration::ZERO,
    })
}

pub fn shell() -> &'static str {
    match Path::new("/bin/bash").exists() {
        true => "/bin/bash",
        false => "/bin/sh",
    }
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
