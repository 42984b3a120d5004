//! Puts the skeleton, the shares and the terminal together to what the program sees.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use vmpl_outside::Rules;
use vmpl_server::{Access, Root, View};
use vmpl_supervisor::remote::Tree;

use super::skeleton::Skeleton;
use super::terminal::Terminals;
use crate::options;
use crate::shares::Shares;

/// It lacks the policy's rules.
pub fn make(
    shares: &Shares,
    skeleton: &Skeleton,
    terminals: &Terminals,
    key: &Path,
    disk: Option<u64>,
) -> View {
    let shared = shares.served().map(|(path, access)| Root {
        path: path.into(),
        source: path.into(),
        access: match access {
            options::Access::Static => Access::Static,
            options::Access::ReadOnly | options::Access::Scratch => Access::ReadOnly,
            options::Access::ReadWrite => Access::ReadWrite,
        },
    });
    let own = skeleton.roots();
    let named = shares.directories.keys().filter(|it| shares.is_named(it));
    let named = named.chain(own.iter().map(|it| &it.source));
    let mut view = View {
        named: BTreeSet::from_iter(named.cloned()),
        roots: own
            .into_iter()
            .chain(shared)
            .chain(terminals.roots())
            .collect(),
        hidden: shares.hidden.clone(),
        protected: shares.protected.clone(),
        protect_git: shares.protect_git,
        work_trees: shares.work_trees.clone(),
        disk,
        keyboard: terminals.keyboard(),
        ..View::default()
    };
    // The temporary files may lie in a share.
    view.hidden.insert(skeleton.top().into());
    // The key is hidden by its name. This closes its other hard links.
    let real = key.canonicalize().map(|it| it.into_os_string().into_vec());
    view.rules.push(Rules {
        denied: Vec::from_iter(real),
        ..Rules::default()
    });
    view
}

/// The same, for the supervisor.
pub fn tree(view: &View, home: PathBuf, toolchains: Vec<PathBuf>) -> Tree {
    let roots = view.roots.iter();
    Tree {
        roots: roots
            .map(|it| (it.path.clone(), it.source.clone()))
            .collect(),
        hidden: view.hidden.clone(),
        home,
        toolchains,
    }
}
