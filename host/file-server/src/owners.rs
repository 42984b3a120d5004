//! Translates between the users and groups of the host and of the guest.

use std::io::Result;

use rustix::fs::{Gid, Statx, Uid};
use rustix::process::{getegid, geteuid, getgroups};

/// What a user namespace shows for an owner that it does not map.
const OVERFLOW_ID: u32 = 65534;

pub struct Owners {
    pub uid: u32,
    pub gid: u32,
    /// The caller's other groups.
    pub groups: Vec<u32>,
    /// Whether a user namespace hides every owner but the caller.
    pub hidden: bool,
}

impl Owners {
    pub fn of_caller(in_namespace: bool) -> Result<Self> {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let groups = getgroups()?.into_iter().map(Gid::as_raw);
        Ok(Self {
            uid,
            gid,
            groups: groups.filter(|&group| group != gid).collect(),
            hidden: in_namespace && uid != 0,
        })
    }

    /// The user and group that the guest sees, and by which its kernel grants access.
    pub fn shown(&self, stat: &Statx) -> (u32, u32) {
        let is_hidden = |id, own| self.hidden && id == OVERFLOW_ID && own != OVERFLOW_ID;
        // A hidden group may be one of the caller's. Let the guest try: the host will decide.
        let group_helps = (stat.stx_mode >> 3) & !stat.stx_mode & 0o7 != 0;
        let gid = match is_hidden(stat.stx_gid, self.gid) {
            true if group_helps && !self.groups.is_empty() => self.gid,
            true => 0,
            false => stat.stx_gid,
        };
        match is_hidden(stat.stx_uid, self.uid) {
            true => (0, gid),
            false => (stat.stx_uid, gid),
        }
    }

    /// The part of a change of owner that takes effect. Only root can give a file away; for any
    /// other caller, whoever acts in the guest is that caller.
    pub fn applied(&self, uid: Option<u32>, gid: Option<u32>) -> (Option<Uid>, Option<Gid>) {
        let is_root = self.uid == 0;
        let is_ours = |gid| gid == self.gid || !self.hidden && self.groups.contains(&gid);
        let uid = uid.filter(|&uid| uid != u32::MAX && is_root);
        let gid = gid.filter(|&gid| gid != u32::MAX && (is_root || is_ours(gid)));
        (uid.map(Uid::from_raw), gid.map(Gid::from_raw))
    }
}
