//! `vmpl-manual DIR` writes the man pages. They have no text of their own, so they cannot go stale.

mod commands;
mod library;
mod roff;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

const RUNNING: &str = include_str!("../../../docs/running.md");
const POLICY: [&str; 3] = [
    include_str!("../../../docs/policy.md"),
    include_str!("../../../docs/resources.md"),
    include_str!("../../../docs/speed.md"),
];
const EMULATOR: &str = include_str!("../../../docs/emulator.md");

struct Page {
    /// Below `share/man`.
    path: String,
    roff: String,
}

impl Page {
    fn new(name: &str, section: u8, body: &str) -> Self {
        let others = [
            ("vmpl", 1),
            ("libvmpl", 3),
            ("vmpl-policy", 5),
            ("vmpl-emulator", 7),
        ];
        let others = others.into_iter().filter(|&page| page != (name, section));
        let others = others.map(|(name, at)| format!("\\fB{}\\fR({at})", roff::escape(name)));
        Self {
            path: format!("man{section}/{name}.{section}"),
            roff: format!(
                ".TH {} {section} \"\" \"vmpl {}\"\n.ad l\n{body}.SH SEE ALSO\n{}\n\
                 .PP\nThe whole manual is in \\fIshare/doc/vmpl\\fR.\n",
                name.to_uppercase(),
                env!("CARGO_PKG_VERSION"),
                Vec::from_iter(others).join(", "),
            ),
        }
    }

    fn from_docs(name: &str, section: u8, summary: &str, docs: &[&str]) -> Self {
        let body = format!(".SH NAME\n{} \\- {summary}\n", roff::escape(name));
        Self::new(
            name,
            section,
            &(body + &roff::from_markdown(&docs.join("\n"))),
        )
    }
}

/// Returns the paths of the pages.
fn write(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut pages = vec![
        Page::from_docs("vmpl-policy", 5, "what a sandbox may do", &POLICY),
        Page::from_docs("vmpl-emulator", 7, "an SEV\\-SNP machine", &[EMULATOR]),
    ];
    pages.extend(commands::pages()?);
    pages.extend(library::pages()?);
    let write = |page: Page| {
        let path = dir.join(page.path);
        fs::create_dir_all(path.with_file_name(""))
            .and_then(|()| fs::write(&path, page.roff))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    };
    pages.into_iter().map(write).collect()
}

fn main() -> Result<()> {
    let dir = env::args_os().nth(1).context("usage: vmpl-manual DIR")?;
    write(dir.as_ref()).map(drop)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::process::Command;

    use super::*;

    #[test]
    fn groff_shows_every_page_without_a_warning() {
        let dir = tempfile::tempdir().unwrap();
        let mut shown = BTreeMap::new();
        for path in write(dir.path()).unwrap() {
            let output = Command::new("groff")
                .args("-man -Kutf8 -Tutf8 -ww -P-cbou -rLL=200n".split(' '))
                .arg(&path)
                .current_dir(&dir)
                .output()
                .unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stderr), "");
            let name = path.file_name().unwrap().display().to_string();
            shown.insert(name, String::from_utf8(output.stdout).unwrap());
        }
        for (page, text) in [
            ("vmpl.1", "vmpl-run(1)"),
            ("vmpl-run.1", "vmpl run -- /bin/echo hi"),
            ("vmpl-run.1", "the policy killed the sandbox"),
            ("vmpl-policy-check.1", "--expand"),
            ("vmpl-policy.5", r#"allow = ["@system-service"]"#),
            ("vmpl-policy.5", "wall_time"),
            ("vmpl_init.3", "int vmpl_init(const char *policy_path);"),
            ("libvmpl.3", "the guest has too many sandboxes"),
            ("libvmpl.3", "#define VMPL_ENTER_SHARED_MEMORY"),
        ] {
            assert!(shown[page].contains(text), "no {text} in\n{}", shown[page]);
        }
        assert!(!shown.contains_key("vmpl-supervise.1"));
        assert!(!shown["vmpl-run.1"].contains("announce"));
    }
}
