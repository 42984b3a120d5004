//! An open directory. Its entries are listed once, when it is read from the start.

use linux_raw_sys::general::{DT_DIR, DT_SOCK, SEEK_CUR, SEEK_SET};
use vmpl_bundle::is_name;
use vmpl_outside::{Listed, Request, Stability};

use super::inode::{Kind, Life};
use crate::outside::Handle;
use crate::prelude::*;

struct Name {
    inode: u64,
    kind: u8,
    name: Vec<u8>,
}

#[derive(Default)]
pub struct Listing {
    names: RefCell<Vec<Name>>,
    position: Cell<u64>,
}

impl Object for Listing {
    fn has_offsets(&self) -> bool {
        true
    }

    fn read(&self, _: &Task, _: &File, _: &mut Buffer, _: Option<u64>) -> Result {
        Err(EISDIR)
    }

    fn seek(&self, _: &Task, _: &File, offset: i64, whence: u32) -> Result<u64> {
        seek_without_end(&self.position, offset, whence)
    }
}

/// For what is made when it is read, and so has no known end.
pub fn seek_without_end(current: &Cell<u64>, offset: i64, whence: u32) -> Result<u64> {
    require(matches!(whence, SEEK_SET | SEEK_CUR), EINVAL)?;
    let base = if whence == SEEK_CUR { current.get() } else { 0 };
    let position = base
        .checked_add_signed(offset)
        .filter(|it| it.cast_signed() >= 0)
        .ok_or(EINVAL)?;
    current.set(position);
    Ok(position)
}

fn name_of(name: &[u8], node: &Inode) -> Name {
    Name {
        inode: node.attributes.borrow().inode.max(1),
        kind: (node.kind() >> 12) as u8,
        name: name.into(),
    }
}

impl Task<'_> {
    pub fn sys_getdents64(&self, fd: u32, into: Address, size: u32) -> Result<usize> {
        /// The inode, the next position, the length and the type.
        const HEADER: usize = 19;
        const MAX_BATCH: usize = 64 << 10;
        let file = self.file(fd)?;
        let listing = file.object_as::<Listing>().ok_or(ENOTDIR)?;
        if listing.position.get() == 0 || listing.names.borrow().is_empty() {
            listing.names.replace(self.list(&file)?);
        }
        let (names, mut position, mut records) =
            (listing.names.borrow(), listing.position.get(), Vec::new());
        for Name { inode, kind, name } in names.get(position as usize..).unwrap_or_default() {
            let (start, len) = (records.len(), (HEADER + name.len() + 1).next_multiple_of(8));
            if start + len > MAX_BATCH.min(size as usize) {
                require(start > 0, EINVAL)?;
                break;
            }
            position += 1;
            for field in [
                inode.as_bytes(),
                position.as_bytes(),
                (len as u16).as_bytes(),
                &[*kind],
                name,
            ] {
                records.extend_from_slice(field);
            }
            records.resize(start + len, 0);
        }
        self.put(into, &records[..])?;
        listing.position.set(position);
        Ok(records.len())
    }

    fn list(&self, file: &File) -> Result<Vec<Name>> {
        let (node, directory) = (&file.inode, file.inode.directory()?);
        require(directory.name.borrow().is_some(), ENOENT)?;
        require(!matches!(directory.kind, Kind::Damaged), EIO)?;
        let parent = directory.parent().unwrap_or(node.clone());
        let mut names = vec![
            name_of(b".", node),
            Name {
                kind: DT_DIR as u8,
                ..name_of(b"..", &parent)
            },
        ];
        if let Some(handle) = &file.at.handle {
            match self.list_cached(node) {
                Some(cached) => names.extend(cached),
                None => self.list_outside(handle, &mut names)?,
            }
            return Ok(names);
        }
        let entries = directory.entries.borrow();
        names.extend(
            entries
                .iter()
                .filter_map(|(name, entry)| Some(name_of(name, entry.node.as_ref()?))),
        );
        if let Kind::Proc(listing) = &directory.kind {
            let generated = self.proc_names(listing).into_iter();
            names.extend(
                generated.filter_map(|name| {
                    Some(name_of(&name, &*self.proc_child(node, listing, &name)?))
                }),
            );
        }
        Ok(names)
    }

    /// A remote server sends a small directory whole with any lookup in it, with the attributes that the program
    /// will want next.
    fn list_cached(&self, node: &Rc<Inode>) -> Option<Vec<Name>> {
        let (kernel, directory, now) =
            (self.kernel, node.directory().ok()?, self.kernel.clock.now());
        let is_listed = || {
            directory
                .listed
                .get()
                .is_some_and(|it| kernel.holds(it, now))
        };
        let attributes = *node.attributes.borrow();
        if !is_listed() && (attributes.is_watched || attributes.stability == Stability::Static) {
            kernel.look_up(node, &[b"#"]).ok()?;
        }
        is_listed().then_some(())?;
        let (entries, mut names) = (directory.entries.borrow(), Vec::new());
        for (name, entry) in entries.iter() {
            if matches!(entry.life, Life::Cached(stamp) if !kernel.holds(stamp, now)) {
                return None;
            }
            names.extend(entry.node.as_ref().map(|it| name_of(name, it)));
        }
        Some(names)
    }

    fn list_outside(&self, handle: &Handle, names: &mut Vec<Name>) -> Result {
        let link = &self.kernel.link;
        for restart in core::iter::once(true).chain(core::iter::repeat(false)) {
            self.kernel.reserve_memory()?;
            let batch = link.fetch(Request::List {
                handle: handle.id,
                restart,
            })?;
            let mut rest = &batch[..];
            while !rest.is_empty() {
                // A name such as `../x` would lead a program that walks the tree out of it.
                let entry = postcard::take_from_bytes::<Listed>(rest).ok();
                let entry =
                    entry.filter(|(it, _)| is_name(it.name) && u32::from(it.kind) <= DT_SOCK);
                let (Listed { inode, kind, name }, after) =
                    entry.ok_or_else(|| link.caught("a directory lists an impossible name"))?;
                names.push(Name {
                    inode,
                    kind,
                    name: name.into(),
                });
                rest = after;
            }
            if batch.len() < vmpl_outside::MAX_PAYLOAD / 2 {
                break;
            }
        }
        Ok(())
    }
}
