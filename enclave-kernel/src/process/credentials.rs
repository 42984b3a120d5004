//! Users and groups. All threads of a process have the same, and user 0 has every privilege that
//! there is in here. Outside, the server can do no more than the user who started it.

use linux_raw_sys::general::{S_IFDIR, S_IFMT};
use vmpl_outside::{Attributes, Launch};

use crate::fs::EXECUTE;
use crate::prelude::*;

const MAX_GROUPS: u32 = 1 << 16;
/// In an argument: leave this one as it is.
const KEEP: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
}

#[derive(Clone, Default)]
pub struct Credentials {
    pub user: Ids,
    pub group: Ids,
    groups: Rc<[u32]>,
}

/// Which of the two a call is about.
#[derive(Clone, Copy)]
pub enum Whose {
    User,
    Group,
}

impl Credentials {
    pub(super) fn new(launch: &Launch) -> Self {
        let [user, group] = [launch.uid, launch.gid].map(|id| Ids {
            real: id,
            effective: id,
            saved: id,
        });
        Self {
            user,
            group,
            groups: launch.groups[..].into(),
        }
    }

    pub fn is_root(&self) -> bool {
        self.user.effective == 0
    }

    pub fn owns(&self, uid: u32) -> bool {
        self.is_root() || self.user.effective == uid
    }

    /// By the effective ids, or by the real ones.
    pub fn is_in(&self, gid: u32, as_real: bool) -> bool {
        gid == if as_real {
            self.group.real
        } else {
            self.group.effective
        } || self.groups.contains(&gid)
    }

    /// `rights` are bits of a mode.
    pub fn may(&self, file: &Attributes, rights: u32, as_real: bool) -> bool {
        let given = match if as_real {
            self.user.real
        } else {
            self.user.effective
        } {
            0 if file.mode & S_IFMT == S_IFDIR || file.mode & 0o111 != 0 => return true,
            0 => !EXECUTE,
            uid if uid == file.uid => file.mode >> 6,
            _ if self.is_in(file.gid, as_real) => file.mode >> 3,
            _ => file.mode,
        };
        rights & !given == 0
    }

    pub fn may_signal(&self, other: &Self) -> bool {
        self.is_root()
            || [self.user.real, self.user.effective]
                .iter()
                .any(|it| [other.user.real, other.user.saved].contains(it))
    }

    pub(super) fn on_exec(&mut self) {
        (self.user.saved, self.group.saved) = (self.user.effective, self.group.effective);
    }

    pub fn of(&mut self, whose: Whose) -> &mut Ids {
        match whose {
            Whose::User => &mut self.user,
            Whose::Group => &mut self.group,
        }
    }
}

impl Task<'_> {
    pub fn ids(&self, whose: Whose) -> Ids {
        *self.process.credentials.borrow_mut().of(whose)
    }

    pub fn sys_getresid(&self, whose: Whose, places: [Address; 3]) -> Result {
        let Ids {
            real,
            effective,
            saved,
        } = self.ids(whose);
        places
            .into_iter()
            .zip([real, effective, saved])
            .try_for_each(|(place, id)| self.put(place, &id))
    }

    pub fn sys_setresid(&self, whose: Whose, wanted: [u32; 3]) -> Result {
        let mut credentials = self.process.credentials.borrow_mut();
        let (is_root, ids) = (credentials.is_root(), credentials.of(whose));
        let held = [KEEP, ids.real, ids.effective, ids.saved];
        require(is_root || wanted.iter().all(|id| held.contains(id)), EPERM)?;
        for (id, new) in [&mut ids.real, &mut ids.effective, &mut ids.saved]
            .into_iter()
            .zip(wanted)
        {
            *id = if new == KEEP { *id } else { new };
        }
        Ok(())
    }

    pub fn sys_setid(&self, whose: Whose, id: u32) -> Result {
        require(id != KEEP, EINVAL)?;
        let others = if self.process.credentials.borrow().is_root() {
            id
        } else {
            KEEP
        };
        self.sys_setresid(whose, [others, id, others])
    }

    pub fn sys_setreid(&self, whose: Whose, real: u32, effective: u32) -> Result {
        let old = self.ids(whose);
        let is_saved = real != KEEP || effective != KEEP && effective != old.real;
        let saved = if effective == KEEP {
            old.effective
        } else {
            effective
        };
        self.sys_setresid(
            whose,
            [real, effective, if is_saved { saved } else { KEEP }],
        )
    }

    pub fn sys_getgroups(&self, room: i32, into: Address) -> Result<usize> {
        let groups = self.process.credentials.borrow().groups.clone();
        if room != 0 {
            require(
                usize::try_from(room).is_ok_and(|it| it >= groups.len()),
                EINVAL,
            )?;
            self.put(into, &groups[..])?;
        }
        Ok(groups.len())
    }

    pub fn sys_setgroups(&self, count: u32, array: Address) -> Result {
        require(self.process.credentials.borrow().is_root(), EPERM)?;
        require(count <= MAX_GROUPS, EINVAL)?;
        let groups = self.get_array::<u32>(array, count as usize)?;
        self.process.credentials.borrow_mut().groups = groups.into();
        Ok(())
    }

    /// No process has a capability that it could list or pass on.
    pub fn sys_capget(&self, header: Address, into: Address) -> Result {
        const VERSION: u32 = 0x2008_0522;
        if self.get::<u32>(header)? != VERSION {
            self.put(header, &VERSION)?;
            return require(into == Address::NULL, EINVAL);
        }
        self.put_optional(into, &[0_u32; 6])
    }
}
