//! Asks the outside about names, and caches the answers.

use linux_raw_sys::general::{S_IFDIR, S_IFLNK};
use vmpl_bundle::is_name;
use vmpl_outside::{Attributes, MAX_PATH, MAX_PAYLOAD, Reply, Request, Sibling, Stability};

use super::Body;
use super::inode::{Directory, Entry, Kind, Life, kind};
use super::lease::Stamp;
use crate::prelude::*;

impl Kernel {
    /// Caches what the outside has said is in `parent`. `target` is for a link.
    pub(super) fn learn(
        &self,
        parent: &Rc<Inode>,
        name: &[u8],
        attributes: Attributes,
        target: Vec<u8>,
    ) -> Rc<Inode> {
        let node = self.node_for(parent, name, attributes, target);
        self.cache_entry(parent, name, Some(node.clone()), self.stamp_of(&attributes));
        node
    }

    fn node_for(
        &self,
        parent: &Inode,
        name: &[u8],
        attributes: Attributes,
        target: Vec<u8>,
    ) -> Rc<Inode> {
        let old = parent.directory().ok().and_then(|it| it.child(name));
        match (kind(attributes.mode), old) {
            (S_IFDIR, Some(old)) if self.update(&old, attributes) => old,
            (S_IFDIR, _) => {
                self.outside_node(attributes, Body::Directory(Directory::new(Kind::Outside)))
            }
            (S_IFLNK, old) => {
                let is_ours = |old: Rc<Inode>| matches!(&old.body, Body::Link { target: it, is_foreign: false } if *it == target);
                let is_foreign = !old.is_some_and(is_ours);
                self.outside_node(attributes, Body::Link { target, is_foreign })
            }
            _ => self.outside_file(attributes),
        }
    }

    /// It never hides a mount.
    fn cache_entry(&self, parent: &Rc<Inode>, name: &[u8], node: Option<Rc<Inode>>, stamp: Stamp) {
        if let (Ok(directory), true) = (
            parent.directory(),
            parent.is_outside() && !parent.is_mount(name),
        ) {
            self.fs.cache.count_entry();
            directory.is_watched.set(stamp.is_watched());
            let life = Life::Cached(stamp);
            parent.attach(name, Entry { node, life });
        }
    }

    /// For a name that the last call has made or removed.
    pub(super) fn cache_own_entry(&self, parent: &Rc<Inode>, name: &[u8], node: Option<Rc<Inode>>) {
        let is_watched = parent.directory().is_ok_and(|it| it.is_watched.get());
        self.cache_entry(
            parent,
            name,
            node,
            self.stamp(Stability::Changing, is_watched),
        );
    }

    /// Asks what `names` are, each within the one before, and the first within `parent`. The answer
    /// goes to the cache.
    pub(super) fn look_up(&self, parent: &Rc<Inode>, names: &[&[u8]]) -> Result {
        let mut path = parent.path()?;
        let known = path.len();
        for name in names {
            path.extend((path.len() > 1).then_some(b'/'));
            path.extend(*name);
        }
        require(path.len() < MAX_PATH, ENAMETOOLONG)?;
        // While someone else keeps changing files, a whole directory would only be thrown away.
        let changes = self.link.changes.get();
        let siblings =
            self.link.is_remote && self.fs.cache.changes_at_lookup.replace(changes) == changes;
        let request = Request::Lookup {
            path: &path,
            known,
            siblings,
        };
        let limit = if siblings { MAX_PAYLOAD } else { MAX_PATH - 1 };
        let (reply, payload) = self
            .link
            .exchange(request, &[], limit, |reply, it| Ok((reply, it.to_vec())))?;
        let Reply::Found { directories, next } = reply else {
            return Err(self.link.misfit());
        };
        self.link.believe(
            directories < names.len(),
            "a path has more components than were asked about",
        )?;
        let stamp = next.map_or_else(
            |it| self.stamp(it.stability, it.is_watched),
            |it| self.stamp_of(&it),
        );
        let mut parent = parent.clone();
        for name in &names[..directories] {
            let old = parent
                .directory()?
                .child(name)
                .filter(|it| it.is_directory());
            let child = old.unwrap_or_else(|| Inode::unseen(S_IFDIR));
            self.cache_entry(&parent, name, Some(child.clone()), stamp);
            parent = child;
        }
        let mut parts = payload.splitn(1 + usize::from(siblings), |&it| it == 0);
        let (name, text) = (names[directories], parts.next().unwrap_or_default());
        match next.map_err(|it| self.link.checked(it.errno)) {
            Ok(attributes) => self.learn_sibling(
                &parent,
                Sibling {
                    name,
                    attributes,
                    text,
                },
                stamp,
            )?,
            Err(ENOENT) => self.cache_entry(&parent, name, None, stamp),
            Err(errno) => return Err(errno),
        }
        parts.try_for_each(|listing| self.learn_directory(&parent, listing))
    }

    fn learn_sibling(&self, parent: &Rc<Inode>, it: Sibling, stamp: Stamp) -> Result {
        let is_link = kind(it.attributes.mode) == S_IFLNK;
        let is_whole =
            is_link != it.text.is_empty() && !it.text.contains(&0) && it.text.len() < MAX_PATH;
        self.link
            .believe(is_whole, "a link has an impossible text")?;
        let node = self.node_for(
            parent,
            it.name,
            self.checked(it.attributes)?,
            it.text.into(),
        );
        self.cache_entry(parent, it.name, Some(node), stamp);
        Ok(())
    }

    /// `listing` has all of it, so that no other name need be asked about.
    fn learn_directory(&self, node: &Rc<Inode>, listing: &[u8]) -> Result {
        let malformed = || self.link.caught("a directory lists an impossible name");
        let (attributes, mut rest) = postcard::take_from_bytes(listing).map_err(|_| malformed())?;
        self.update(node, self.checked(attributes)?);
        let stamp = self.stamp_of(&attributes);
        while !rest.is_empty() {
            self.reserve_memory()?;
            let next = postcard::take_from_bytes::<Sibling>(rest).ok();
            let (sibling, after) = next.filter(|it| is_name(it.0.name)).ok_or_else(malformed)?;
            self.learn_sibling(node, sibling, stamp)?;
            rest = after;
        }
        let directory = node.directory()?;
        let entries = directory.entries.borrow();
        let is_gone =
            |it: &(&Vec<u8>, &Entry)| matches!(it.1.life, Life::Cached(old) if old != stamp);
        let gone = Vec::from_iter(entries.iter().filter(is_gone).map(|it| it.0.clone()));
        drop(entries);
        gone.iter().for_each(|name| directory.detach(name));
        directory.listed.set(Some(stamp));
        Ok(())
    }
}
