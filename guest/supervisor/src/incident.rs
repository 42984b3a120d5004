//! What the module's events mean.

use std::fmt::{self, Display, Formatter};
use std::fs;

use vmpl_abi::device::{
    ACTION_DENY, ACTION_KILL, ACTION_LOG, ACTION_VIOLATION, EVENT_NO_ARGUMENTS, Event,
    READER_PROGRAM,
};
use vmpl_code_map::PAGE_SIZE;
use vmpl_filter::Action;
use vmpl_policy::{Abi, Call, Escaped, ExecuteOnly, Policy, Readable};

use super::mapper::Files;
use super::refusal::Refusal;

/// In the order of the summary's lines.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Killed,
    Denied(u16),
    Logged,
}

/// What the policy says about a call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Verdict {
    pub outcome: Outcome,
    /// `None` stands for all the numbers that name no call.
    pub call: Option<Call>,
    pub abi: Abi,
    pub rule: u32,
    /// `false` where an audit has let a call pass that the policy would stop.
    pub is_enforced: bool,
    /// What a library wanted of a call that it merely tried.
    pub harmless: Option<&'static str>,
}

impl Verdict {
    /// Whether it is too common in runs that go well to be worth a word.
    pub fn is_routine(&self, policy: &Policy) -> bool {
        // Programs probe for calls all the time, and nobody chose this policy.
        let is_probe = self.outcome == Outcome::Denied(vmpl_policy::Errno::ENOSYS.0)
            && self.abi == Abi::Native;
        let falls_back = policy.origin(self.rule) == Some(vmpl_policy::Origin::Fallback);
        is_probe && policy.decider(self.rule).has_built_in_syscalls()
            || falls_back && self.is_enforced
    }

    pub fn reason(&self, policy: &Policy) -> String {
        match self.abi {
            Abi::Native => policy.reason(self.rule),
            Abi::X32(_) => "it used the x32 ABI, which no policy can allow".to_owned(),
        }
    }
}

/// A read of protected code, which failed.
#[derive(Clone, Copy)]
pub struct Violation {
    pub code: Place,
    pub reader: Place,
    /// The call in which Linux read for the program.
    pub call: Option<Call>,
}

pub enum Incident {
    Verdict(Verdict),
    Refusal(Refusal),
    Violation(Violation),
}

impl Incident {
    pub fn of(event: &Event, policy: &Policy) -> Option<Self> {
        let call = Call::from_number(event.number as usize);
        let outcome = match event.action {
            ACTION_KILL => Outcome::Killed,
            ACTION_DENY => Outcome::Denied(event.errno),
            // An audit has the arguments, so the policy itself has asked for this one.
            ACTION_LOG if event.flags & EVENT_NO_ARGUMENTS != 0 => Outcome::Logged,
            ACTION_LOG => match call.map(|call| policy.verdict(call, &event.args).action) {
                Some(Action::Kill) => Outcome::Killed,
                Some(Action::Deny(errno)) => Outcome::Denied(errno),
                _ => Outcome::Logged,
            },
            ACTION_VIOLATION => {
                let place = |at: usize| Place {
                    address: event.args[at],
                    file: event.args[at + 1],
                    offset: event.args[at + 2],
                };
                return Some(Self::Violation(Violation {
                    code: place(0),
                    reader: place(3),
                    call: call.filter(|_| event.number != READER_PROGRAM),
                }));
            }
            _ => return None,
        };
        let known = event.rule != vmpl_filter::Verdict::UNKNOWN_CALL.rule;
        Some(Self::Verdict(Verdict {
            outcome,
            call: call.filter(|_| known),
            abi: Abi::of(event.number),
            rule: event.rule,
            harmless: None,
            is_enforced: event.action != ACTION_LOG || outcome == Outcome::Logged,
        }))
    }
}

impl Violation {
    /// The file and the number of the page.
    pub fn page(&self) -> (u64, u64) {
        (self.code.file, self.code.offset / PAGE_SIZE)
    }

    /// Whether the image's policy protects the page, so that the sandbox's own cannot open it.
    pub fn is_by_image(&self, policy: &Policy, files: &Files) -> bool {
        let real = |path: &str| fs::canonicalize(path).ok();
        let file = files.path(self.code.file).and_then(real);
        let page = self.page().1;
        let opens = |entry: &Readable| {
            let range = entry.range.as_ref();
            let pages = range.map(|it| it.start / PAGE_SIZE..it.end.div_ceil(PAGE_SIZE));
            pages.is_none_or(|it| it.contains(&page)) && file.is_some() && real(&entry.file) == file
        };
        let code = policy.image().map(|image| &image.code);
        code.is_some_and(|it| it.execute_only != ExecuteOnly::Off && !it.readable.iter().any(opens))
    }

    /// The smallest exception that allows the read.
    pub fn remedy(&self, files: &Files) -> Option<Readable> {
        let start = self.page().1 * PAGE_SIZE;
        Some(Readable {
            file: files.path(self.code.file)?.to_owned(),
            range: Some(start..start.checked_add(PAGE_SIZE)?),
        })
    }
}

#[derive(Clone, Copy)]
pub struct Place {
    pub address: u64,
    /// The module's number for the file that is mapped there, or zero.
    pub file: u64,
    pub offset: u64,
}

impl Place {
    /// `PATH+OFFSET`, or else the address.
    pub fn show(self, files: &Files) -> impl Display {
        fmt::from_fn(move |f: &mut Formatter| match files.path(self.file) {
            Some(path) => write!(f, "{}+{:#x}", Escaped(path), self.offset),
            None => write!(f, "{:#x}", self.address),
        })
    }
}
