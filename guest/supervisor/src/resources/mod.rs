//! `[files]`, `[net]`, `[limits]` and `jit = false`: what the supervisor prepares for Linux to enforce.

mod cgroup;
mod coverage;
mod denied;
mod launch;
mod paths;

use std::os::fd::OwnedFd;

use rustix::process::Pid;
use vmpl_confine::{Ports, Restrictions};
use vmpl_error::Error;
use vmpl_policy::{Endpoints, Limits, Policy, Protocol, Size};
use vmpl_wire::plan::{Mode, Sandbox};

use super::outcome::Cause;
pub use cgroup::Cgroup;
pub use coverage::Coverage;
pub use denied::{DenyList, enforce_deny_list};
pub use launch::prepare_launch;
pub use paths::check_paths;

pub struct Resources {
    restrictions: Restrictions,
    cgroup: Option<Cgroup>,
    pinned: Vec<OwnedFd>,
    limits: Limits,
    image_limits: Limits,
}

impl Resources {
    /// With `measures`, the sandbox's memory is counted.
    pub fn prepare(policy: &Policy, options: &Sandbox, measures: bool) -> Result<Self, Error> {
        check_paths(policy, "")?;
        policy.image().map(|it| check_paths(it, "")).transpose()?;
        // Linux sees only an enclave's carriers. Its kernel counts the program's tasks.
        let limits = Limits {
            tasks: policy.limits.tasks.filter(|_| !options.enclave),
            ..policy.limits
        };
        let cgroup = limits
            .need_cgroup()
            .then(|| Cgroup::create(&limits, measures));
        let cgroup = cgroup.transpose()?;
        let mut restrictions = enforced(policy, options.mode);
        if let Some(image) = policy.image().map(self::restrictions) {
            restrictions.bind(image);
        }
        restrictions.cgroup = cgroup.as_ref().map(|cgroup| cgroup.path().into());
        restrictions.limits_cpu_time = limits.cpu_time.is_some();
        let meter = (measures && cgroup.is_none()).then(Cgroup::meter).flatten();
        restrictions.meter = meter.as_ref().map(|meter| meter.path().into());
        Ok(Self {
            restrictions,
            cgroup: cgroup.or(meter),
            pinned: Vec::new(),
            limits: policy.limits,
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

    pub fn peak_memory(&self) -> Option<u64> {
        self.cgroup.as_ref()?.peak_memory()
    }

    pub fn lacked_memory(&self) -> bool {
        self.cgroup.as_ref().is_some_and(|it| it.memory_kills() > 0)
    }

    /// The closing line, if `cause` is a limit that the module enforces.
    pub(super) fn describe(&self, cause: Cause) -> Option<String> {
        describe_limit(cause, self.limits, self.image_limits)
    }

    /// Removes the cgroup of a sandbox that has ended, and returns the closing lines. An enclave's
    /// kernel has refused `refused_tasks`.
    pub fn finish(self, refused_tasks: u64) -> Vec<String> {
        let mut lines = self
            .cgroup
            .map(|cgroup| cgroup.finish(&self.image_limits))
            .unwrap_or_default();
        lines.extend(describe_refused_tasks(self.limits, refused_tasks));
        lines
    }
}

/// The closing line, if `cause` is the limit on processor time or that on disk.
pub(super) fn describe_limit(cause: Cause, ours: Limits, image: Limits) -> Option<String> {
    let (limit, is_images) = match cause {
        Cause::Cpu => (
            format!(
                "{} of processor time",
                humantime::format_duration(ours.cpu_time?)
            ),
            ours.cpu_time == image.cpu_time,
        ),
        Cause::Disk => (
            format!("{} written to files", Size(ours.disk?)),
            ours.disk == image.disk,
        ),
        _ => return None,
    };
    Some(format!(
        "the sandbox reached its limit of {limit}{}",
        cgroup::origin(is_images)
    ))
}

/// The closing line, if an enclave's kernel has refused any.
pub(super) fn describe_refused_tasks(limits: Limits, count: u64) -> Option<String> {
    let tasks = limits.tasks.filter(|_| count > 0)?;
    let refused = cgroup::counted(count, "new process or thread", "new processes or threads");
    Some(format!(
        "the enclave reached its limit of {}, and refused {refused}",
        cgroup::counted(tasks.into(), "task", "tasks")
    ))
}

/// What holds of the sandbox's own `policy` in `mode`.
pub(super) fn enforced(policy: &Policy, mode: Mode) -> Restrictions {
    match mode {
        Mode::Enforce => restrictions(policy),
        Mode::Audit | Mode::Learn => Restrictions::default(),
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
        ..Restrictions::default()
    }
}

fn ports(endpoints: &Endpoints) -> Option<Ports> {
    (!endpoints.any).then(|| endpoints.ports(Protocol::Tcp).collect())
}
