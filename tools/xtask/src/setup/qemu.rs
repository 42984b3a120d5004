//! The emulator: QEMU's source, our patch and overlay, and the archive of the SNP model.
//!
//! All checkouts take turns in one build tree, and each changes only the files that differ.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::apt::Apt;
use crate::cache::{Cache, Entry};
use crate::command::{self, Run};
use crate::files::{self, Key};
use crate::project::{Project, path_from_env};

pub const BINARY: &str = "qemu-system-x86_64";
const SERIES: &str = "10.0.";
const SUITES: [&str; 2] = ["trixie", "bookworm-backports"];
/// Debian strips these wheels from the source, and its own meson is too old.
const PYTHON_PACKAGES: [&str; 2] = ["meson==1.5.0", "pycotap==1.3.1"];
const MODEL_IN_SOURCE: &str = "target/i386/snp/libsnp_model.a";

/// Returns the path of a copy of the emulator below `out`.
pub fn build(project: &Project, model: &Path, out: &Entry) -> Result<PathBuf> {
    let recipe = project.root.join("emulator/qemu");
    let tarball = tarball(&project.cache)?;
    let arguments = files::read_text(&recipe.join("configure-args"))?;
    let tree_key = Key::default().file(&tarball)?.bytes(&arguments).finish();
    let key = Key::default()
        .bytes(&tree_key)
        .tree(&recipe)?
        .file(model)?
        .finish();

    let copy = out.path("from-source");
    out.step("copied", &key, || {
        let tree = project.cache.lock(&format!("qemu-{tree_key}"))?;
        tree.step("unpacked", "", || unpack(&tree, &tarball))?;
        let build = tree.path("build");
        tree.step("built", &key, || {
            apply(&tree, &recipe, model)?;
            tree.step("configured", "", || {
                configure(&project.cache, &tree, &arguments)
            })?;
            // ninja's default of two jobs more than there are cores gains nothing.
            let jobs = std::thread::available_parallelism()?.to_string();
            let mut ninja = command::new("ninja");
            ninja.args(["-j", &jobs, BINARY]).current_dir(&build);
            tree.run(
                "building QEMU (about four minutes the first time)",
                &mut ninja,
            )
            .map(drop)
        })?;
        files::copy(&build.join(BINARY), &copy)
    })?;
    Ok(copy)
}

pub fn tarball(cache: &Cache) -> Result<PathBuf> {
    const NAME: &str = "qemu.tar.xz";
    if let Some(path) = path_from_env("VMPL_QEMU_TARBALL") {
        return Ok(path);
    }
    let dir = cache.once(&format!("qemu-{SERIES}x-source"), |entry| {
        for suite in SUITES {
            match download(entry, suite) {
                Ok(file) => return Ok(std::fs::rename(file, entry.path(NAME))?),
                Err(error) => eprintln!("xtask: {error:#}"),
            }
            entry.clear()?;
        }
        bail!("apt has no source of QEMU {SERIES}x: name a tarball in VMPL_QEMU_TARBALL")
    })?;
    Ok(dir.join(NAME))
}

fn download(entry: &Entry, suite: &str) -> Result<PathBuf> {
    let apt = Apt::open(entry, "deb-src", &[suite])?;
    let mut source = apt.tool("apt-get");
    source.args([
        "source",
        "--download-only",
        "--tar-only",
        "--only-source",
        "qemu",
    ]);
    entry.run(
        &format!("downloading QEMU's source from {suite}"),
        &mut source,
    )?;
    apt.close()?;
    let upstream = files::list(entry.dir())?.into_iter().find(|name| {
        let name = name.to_string_lossy();
        name.starts_with(&format!("qemu_{SERIES}")) && name.ends_with(".orig.tar.xz")
    });
    Ok(entry.path(upstream.with_context(|| format!("{suite} has no QEMU {SERIES}x"))?))
}

/// Makes `pristine`, and `src` of hard links to it.
fn unpack(tree: &Entry, tarball: &Path) -> Result<()> {
    tree.clear()?;
    let pristine = tree.path("pristine");
    files::create_dir(&pristine)?;
    let mut tar = command::new("tar");
    tar.args([
        "--extract",
        "--strip-components=1",
        "--no-same-owner",
        "--file",
    ])
    .arg(tarball);
    tree.run("unpacking QEMU", tar.current_dir(&pristine))?;
    let version = files::read_text(&pristine.join("VERSION"))?;
    ensure!(
        version.starts_with(SERIES),
        "{} holds QEMU {}, not {SERIES}x",
        tarball.display(),
        version.trim()
    );
    command::new("cp")
        .args(["--archive", "--link", "pristine", "src"])
        .current_dir(tree.dir())
        .run()
}

/// Brings `src` to the recipe from any earlier state, and touches no file that is right already.
fn apply(tree: &Entry, recipe: &Path, model: &Path) -> Result<()> {
    let (pristine, staged) = (tree.path("pristine"), tree.path("staged"));
    files::remove(&staged)?;
    files::mirror(&recipe.join("overlay"), &staged, |_| true)?;
    files::copy(model, &staged.join(MODEL_IN_SOURCE))?;
    let patch = recipe.join("hooks.patch");
    for name in files::read_text(&patch)?
        .lines()
        .filter_map(|line| line.strip_prefix("--- a/"))
    {
        let name = name.split('\t').next().unwrap_or(name);
        files::copy(&pristine.join(name), &staged.join(name))?;
    }
    command::new("patch")
        .args([
            "--strip=1",
            "--quiet",
            "--batch",
            "--no-backup-if-mismatch",
            "--input",
        ])
        .arg(patch)
        .current_dir(&staged)
        .run()?;

    // Every file that any recipe has changed. It is recorded first, in case we are interrupted.
    let record = tree.path("changed");
    let earlier = if record.exists() {
        files::read_text(&record)?
    } else {
        String::new()
    };
    let mut changed: BTreeSet<String> = earlier.lines().map(String::from).collect();
    changed.extend(
        files::list(&staged)?
            .iter()
            .map(|name| name.display().to_string()),
    );
    files::write(&record, Vec::from_iter(changed.iter().cloned()).join("\n"))?;
    changed.iter().try_for_each(|name| {
        let to = tree.path("src").join(name);
        match [staged.join(name), pristine.join(name)]
            .iter()
            .find(|from| from.exists())
        {
            Some(from) => files::copy(from, &to),
            None => files::remove(&to),
        }
    })
}

fn configure(cache: &Cache, tree: &Entry, arguments: &str) -> Result<()> {
    let name = format!(
        "venv-{}",
        Key::default().bytes(PYTHON_PACKAGES.join(" ")).finish()
    );
    let venv = cache.once(&name, |entry| {
        // Debian's, since whatever leads the PATH may be gone tomorrow.
        command::new("/usr/bin/python3")
            .args(["-m", "venv"])
            .arg(entry.dir())
            .run()?;
        let mut pip = command::new(entry.path("bin/pip"));
        entry
            .run(
                "fetching meson",
                pip.args(["install", "--no-deps"]).args(PYTHON_PACKAGES),
            )
            .map(drop)
    })?;

    let build = tree.path("build");
    files::remove(&build)?;
    files::create_dir(&build)?;
    let mut configure = command::new(tree.path("src/configure"));
    configure
        .arg(format!("--python={}/bin/python3", venv.display()))
        .args(arguments.split_whitespace())
        .current_dir(build);
    tree.run("configuring QEMU", &mut configure).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recipe_undoes_what_the_one_before_it_changed() {
        let dir = tempfile::tempdir().unwrap();
        let tree = Cache::open(dir.path().to_owned())
            .unwrap()
            .lock("tree")
            .unwrap();
        for name in [
            "pristine/a.c",
            "pristine/b.c",
            "src/a.c",
            "src/b.c",
            "model",
        ] {
            files::write(&tree.path(name), "stock\n").unwrap();
        }
        let cook = |name: &str| {
            let recipe = dir.path().join(name);
            let patch = format!("--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n-stock\n+ours\n");
            files::write(&recipe.join("hooks.patch"), patch).unwrap();
            files::write(&recipe.join(format!("overlay/new-{name}")), "new\n").unwrap();
            apply(&tree, &recipe, &tree.path("model")).unwrap();
            ["a.c", "b.c", "new-a.c", "new-b.c"]
                .map(|name| files::read_text(&tree.path("src").join(name)).unwrap_or_default())
        };
        assert_eq!(cook("a.c"), ["ours\n", "stock\n", "new\n", ""]);
        assert_eq!(cook("b.c"), ["stock\n", "ours\n", "", "new\n"]);
    }
}
