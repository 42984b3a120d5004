//! Policy files: reading them, checking them, and compiling them for the proxy.
//!
//! ```
//! let text = "version = 1\n[syscalls]\nallow = ['@basic-io']";
//! let filter: Vec<u8> = vmpl_policy::Policy::parse(text, "io.toml")?.compile();
//! # assert!(vmpl_filter::Filter::parse(&filter).is_ok());
//! # Ok::<(), vmpl_policy::Error>(())
//! ```

#![forbid(unsafe_code)]

mod args;
mod binding;
mod call;
mod closure;
mod code;
mod compile;
mod condition;
mod enclave;
mod endpoint;
mod errno;
mod error;
mod expand;
mod explain;
mod files;
mod groups;
mod guard;
mod limits;
mod net;
mod parse;
mod rules;
mod signature;
mod source;
mod syscalls_section;
mod undecided;
mod units;
mod value;

pub use args::unknown as unknown_argument;
pub use call::{Abi, Call};
pub use code::{Code, Escaped, ExecuteOnly, Readable};
pub use condition::{Check, Condition, Op, write_args};
pub use enclave::{Enclave, in_bundle, is_kernels, is_unsafe_to_pass, signal_names};
pub use endpoint::{Endpoint, Host, Protocol};
pub use errno::Errno;
pub use error::{Error, nearest, quote};
pub use expand::{List, action_name};
pub use files::{Files, PathEntry, covers_by_name};
pub use groups::groups;
pub use limits::{Limits, Speed};
pub use net::{Endpoints, Net, real_address};
pub use rules::Origin;
use rules::Syscalls;
pub use signature::{Constants, Kind, Param, Width, parse_number};
pub use source::Source;
pub use syscalls_section::unknown_name;
pub use undecided::Undecided;
pub use units::{Size, SizeError, parse_duration};

const BUILT_IN_TEXT: &str = include_str!("../../../policies/default.toml");
const BUILT_IN_NAME: &str = "the built-in policy";

/// A policy that has passed every check.
#[derive(Clone, Debug)]
pub struct Policy {
    name: String,
    /// `None` where the file leaves the section to the built-in policy.
    own_syscalls: Option<Syscalls>,
    /// `None` restricts nothing; an empty section allows nothing. So too for `net`.
    pub files: Option<Files>,
    pub net: Option<Net>,
    pub code: Code,
    pub limits: Limits,
    pub speed: Speed,
    /// Only a bundle enforces it: see [`Source::parse_for_sandbox`].
    pub enclave: Option<Enclave>,
    image: Option<Box<Policy>>,
}

impl Policy {
    /// Checks `text`. Messages call it `name`. Relative paths stay so: see [`Source`].
    pub fn parse(text: &str, name: &str) -> Result<Self, Error> {
        parse::policy(text, name)
    }

    /// The policy that applies when none is named.
    pub fn built_in() -> Self {
        Self {
            name: BUILT_IN_NAME.to_owned(),
            own_syscalls: None,
            files: None,
            net: None,
            code: Code::default(),
            limits: Limits::default(),
            speed: Speed::default(),
            enclave: None,
            image: None,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether programs may have a spare vCPU. Its time counts against `cpu_time`, and whether a
    /// program stays within that should not depend on how idle the machine is, unless one asks.
    pub fn has_hotcalls(&self) -> bool {
        (self.speed.hotcalls).unwrap_or(self.limits.cpu_time.is_none())
    }

    /// Whether the syscall rules are those of the built-in policy.
    pub fn has_built_in_syscalls(&self) -> bool {
        self.own_syscalls.is_none()
    }

    /// Whether `call` passes unrecorded, whatever its arguments.
    pub fn always_allows(&self, call: Call) -> bool {
        let cases = self.syscalls().cases(call);
        let mut verdicts = cases
            .first
            .iter()
            .map(|case| case.1)
            .chain([cases.otherwise]);
        verdicts.all(|verdict| verdict.action == vmpl_filter::Action::Allow)
            && self.closures(call).is_empty()
            && self.image().is_none_or(|image| image.always_allows(call))
    }

    fn syscalls(&self) -> &Syscalls {
        static BUILT_IN: std::sync::LazyLock<Syscalls> = std::sync::LazyLock::new(|| {
            let policy = Policy::parse(BUILT_IN_TEXT, BUILT_IN_NAME);
            let syscalls = policy.expect("the built-in policy is valid").own_syscalls;
            syscalls.expect("the built-in policy has a [syscalls] section")
        });
        self.own_syscalls.as_ref().unwrap_or_else(|| &BUILT_IN)
    }
}
