//! What `[files]` allows. The kernel asks before it acts, and a worker's server asks again.

use crate::{FileOp, Grant, Rules};

/// Whether `path` is `top`, or lies beneath it.
pub fn is_within(path: &[u8], top: &[u8]) -> bool {
    let rest = path.strip_prefix(top.strip_suffix(b"/").unwrap_or(top));
    matches!(rest, Some([] | [b'/', ..]))
}

fn allows(grant: &Grant, op: FileOp, path: &[u8]) -> bool {
    let start = grant.made_from.and(grant.path.strip_suffix(b"*"));
    let is_covered = start.map_or(is_within(path, &grant.path), |it| path.starts_with(it));
    let leads_there =
        grant.made_from.is_some_and(|it| path.len() > it) && is_within(&grant.path, path);
    // Otherwise the right to a name comes with its directory.
    let has_name = is_covered && (grant.made_from.is_some() || path != grant.path);
    match op {
        FileOp::Read => is_covered,
        FileOp::List => is_covered || leads_there,
        FileOp::Execute => is_covered && grant.execute,
        FileOp::Create => (has_name || leads_there) && grant.write,
        FileOp::Remove | FileOp::Link => has_name && grant.write,
        _ => is_covered && grant.write,
    }
}

impl Rules {
    /// `path` is absolute, and free of links.
    pub fn allows(&self, op: FileOp, path: &[u8]) -> bool {
        let grants = self.files.as_ref();
        !self.denied.iter().any(|it| is_within(path, it))
            && grants.is_none_or(|it| it.iter().any(|grant| allows(grant, op, path)))
    }
}
