//! What the policy has refused, as the report lists it: each kind once, with a count.

use serde::Serialize;
use vmpl_policy::{Call, Errno};

use super::incident::{Incident, Outcome};
use super::log::Context;
use super::tally::Tally;
use super::text::path_as_unicode;
use super::uses::{FileOp, Socket, Use};

const MAX_LISTED: usize = 1000;

/// The keys are those of the log.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
enum Subject {
    Syscall {
        call: Option<&'static str>,
        action: &'static str,
        errno: Option<String>,
    },
    File {
        access: FileOp,
        path: String,
    },
    Net(Socket),
    Violation {
        file: Option<String>,
    },
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Denial {
    #[serde(flatten)]
    subject: Subject,
    enforced: bool,
    harmless: bool,
}

#[derive(Default)]
pub struct Denials(Tally<Denial, ()>);

#[derive(Serialize)]
struct Counted<'a> {
    #[serde(flatten)]
    denial: &'a Denial,
    count: u64,
}

/// A part of the report.
#[derive(Serialize)]
pub struct Listing<'a> {
    denials: Vec<Counted<'a>>,
    unlisted_denials: u64,
}

impl Denials {
    pub fn record(&mut self, incident: &Incident, count: u32, context: Context) {
        let (subject, enforced, harmless) = match incident {
            Incident::Verdict(it) => {
                let (action, errno) = match it.outcome {
                    Outcome::Logged => return,
                    _ if it.is_routine(context.policy) => return,
                    Outcome::Killed => ("kill", None),
                    Outcome::Denied(errno) => ("deny", Some(Errno(errno).to_string())),
                };
                let call = it.call.map(Call::name);
                (
                    Subject::Syscall {
                        call,
                        action,
                        errno,
                    },
                    it.is_enforced,
                    it.harmless.is_some(),
                )
            }
            Incident::Refusal(it) => {
                let subject = match it.used {
                    Use::File(access, ref path) => Subject::File {
                        access,
                        path: path_as_unicode(path),
                    },
                    ref used => Subject::Net(used.socket()),
                };
                (subject, it.is_enforced, it.is_harmless)
            }
            Incident::Violation(it) => {
                let file = context.files.path(it.code.file).map(String::from);
                (Subject::Violation { file }, true, false)
            }
        };
        self.0.add(
            Denial {
                subject,
                enforced,
                harmless,
            },
            count,
            || (),
        );
    }

    /// The latest first. `lost` more may have happened, and never reached us.
    pub fn listing(&self, lost: u64) -> Listing<'_> {
        let latest = self.0.latest().into_iter().take(MAX_LISTED);
        let denials = Vec::from_iter(latest.map(|(denial, kind)| Counted {
            denial,
            count: kind.count,
        }));
        let listed: u64 = denials.iter().map(|it| it.count).sum();
        Listing {
            denials,
            unlisted_denials: (self.0.total - listed).saturating_add(lost),
        }
    }
}
