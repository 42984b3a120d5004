//! Chooses the untrusted directories: those that the run wrote to.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use vmpl_bundle::{DIRECTORY, Untrusted};
use vmpl_policy::Enclave;
use vmpl_wire::learned::{FileUse, Op};

use super::{Asked, Run, remark, text};

/// Whoever can change a file with one of these endings controls the program that reads it.
const CODE: [&str; 10] = [
    "js", "mjs", "php", "pl", "pm", "py", "pyc", "rb", "sh", "so",
];
/// No directory of the operator's can take the place of one of these.
const FIXED: [&str; 4] = ["/", "/run", "/tmp", DIRECTORY];

fn is_bytecode(path: &Path) -> bool {
    path.iter().any(|it| it == "__pycache__")
}

/// Returns the paths that the run has made or changed, which are no input of a bundle.
pub(super) fn choose(
    run: &Run,
    asked: &Asked,
    new: &mut Enclave,
    notes: &mut Vec<String>,
) -> BTreeSet<PathBuf> {
    let is_change = |it: &&FileUse| !matches!(it.op, Op::Read | Op::List | Op::Execute);
    let changes = run.uses.iter().filter(is_change);
    let changes = changes.filter(|it| !is_bytecode(&it.path));
    let written =
        BTreeSet::from_iter(changes.map(|it| it.made.as_ref().unwrap_or(&it.path).clone()));

    let mut directories = BTreeMap::<_, Vec<_>>::new();
    for path in written.iter().filter(|it| !run.is_fleeting(it)) {
        let directory = path.parent().filter(|_| !path.is_dir()).unwrap_or(path);
        let is_own = path.starts_with(&run.project);
        let is_beneath = |top: &Path| !is_own && path.starts_with(top);
        // Unless they were shared, the guest's home directory and its `/tmp` are gone with it.
        let is_gone = !path.exists() || directory == Path::new("/tmp");
        let is_scratch =
            is_beneath("/tmp".as_ref()) || run.guest.home.as_deref().is_some_and(is_beneath);
        if !(is_gone && is_scratch) {
            directories.entry(directory).or_default().push(path);
        }
    }

    let code = run.uses.iter().filter(|it| {
        let is_code = it
            .path
            .extension()
            .is_some_and(|it| CODE.iter().any(|end| it == *end));
        it.made.is_none() && (it.op == Op::Execute || it.op == Op::Read && is_code)
    });
    let beside_code = BTreeSet::from_iter(code.flat_map(|it| it.path.ancestors()));
    let mut homeless = Vec::new();
    // A directory comes before those in it.
    for (directory, paths) in directories {
        let place = run.place(directory);
        if new.is_mounted(&place) {
            continue;
        }
        let mut listed = new.trusted.iter().map(|it| &it.path);
        if FIXED.iter().any(|it| place == Path::new(it))
            || beside_code.contains(directory)
            || run.project.starts_with(directory)
            || listed.any(|it| it.starts_with(&place))
        {
            homeless.extend(paths.iter().map(|it| run.name(it)));
            continue;
        }
        new.untrusted.push(Untrusted {
            from: text::written(&place).into(),
            path: place.into_os_string().into_vec(),
        });
    }
    notes.extend(remark(
        "a bundle cannot write in its working directory, or beside its code; have the program write \
         these in /tmp, which is private, or in a directory of their own, and learn again",
        homeless,
    ));
    if asked.is_sealed && !new.untrusted.is_empty() {
        notes.push("once a sealed service has read stdin, it can write only in /tmp".into());
    }
    written
}
