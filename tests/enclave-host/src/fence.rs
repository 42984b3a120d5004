//! Keeps the server within one directory, whatever a fuzzed kernel asks of it.

use linux_raw_sys::general::{S_IFBLK, S_IFCHR, S_IFMT};
use vmpl_outside::{Change, NewNode, Request, Target};

use crate::queue::Packet;

const MAX_ALLOCATION: u64 = 1 << 20;

fn climbs(path: &[u8]) -> bool {
    path.split(|&it| it == b'/').any(|it| it == b"..")
}

fn paths<'a, 'b>(request: &'b mut Request<'a>) -> Vec<&'b mut &'a [u8]> {
    use Request::*;
    let target = match request {
        Make {
            path,
            node: NewNode::Link(Target::Path(old)),
        } => return vec![path, old],
        Lookup { path, .. } | Make { path, .. } | Remove { path, .. } => return vec![path],
        Rename { from, to, .. } => return vec![from, to],
        Open { target, .. } | Access { target, .. } => target,
        Stat(target) | Change(target, _) | Space(target) => target,
        _ => return Vec::new(),
    };
    match target {
        Target::Path(path) => vec![path],
        Target::Handle(_) => Vec::new(),
    }
}

/// `request` with its paths moved beneath `root`. `None` if it could lead out, or fill the disk.
pub fn confine(root: &[u8], call: Option<u64>, request: &Request) -> Option<Packet> {
    let mut request = request.clone();
    let is_refused = match &mut request {
        Request::Make { node, .. } => match *node {
            NewNode::Symlink(text) => text.starts_with(b"/") || climbs(text),
            NewNode::Plain(mode) => matches!(mode & S_IFMT, S_IFBLK | S_IFCHR),
            _ => false,
        },
        Request::Change(_, Change::Allocate { span, .. }) => span.end > MAX_ALLOCATION,
        Request::Lookup { known, .. } => {
            *known += root.len();
            false
        }
        Request::Socket { .. } => true,
        _ => false,
    };
    let mut moved = Vec::new();
    for path in paths(&mut request) {
        assert!(
            path.starts_with(b"/") && !climbs(path),
            "the kernel sends only plain, absolute paths"
        );
        moved.push([root, *path].concat());
    }
    for (path, new) in paths(&mut request).into_iter().zip(&moved) {
        *path = new;
    }
    (!is_refused).then(|| Packet::request(call, request))
}
