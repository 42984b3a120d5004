//! The settings that refuse calls by their arguments.

use libc::c_int;
use vmpl_filter::Action;
use vmpl_policy::{Call, Check, Constants, Op, quote};

use super::{Selection, boolean, words};
use crate::draft::deny;

const CLONE_NEWTIME: c_int = 0x80;
const NAMESPACES: [(&str, c_int); 8] = [
    ("cgroup", libc::CLONE_NEWCGROUP),
    ("ipc", libc::CLONE_NEWIPC),
    ("mnt", libc::CLONE_NEWNS),
    ("net", libc::CLONE_NEWNET),
    ("pid", libc::CLONE_NEWPID),
    ("time", CLONE_NEWTIME),
    ("user", libc::CLONE_NEWUSER),
    ("uts", libc::CLONE_NEWUTS),
];

#[derive(Default)]
pub(super) struct Restrictions {
    families: Option<Selection<u64>>,
    namespaces: Option<Selection<c_int>>,
    realtime: bool,
    set_id: bool,
    personality: bool,
}

impl Restrictions {
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let (inverted, words) = words(value);
        match key {
            "RestrictRealtime" => self.realtime = boolean(value)?,
            "RestrictSUIDSGID" => self.set_id = boolean(value)?,
            "LockPersonality" => self.personality = boolean(value)?,
            "RestrictAddressFamilies" if value.is_empty() => self.families = None,
            "RestrictAddressFamilies" if value == "none" => self.families = Some(fresh(false)),
            "RestrictAddressFamilies" => {
                let families: Result<Vec<_>, _> = words.into_iter().map(family).collect();
                Selection::update(&mut self.families, inverted, families?);
            }
            _ if value.is_empty() => self.namespaces = None,
            _ => match boolean(value) {
                Ok(restricted) => self.namespaces = Some(fresh(!restricted)),
                Err(_) => {
                    let flags: Result<Vec<_>, _> = words.into_iter().map(namespace).collect();
                    Selection::update(&mut self.namespaces, inverted, flags?);
                }
            },
        }
        Ok(())
    }

    pub fn cases(&self, call: Call) -> Vec<(Vec<Check>, Action)> {
        let on = |name, op| {
            (
                call.param_index(name).expect("the call has the argument"),
                op,
            )
        };
        let eperm = |checks: &[Check]| (checks.to_vec(), deny(libc::EPERM));
        let set_id = || on("mode", Op::AnyBits((libc::S_ISUID | libc::S_ISGID).into()));
        let forbidden = self.forbidden_namespaces();
        let in_clone = forbidden & !bits(CLONE_NEWTIME);
        match call.name() {
            "socket" => Vec::from_iter(self.families.as_ref().and_then(|families| {
                let listed = Vec::from_iter(families.listed.iter().copied());
                let checks = match (families.inverted, listed.is_empty()) {
                    (true, true) => return None,
                    (false, true) => Vec::new(),
                    (true, false) => vec![on("family", Op::OneOf(listed))],
                    (false, false) => vec![on("family", Op::NoneOf(listed))],
                };
                Some((checks, deny(libc::EAFNOSUPPORT)))
            })),
            "clone" if in_clone != 0 => vec![eperm(&[on("flags", Op::AnyBits(in_clone))])],
            "unshare" if forbidden != 0 => vec![eperm(&[on("flags", Op::AnyBits(forbidden))])],
            // With 0, it joins a namespace of any type.
            "setns" if forbidden != 0 => vec![
                eperm(&[on("flags", Op::OneOf(vec![0]))]),
                eperm(&[on("flags", Op::AnyBits(forbidden))]),
            ],
            "clone3" if forbidden != 0 => vec![(Vec::new(), deny(libc::ENOSYS))],
            "sched_setscheduler" if self.realtime => {
                let ordinary = [libc::SCHED_OTHER, libc::SCHED_BATCH, libc::SCHED_IDLE].map(bits);
                vec![eperm(&[on("policy", Op::NoneOf(ordinary.into()))])]
            }
            "personality" if self.personality => vec![eperm(&[on("persona", Op::NoneOf(vec![0]))])],
            "chmod" | "fchmod" | "fchmodat" | "fchmodat2" | "creat" | "mkdir" | "mkdirat"
            | "mknod" | "mknodat"
                if self.set_id =>
            {
                vec![eperm(&[set_id()])]
            }
            "open" | "openat" if self.set_id => {
                vec![eperm(&[
                    on("flags", Op::AnyBits(bits(libc::O_CREAT))),
                    set_id(),
                ])]
            }
            "openat2" if self.set_id => vec![(Vec::new(), deny(libc::ENOSYS))],
            _ => Vec::new(),
        }
    }

    fn forbidden_namespaces(&self) -> u64 {
        let forbidden = |flag: &c_int| self.namespaces.as_ref().is_some_and(|n| !n.contains(flag));
        NAMESPACES
            .iter()
            .map(|n| n.1)
            .filter(forbidden)
            .map(bits)
            .sum()
    }
}

/// Everything if it is inverted, and else nothing.
fn fresh<T>(inverted: bool) -> Selection<T> {
    Selection {
        inverted,
        listed: Default::default(),
    }
}

fn bits(value: c_int) -> u64 {
    value.cast_unsigned().into()
}

fn family(name: &str) -> Result<u64, String> {
    let found = Constants::any(name).filter(|(known, _)| known.starts_with("AF_"));
    let number = found.and_then(|(_, number)| number.try_into().ok());
    number.ok_or_else(|| format!("unknown address family {}", quote(name)))
}

fn namespace(name: &str) -> Result<c_int, String> {
    let found = NAMESPACES.iter().find(|(known, _)| *known == name);
    found
        .map(|n| n.1)
        .ok_or_else(|| format!("unknown type of namespace {}", quote(name)))
}
