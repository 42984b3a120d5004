//! `[files]`, `[net]`, `[limits]` and `jit = false`: what the supervisor prepares for Linux to enforce.

mod cgroup;
mod coverage;
mod launch;
mod paths;

use std::os::fd::OwnedFd;

use rustix::process::Pid;
use vmpl_confine::{Ports, Restrictions};
use vmpl_error::Error;
use vmpl_policy::{Endpoints, Limits, Policy};
use vmpl_wire::plan::Mode;

pub use cgroup::Cgroup;
pub use coverage::Coverage;
pub use launch::prepare_launch;
pub use paths::check_paths;

pub struct Resources {
    restrictions: Restrictions,
    cgroup: Option<Cgroup>,
    pinned: Vec<OwnedFd>,
    image_limits: Limits,
}

impl Resources {
    pub fn prepare(policy: &Policy, mode: Mode) -> Result<Self, Error> {
        check_paths(policy, "")?;
        policy.image().map(|it| check_paths(it, "")).transpose()?;
        let cgroup = policy
            .limits
            .need_cgroup()
            .then(|| Cgroup::create(&policy.limits));
        let cgroup = cgroup.transpose()?;
        let mut restrictions = match mode {
            Mode::Enforce => restrictions(policy),
            Mode::Audit | Mode::Learn => Restrictions::default(),
        };
        if let Some(image) = policy.image().map(self::restrictions) {
            restrictions.bind(image);
        }
        restrictions.cgroup = cgroup.as_ref().map(|cgroup| cgroup.path().into());
        Ok(Self {
            restrictions,
            cgroup,
            pinned: Vec::new(),
            image_limits: policy.image().map(|image| image.limits).unwrap_or_default(),
        })
    }

    /// For the task that enters.
    pub fn restrictions(&self) -> Restrictions {
        self.restrictions.clone()
    }

    /// Keeps the rules about `/proc` alive, with `first` as its `self`.
    pub fn pin(&mut self, first: Pid) {
        let layers = self.restrictions.layers();
        let grants = layers.flat_map(|layer| layer.files.iter().flatten());
        let pinned = grants.filter_map(|grant| paths::pin(grant.path.as_ref(), first));
        self.pinned = pinned.collect();
    }

    /// Removes the cgroup of a sandbox that has ended, and returns the closing lines.
    pub fn finish(self) -> Vec<String> {
        let lines = self.cgroup.map(|cgroup| cgroup.finish(&self.image_limits));
        lines.unwrap_or_default()
    }
}

fn restrictions(policy: &Policy) -> Restrictions {
    let net = policy.net.as_ref();
    Restrictions {
        files: policy.files.as_ref().map(paths::grants),
        connect: net.and_then(|net| ports(&net.connect)),
        bind: net.and_then(|net| ports(&net.listen)),
        scope_unix_sockets: net.is_some_and(|net| !net.connect.unix && !net.connect.any),
        refuse_udp: net.is_some_and(|net| !net.allows_udp()),
        refuse_routing: net.is_some_and(|net| !net.allows_any_socket()),
        refuse_jit: !policy.code.jit,
        cgroup: None,
        image: None,
    }
}

fn ports(endpoints: &Endpoints) -> Option<Ports> {
    (!endpoints.any).then(|| endpoints.tcp.clone())
}
