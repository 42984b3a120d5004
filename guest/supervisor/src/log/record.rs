//! What each line of the log holds. Keys are only ever added.

use serde::{Serialize, Serializer};
use vmpl_abi::device::Event;
use vmpl_policy::{Abi, Call, Errno, Origin, Policy};
use vmpl_wire::plan::Probe;

use super::Context;
use crate::decode::{Decoded, Value};
use crate::incident::{Incident, Outcome, Place, Verdict, Violation};
use crate::mapper::Files;
use crate::refusal::Refusal;
use crate::text::path_as_unicode;
use crate::uses::{FileOp, Socket, Use};

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Record<'a> {
    Start {
        policy: &'a str,
        audit: bool,
    },
    Syscall {
        call: Option<&'a str>,
        number: u32,
        abi: &'a str,
        args: [Hex; 6],
        decoded: Option<&'a Decoded>,
        ip: Hex,
        action: &'a str,
        enforced: bool,
        errno: Option<String>,
        decided_by: Option<&'a str>,
        line: Option<usize>,
        harmless: bool,
    },
    File {
        call: Option<&'a str>,
        access: FileOp,
        path: String,
        #[serde(flatten)]
        refused: Refused,
    },
    Net {
        call: Option<&'a str>,
        #[serde(flatten)]
        socket: Socket,
        #[serde(flatten)]
        refused: Refused,
    },
    Violation {
        code: Location<'a>,
        reader: Location<'a>,
        call: Option<&'a str>,
        readable: Option<String>,
        decided_by: &'a str,
    },
    Probe {
        probe: String,
        args: [Hex; 6],
        strings: &'a [Option<Value>; 6],
        ip: Hex,
    },
    Repeat {
        count: u64,
    },
    End {
        dropped: u64,
    },
}

#[derive(Serialize)]
pub struct Refused {
    enforced: bool,
    remedy: Option<String>,
    decided_by: &'static str,
    harmless: bool,
}

#[derive(Serialize)]
pub struct Location<'a> {
    address: Hex,
    file: Option<&'a str>,
    offset: Option<Hex>,
}

impl<'a> Location<'a> {
    fn of(place: Place, files: &'a Files) -> Self {
        Self {
            address: Hex(place.address),
            file: files.path(place.file),
            offset: (place.file != 0).then_some(Hex(place.offset)),
        }
    }
}

/// A string, since many readers of JSON round numbers to 53 bits.
pub struct Hex(u64);

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}

impl<'a> Record<'a> {
    pub fn of(
        event: &Event,
        incident: &Incident,
        decoded: Option<&'a Decoded>,
        context: Context<'a>,
    ) -> Self {
        match incident {
            Incident::Verdict(it) => Self::syscall(event, *it, decoded, context.policy),
            Incident::Refusal(it) => Self::refusal(event, it),
            Incident::Violation(it) => Self::violation(it, context),
        }
    }

    pub fn hit(event: &Event, probe: &Probe, strings: &'a [Option<Value>; 6]) -> Self {
        Self::Probe {
            probe: probe.to_string(),
            args: event.args.map(Hex),
            strings,
            ip: Hex(event.ip),
        }
    }

    pub fn kills(&self) -> bool {
        matches!(
            self,
            Self::Syscall {
                action: "kill",
                enforced: true,
                ..
            }
        )
    }

    fn syscall(
        event: &Event,
        verdict: Verdict,
        decoded: Option<&'a Decoded>,
        policy: &Policy,
    ) -> Self {
        let (action, errno) = match verdict.outcome {
            Outcome::Killed => ("kill", None),
            Outcome::Denied(errno) => ("deny", Some(Errno(errno).to_string())),
            Outcome::Logged => ("log", None),
        };
        let origin = policy.origin(verdict.rule).map(|origin| match origin {
            Origin::Rule { .. } | Origin::Default | Origin::AllowList
                if policy.has_built_in_syscalls() =>
            {
                ("built-in", None)
            }
            Origin::Rule { line } => (origin.name(), Some(line)),
            _ => (origin.name(), None),
        });
        Self::Syscall {
            call: verdict.call.map(Call::name),
            number: event.number,
            abi: match verdict.abi {
                Abi::Native => "x86-64",
                Abi::X32(_) => "x32",
            },
            args: event.args.map(Hex),
            decoded,
            ip: Hex(event.ip),
            action,
            enforced: verdict.is_enforced,
            errno,
            decided_by: origin.map(|(name, _)| name),
            line: origin.and_then(|(_, line)| line),
            harmless: verdict.harmless.is_some(),
        }
    }

    fn refusal(event: &Event, refusal: &Refusal) -> Self {
        let call = Call::from_number(event.number as usize).map(Call::name);
        let refused = Refused {
            enforced: refusal.is_enforced,
            remedy: refusal.remedy(),
            decided_by: refusal.decided_by(),
            harmless: refusal.is_harmless,
        };
        match refusal.used {
            Use::File(access, ref path) => Self::File {
                call,
                access,
                path: path_as_unicode(path),
                refused,
            },
            ref used => Self::Net {
                call,
                socket: used.socket(),
                refused,
            },
        }
    }

    fn violation(violation: &Violation, Context { policy, files }: Context<'a>) -> Self {
        let by_image = violation.is_by_image(policy, files);
        let readable = violation.remedy(files).filter(|_| !by_image);
        Self::Violation {
            code: Location::of(violation.code, files),
            reader: Location::of(violation.reader, files),
            call: violation.call.map(Call::name),
            readable: readable.map(|entry| entry.to_string()),
            decided_by: if by_image { "image" } else { "code" },
        }
    }
}
