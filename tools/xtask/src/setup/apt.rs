//! An apt with its own sources and state, which needs no root and leaves the system's alone.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cache::Entry;
use crate::command::{self, Run};
use crate::files;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Apt {
    dir: PathBuf,
}

impl Apt {
    /// Fetches the indexes of `suites` from this machine's mirrors. `kind` is `deb` or `deb-src`.
    pub fn open(entry: &Entry, kind: &str, suites: &[&str]) -> Result<Self> {
        let configured = command::new("apt-get")
            .args([
                "indextargets",
                "--no-release-info",
                "--format",
                "$(RELEASE) $(REPO_URI)",
            ])
            .args(["Identifier: Packages", "Component: main"])
            .read()?;
        let sources = sources(&configured, kind, suites);
        ensure!(
            !sources.is_empty(),
            "apt's sources name no mirror of Debian 12"
        );

        let apt = Self {
            dir: entry.path("apt"),
        };
        files::remove(&apt.dir)?;
        for name in ["lists/partial", "cache/archives/partial", "empty"] {
            files::create_dir(&apt.dir.join(name))?;
        }
        files::write(&apt.dir.join("sources.list"), sources)?;
        files::write(&apt.dir.join("status"), "")?;
        // The rest of the machine's settings, such as its proxy, still apply.
        let dir = apt.dir.display();
        let settings = format!(
            r#"Dir::Etc::SourceList "{dir}/sources.list";
               Dir::Etc::SourceParts "{dir}/empty";
               Dir::State::Lists "{dir}/lists";
               Dir::State::Status "{dir}/status";
               Dir::Cache "{dir}/cache";
               Acquire::Languages "none";
               Acquire::Retries "3";
               APT::Default-Release "";
               #clear Acquire::IndexTargets::deb::DEP-11;
               #clear APT::Update;
            "#
        );
        files::write(&apt.dir.join("apt.conf"), settings)?;

        let title = format!("fetching the index of {}", suites.join(" and "));
        // A source that is not Debian's after all fails its signature check; the others will do.
        if let Err(error) = entry.run(&title, apt.tool("apt-get").arg("update")) {
            eprintln!("xtask: {error:#}");
        }
        Ok(apt)
    }

    /// `apt-get` or `apt-cache`.
    pub fn tool(&self, name: &str) -> Command {
        let mut tool = command::new(name);
        tool.env("LC_ALL", "C")
            .arg("--config-file")
            .arg(self.dir.join("apt.conf"));
        tool
    }

    /// Removes the indexes.
    pub fn close(self) -> Result<()> {
        files::remove(&self.dir)
    }
}

/// A source list for `suites`, given the suite and address of each of the machine's own sources.
fn sources(configured: &str, kind: &str, suites: &[&str]) -> String {
    let mut lines = BTreeSet::new();
    for (theirs, mirror) in configured.lines().filter_map(|line| line.split_once(' ')) {
        // Security updates have an archive of their own.
        let release = theirs.strip_suffix("-security");
        if !["bookworm", "oldstable", "stable"].contains(&release.unwrap_or(theirs)) {
            continue;
        }
        for suite in suites
            .iter()
            .filter(|ours| ours.ends_with("-security") == release.is_some())
        {
            lines.insert(format!(
                "{kind} [arch=amd64 signed-by={KEYRING}] {mirror} {suite} main\n"
            ));
        }
    }
    lines.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_suite_comes_from_the_mirror_that_has_it() {
        let configured = "bookworm file:/debian/\nbookworm file:/debian/\nbookworm-updates file:/debian/\n\
                          bookworm-security file:/security/\nnodistro file:/vendor/\n";
        let options = format!("[arch=amd64 signed-by={KEYRING}]");
        assert_eq!(
            sources(configured, "deb", &["trixie", "bookworm-security"]),
            format!(
                "deb {options} file:/debian/ trixie main\n\
                 deb {options} file:/security/ bookworm-security main\n"
            )
        );
    }
}
