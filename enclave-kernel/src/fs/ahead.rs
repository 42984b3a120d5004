//! Read-ahead from a remote server. Parts of a file are asked for long before they are needed, so that many are
//! on their way at once, and the link's delay is paid only for the first.

use core::ops::Range;

use vmpl_outside::{MAX_PAYLOAD, Request};

use super::contents::{MAX_FILL, frames_of};
use crate::outside::{Handle, Pending};
use crate::prelude::*;

const PART: u64 = MAX_PAYLOAD as u64;
/// Of one reader: 6 MiB, which fills a link of 600 MiB/s at 10 ms.
const MAX_DEPTH: u64 = 64;
/// Parts that nobody has come for may pile up to so many readers' worth, and are then all dropped.
const READERS: u64 = 3;

struct Part {
    /// It keeps the address in the key from being used again.
    _node: Weak<Inode>,
    version: u64,
    bytes: Rc<Pending>,
}

/// By the file and the number of the part.
#[derive(Default)]
pub struct Ahead(RefCell<BTreeMap<(*const Inode, u64), Part>>);

impl Ahead {
    pub fn clear(&self) {
        self.0.take();
    }

    /// The program has written these `bytes` of `node`.
    pub(super) fn forget(&self, node: &Rc<Inode>, bytes: Range<u64>) {
        for number in bytes.start / PART..bytes.end.div_ceil(PART) {
            self.0.borrow_mut().remove(&(Rc::as_ptr(node), number));
        }
    }
}

/// The pages that come with `page`.
pub fn part_around(page: u64) -> Range<u64> {
    let first = page - page % MAX_FILL;
    first..first + MAX_FILL
}

impl Kernel {
    /// Adds the part around `page` to the cache, and asks for so many `before` and `after` it. Returns whether
    /// it has come as it should. If not, a plain request will show why.
    pub(super) fn fill_ahead(
        &self,
        node: &Rc<Inode>,
        handle: &Handle,
        page: u64,
        before: u64,
        after: u64,
    ) -> Result<bool> {
        self.reserve_memory()?;
        let (contents, wanted, size) = (node.contents(), page / MAX_FILL, node.size());
        let (version, key) = (contents.version.get(), |number| (Rc::as_ptr(node), number));
        // A job with little memory must not run out of it for this.
        let depth = MAX_DEPTH.min(self.system.memory / PART / 8 / READERS);
        let others = (wanted + 1..=wanted + after.min(depth))
            .chain(wanted.saturating_sub(before.min(depth))..wanted);
        let others = others.filter(|it| it * PART < size && contents.get(it * MAX_FILL).is_none());
        let mut parts = self.fs.ahead.0.borrow_mut();
        if parts.len() as u64 > READERS * depth {
            parts.clear();
        }
        for number in [wanted].into_iter().chain(others) {
            if parts
                .get(&key(number))
                .is_none_or(|it| it.version != version)
            {
                let (handle, offset) = (handle.id, Some(number * PART));
                let bytes = self.link.call_early(Request::Read {
                    handle,
                    offset,
                    len: MAX_PAYLOAD,
                });
                parts.insert(
                    key(number),
                    Part {
                        _node: Rc::downgrade(node),
                        version,
                        bytes,
                    },
                );
            }
        }
        let part = parts.remove(&key(wanted)).expect("it has been asked for");
        drop(parts);
        let expected = size.saturating_sub(wanted * PART).min(PART);
        let came = self
            .link
            .wait_for(&part.bytes)
            .is_ok_and(|it| it.len() as u64 == expected);
        if let Some(Ok(mut bytes)) = Rc::into_inner(part.bytes)
            .and_then(Pending::into_inner)
            .filter(|_| came)
        {
            self.add_pages(
                node,
                wanted * MAX_FILL,
                frames_of(Bytes::from_mut(&mut bytes)),
            );
        }
        Ok(came)
    }
}
