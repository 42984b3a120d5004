//! The policy: `[syscalls]` by the proxy's evaluator, and `[files]` and `[net]` by path and port.
//!
//! The server is under the same `[files]` and `[net]`, since it does not trust this kernel either.

mod report;

use core::ops::RangeInclusive;

use syscalls::x86_64::Sysno;
use vmpl_abi::device::{ACTION_ALLOW, ACTION_DENY, ACTION_KILL, ACTION_LOG};
use vmpl_filter::{Action, Filter, Verdict};
use vmpl_outside::{Disclosure, Ending, FileOp, Rules, Used};

use crate::fs::Location;
use crate::prelude::*;

/// Linux answers these in the vDSO, where no policy sees them.
pub fn is_unjudged(number: u32) -> bool {
    use Sysno::*;
    [clock_gettime, clock_getres, gettimeofday, time, getcpu]
        .iter()
        .any(|&it| it as u32 == number)
}

impl Task<'_> {
    /// Whether the call may go ahead.
    pub fn judge(&self, number: u32, args: &[u64; 6]) -> Result {
        if is_unjudged(number) {
            return Ok(());
        }
        let policy = &self.kernel.policy;
        let verdict = Filter::parse(&policy.filter)
            .map_or(Verdict::MALFORMED, |it| it.judge(number.into(), args));
        let (action, errno, result) = match verdict.action {
            Action::Allow if policy.disclosure != Disclosure::Everything => return Ok(()),
            Action::Allow => (ACTION_ALLOW, 0, Ok(())),
            Action::Log => (ACTION_LOG, 0, Ok(())),
            Action::Deny(errno) => (ACTION_DENY, errno, Err(Errno(errno))),
            Action::Kill => {
                self.kernel.end(Ending::KilledByPolicy);
                (ACTION_KILL, 0, Err(ENOSYS))
            }
        };
        self.report_verdict(action, verdict.rule, errno);
        result
    }

    /// Whether `[files]` allows `op` at `at`.
    pub fn is_permitted(&self, op: FileOp, at: &Location) -> bool {
        let layers = &self.kernel.policy.rules;
        // A pipe or a memfd is nowhere, and so under no rule.
        if layers.iter().all(|it| it.files.is_none()) || at.directory.is_none() {
            return true;
        }
        let Ok(path) = at.path() else {
            return false;
        };
        layers.iter().all(|it| it.allows(op, &path))
    }

    /// Runs `act` if `[files]` allows `op`, and reports a refusal, be it ours or the outside's.
    pub fn permitted<T>(
        &self,
        op: FileOp,
        at: &Location,
        act: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let is_permitted = self.is_permitted(op, at);
        let result = require(is_permitted, EACCES).and_then(|()| act());
        match result {
            Err(errno)
                if !is_permitted || matches!(errno, EACCES | EROFS | EBUSY) && at.is_outside() =>
            {
                self.report_refusal(Used::File(op, &at.public_path()), errno);
            }
            _ => {}
        }
        result
    }

    /// Runs `act` if `[net]` allows the port, and reports a refusal. Only Linux judges an address,
    /// since only Linux decides where that leads.
    pub fn permit_port(&self, used: Used, act: impl FnOnce() -> Result) -> Result {
        let has = |ports: &Option<Vec<RangeInclusive<u16>>>, port| {
            ports
                .as_ref()
                .is_none_or(|it| it.iter().any(|range| range.contains(&port)))
        };
        let allows = |rules: &Rules| match used {
            Used::Connect(peer) => has(&rules.connect, peer.port),
            Used::Bind(port) => has(&rules.bind, port),
            _ => !rules.refuse_udp,
        };
        let allowed = require(self.kernel.policy.rules.iter().all(allows), EACCES);
        let result = allowed.and_then(|()| act());
        if result == Err(EACCES) {
            self.report_refusal(used, EACCES);
        }
        result
    }
}
