//! `[files]`, by the program's paths. What `deny` names is also known by its inode, under any other name.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FileType, Statx, StatxFlags};
use rustix::io::{Errno, Result};
use vmpl_outside::{FileOp, Rules, is_within};
use vmpl_protection::host::{self, Inode};

use super::View;

pub struct Policy {
    layers: Vec<Rules>,
    links: Vec<PathBuf>,
    /// What is denied at the launch, and the files beneath that have other links. The time of birth tells each
    /// from a later use of its number.
    closed: HashSet<(Inode, (i64, u32))>,
}

/// Where we have what lies at and beneath the program's `path`. A file that is in no root may have a link in one.
fn sources(view: &View, path: &Path) -> Vec<PathBuf> {
    let around = view.roots.iter().filter_map(|root| {
        let rest = path.strip_prefix(&root.path).ok()?;
        Some(root.source.iter().chain(rest).collect())
    });
    let beneath = view.roots.iter().filter(|it| it.path.starts_with(path));
    let mut all = Vec::from_iter(around.chain(beneath.map(|it| it.source.clone())));
    all.push(path.into());
    all.sort();
    all.dedup();
    all
}

impl Policy {
    pub fn new(view: &View) -> Self {
        let denied = view.rules.iter().flat_map(|it| &it.denied);
        let tops = denied.flat_map(|it| sources(view, OsStr::from_bytes(it).as_ref()));
        let mut pending = Vec::from_iter(tops.map(|path| (path, true)));
        let mut closed = HashSet::new();
        while let Some((path, is_top)) = pending.pop() {
            let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
            let Ok(stat) = fs::statx(CWD, &path, AtFlags::SYMLINK_NOFOLLOW, wanted) else {
                continue;
            };
            let is_directory = host::kind(&stat) == FileType::Directory;
            if is_top || !is_directory && stat.stx_nlink > 1 {
                closed.insert((Inode::of(&stat), host::birth(&stat)));
            }
            if is_directory {
                let entries = path.read_dir().into_iter().flatten().flatten();
                pending.extend(entries.map(|it| (it.path(), false)));
            }
        }
        Self {
            layers: view.rules.clone(),
            links: view.denied_links.iter().cloned().collect(),
            closed,
        }
    }

    pub fn is_closed(&self, stat: &Statx) -> bool {
        self.closed.contains(&(Inode::of(stat), host::birth(stat)))
    }

    /// `is_closed` says that the file, or a directory above it, [is](Self::is_closed).
    pub fn check(&self, op: FileOp, path: &[u8], is_closed: bool) -> Result<()> {
        let is_allowed = !is_closed && self.layers.iter().all(|it| it.allows(op, path));
        is_allowed.then_some(()).ok_or(Errno::ACCESS)
    }

    /// To move or replace such a directory or link would take the denied path away from its file.
    pub fn leads_to_denied(&self, path: &[u8]) -> bool {
        let denied = self.layers.iter().flat_map(|it| &it.denied);
        let links = self.links.iter().map(|it| it.as_os_str().as_bytes());
        (denied.map(Vec::as_slice).chain(links)).any(|it| is_within(it, path))
    }

    /// Whether anything at or beneath `from` would gain a right at `to`. Whoever may take a name away may read
    /// and write all beneath it, so that leaves the right to execute.
    pub fn would_gain(&self, from: &[u8], to: &[u8]) -> bool {
        self.layers.iter().any(|rules| {
            let grants = rules.files.iter().flatten();
            let beneath = grants.filter(|it| is_within(&it.path, to));
            let mut rests = beneath.filter_map(|it| it.path.get(to.len()..));
            let gains = |rest: &[u8]| {
                let may = |top: &[u8]| rules.allows(FileOp::Execute, &[top, rest].concat());
                may(to) && !may(from)
            };
            gains(b"") || rests.any(gains)
        })
    }
}
