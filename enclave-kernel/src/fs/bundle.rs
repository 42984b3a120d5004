//! The tree of a bundle. Its root is private, and Linux has a say only in the untrusted directories.

use linux_raw_sys::general::{S_IFCHR, S_IFDIR, S_IFREG};
use vmpl_bundle::{DIRECTORY, Manifest, SECRETS};
use vmpl_outside::Time;

use super::contents::{Contents, frames_of};
use super::inode::{Directory, Kind};
use super::{Body, Namespace, Volume};
use crate::prelude::*;

impl Namespace {
    pub fn for_bundle(now: Time) -> Self {
        let body = Body::Directory(Directory::new(Kind::Partial));
        let root = Inode::private(Default::default(), body);
        let this = Self::with_root(root, now);
        let attributes = this.attributes(Volume::Trusted as u64, S_IFDIR | 0o755, Time::default());
        this.root.attributes.replace(attributes);
        let attributes = this.attributes(Volume::Devices as u64, S_IFCHR | 0o666, now);
        this.mount(
            b"/dev/attestation",
            Inode::private(attributes, Body::Attestation),
        );
        this.mount_directory(DIRECTORY, Volume::Trusted, Kind::Partial);
        this
    }

    /// After the trusted files, whose directories these may lie in.
    pub fn mount_rest(&self, manifest: &Manifest) {
        self.mount_directory(SECRETS, Volume::Secrets, Kind::Fixed);
        for it in &manifest.untrusted {
            self.mount(&it.path, Inode::unseen(S_IFDIR));
        }
    }

    fn mount_directory(&self, path: &str, volume: Volume, kind: Kind) {
        let attributes = self.attributes(volume as u64, S_IFDIR | 0o755, Time::default());
        let body = Body::Directory(Directory::new(kind));
        self.mount(path.as_bytes(), Inode::private(attributes, body));
    }
}

impl Kernel {
    pub(crate) fn mount_secret(&self, name: &str, secret: &[u8]) {
        let (mode, contents) = (S_IFREG | 0o400, Contents::default());
        let mut attributes = (self.fs).attributes(Volume::Secrets as u64, mode, self.clock.date());
        (attributes.uid, attributes.gid) = self.system.owner;
        attributes.size = secret.len() as u64;
        let frames = frames_of(Bytes::from_mut(&mut secret.to_vec()));
        contents.pages.replace((0..).zip(frames).collect());
        let node = Inode::private(attributes, Body::File(contents));
        self.fs.mount(format!("{SECRETS}/{name}").as_bytes(), node);
    }
}
