//! Seccomp profiles of the OCI runtime specification, with Docker's and Podman's additions.
//!
//! The types refuse every key that they do not know: one that was dropped could widen the policy.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;
use vmpl_filter::Action;
use vmpl_policy::{Call, Condition, Source, Undecided, quote};

use crate::compare::{Comparison, Relation};
use crate::draft::{Case, Draft, denial, deny};
use crate::{Error, Import};

const KERNEL: (u32, u32) = (6, 12);

/// Go writes an empty list as null.
type List<T> = Option<Vec<T>>;

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a seccomp profile"
)]
struct Profile {
    default_action: Act,
    default_errno_ret: Option<u32>,
    default_errno: Option<String>,
    syscalls: List<Entry>,
    flags: List<String>,
    // A runtime always filters its own architecture, and guards refuse the others.
    #[serde(rename = "architectures")]
    _architectures: List<String>,
    #[serde(rename = "archMap")]
    _arch_map: List<IgnoredAny>,
    // These serve only SCMP_ACT_NOTIFY, which is refused.
    #[serde(rename = "listenerPath")]
    _listener_path: Option<String>,
    #[serde(rename = "listenerMetadata")]
    _listener_metadata: Option<String>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "an entry of `syscalls`"
)]
struct Entry {
    name: Option<String>,
    names: List<String>,
    action: Act,
    errno_ret: Option<u32>,
    errno: Option<String>,
    args: List<Arg>,
    includes: Option<Gate>,
    excludes: Option<Gate>,
    #[serde(rename = "comment")]
    _comment: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "`arches`, `caps` or `minKernel`"
)]
struct Gate {
    arches: List<String>,
    caps: List<String>,
    min_kernel: Option<String>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "an entry of `args`"
)]
struct Arg {
    index: usize,
    value: u64,
    #[serde(default)]
    value_two: u64,
    op: Operator,
}

#[derive(Clone, Copy, Deserialize)]
enum Operator {
    #[serde(rename = "SCMP_CMP_EQ")]
    Equal,
    #[serde(rename = "SCMP_CMP_NE")]
    NotEqual,
    #[serde(rename = "SCMP_CMP_LT")]
    Less,
    #[serde(rename = "SCMP_CMP_LE")]
    AtMost,
    #[serde(rename = "SCMP_CMP_GT")]
    Greater,
    #[serde(rename = "SCMP_CMP_GE")]
    AtLeast,
    #[serde(rename = "SCMP_CMP_MASKED_EQ")]
    Masked,
}

#[derive(Clone, Copy, Deserialize)]
enum Act {
    #[serde(rename = "SCMP_ACT_ALLOW")]
    Allow,
    #[serde(rename = "SCMP_ACT_LOG")]
    Log,
    #[serde(rename = "SCMP_ACT_ERRNO")]
    Errno,
    #[serde(
        rename = "SCMP_ACT_KILL",
        alias = "SCMP_ACT_KILL_THREAD",
        alias = "SCMP_ACT_KILL_PROCESS"
    )]
    Kill,
    #[serde(rename = "SCMP_ACT_TRAP")]
    Trap,
    #[serde(rename = "SCMP_ACT_TRACE")]
    Trace,
    #[serde(rename = "SCMP_ACT_NOTIFY")]
    Notify,
}

impl Act {
    /// As in Podman, the errno's name goes before its number.
    fn action(self, name: Option<&str>, number: Option<u32>) -> Result<Action, String> {
        let lacking = |act| {
            Err(format!(
                "a policy has nothing like {act}; use an errno or a kill"
            ))
        };
        let errno = name.filter(|name| !name.is_empty()).map(str::to_owned);
        match self {
            Self::Allow => Ok(Action::Allow),
            Self::Log => Ok(Action::Log),
            Self::Kill => Ok(Action::Kill),
            Self::Errno => match errno.or(number.map(|number| number.to_string())) {
                Some(errno) => denial(&errno),
                None => Ok(deny(libc::EPERM)),
            },
            Self::Trap => lacking("SCMP_ACT_TRAP"),
            Self::Trace => lacking("SCMP_ACT_TRACE"),
            Self::Notify => lacking("SCMP_ACT_NOTIFY"),
        }
    }
}

impl Arg {
    fn comparison(&self) -> Comparison {
        let (relation, value) = match self.op {
            Operator::Equal => (Relation::Equal, self.value),
            Operator::NotEqual => (Relation::NotEqual, self.value),
            Operator::Less => (Relation::Less, self.value),
            Operator::AtMost => (Relation::AtMost, self.value),
            Operator::Greater => (Relation::Greater, self.value),
            Operator::AtLeast => (Relation::AtLeast, self.value),
            Operator::Masked => (Relation::Masked(self.value), self.value_two),
        };
        Comparison {
            index: self.index,
            relation,
            value,
        }
    }
}

impl Gate {
    fn caps(&self) -> &[String] {
        self.caps.as_deref().unwrap_or_default()
    }

    /// Whether each thing that it asks for is so.
    fn answers(&self, held: &BTreeSet<String>) -> Result<Vec<bool>, String> {
        let mut answers = Vec::from_iter(self.caps().iter().map(|cap| held.contains(cap)));
        if let Some(arches) = self.arches.as_ref().filter(|arches| !arches.is_empty()) {
            answers.push(arches.iter().any(|arch| arch == "amd64"));
        }
        if let Some(text) = self.min_kernel.as_deref().filter(|text| !text.is_empty()) {
            let parts = text.split_once('.');
            let version = parts.and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)));
            let malformed = || format!("`minKernel` is {}, not like \"4.8\"", quote(text));
            answers.push(version.ok_or_else(malformed)? <= KERNEL);
        }
        Ok(answers)
    }
}

/// What the entries say of one call.
#[derive(Default)]
struct Rules {
    /// The first without conditions. libseccomp then drops all the others, earlier or later.
    always: Option<Action>,
    cases: Vec<Case>,
}

/// Reads a profile as a runtime would for a container that has the `capabilities`.
pub fn oci(source: &Source, capabilities: &[String]) -> Result<Import, Error> {
    let fail = |message: String| Error::at(&source.name, message);
    let profile: Profile = serde_json::from_str(crate::text(source)).map_err(|error| {
        fail(match error.is_data() {
            true => error.to_string(),
            false => format!("{error}; it is not valid JSON"),
        })
    })?;
    let errno = profile.default_errno.as_deref();
    let default = profile
        .default_action
        .action(errno, profile.default_errno_ret);
    let mut draft = Draft::new(default.map_err(|why| fail(format!("defaultAction: {why}")))?);
    let full_name = |cap: &String| format!("CAP_{}", cap.to_uppercase().trim_start_matches("CAP_"));
    let held = BTreeSet::from_iter(capabilities.iter().map(full_name));

    let entries = profile.syscalls.unwrap_or_default();
    let mut rules = BTreeMap::new();
    for (index, entry) in entries.iter().enumerate() {
        let read = entry.read(&held, &mut draft, &mut rules);
        read.map_err(|why| fail(format!("syscalls[{index}]: {why}")))?;
    }
    for (call, Rules { always, cases }) in rules {
        match always {
            Some(action) => draft.add(call, Vec::new(), action),
            None => draft
                .cases
                .entry(call)
                .or_default()
                .extend(order(call, cases).map_err(fail)?),
        }
    }

    let gates = entries
        .iter()
        .flat_map(|entry| [&entry.includes, &entry.excludes])
        .flatten();
    let asked = BTreeSet::from_iter(gates.flat_map(Gate::caps).cloned());
    let plain = |word: &String| word.escape_debug().to_string();
    let lacking = asked.difference(&held).map(plain);
    draft.note_list(
        "read for a container without these, which --cap adds",
        lacking,
    );
    let idle = held.difference(&asked).map(plain);
    draft.note_list("nothing in the profile depends on", idle);
    let flags = profile.flags.iter().flatten().map(plain);
    draft.note_list("left out, as a policy has no such flags", flags);
    draft.finish(source)
}

impl Entry {
    fn read(
        &self,
        held: &BTreeSet<String>,
        draft: &mut Draft,
        rules: &mut BTreeMap<Call, Rules>,
    ) -> Result<(), String> {
        let answers = |gate: &Option<Gate>| gate.as_ref().unwrap_or(&Gate::default()).answers(held);
        if answers(&self.includes)?.contains(&false) || answers(&self.excludes)?.contains(&true) {
            return Ok(());
        }
        let name = self.name.as_ref().filter(|name| !name.is_empty());
        let names = match (name, self.names.as_deref().unwrap_or_default()) {
            (None, []) => return Err("it names no call".to_owned()),
            (Some(name), []) => std::slice::from_ref(name),
            (None, names) => names,
            (Some(_), _) => return Err("it has both `name` and `names`".to_owned()),
        };
        let action = self.action.action(self.errno.as_deref(), self.errno_ret)?;
        let mut comparisons = Vec::from_iter(self.args.iter().flatten().map(Arg::comparison));
        let mut indexes = BTreeSet::new();
        if let Some(again) = comparisons.iter().find(|c| !indexes.insert(c.index)) {
            return Err(format!(
                "it has two conditions on argument {}, which libseccomp refuses and runc takes as \
                 \"or\"; give each its own entry, or import one and add the other to the policy",
                again.index
            ));
        }
        // To libseccomp, this is no condition at all.
        comparisons.retain(|comparison| comparison.relation != Relation::Masked(0));
        for name in names {
            // libseccomp takes no rule that repeats the default, so runtimes skip it.
            if let Some(call) = draft.call(name)?.filter(|_| action != draft.default) {
                let rules = rules.entry(call).or_default();
                if comparisons.is_empty() {
                    rules.always.get_or_insert(action);
                } else {
                    rules
                        .cases
                        .extend(draft.translate(call, &comparisons, action)?);
                }
            }
        }
        Ok(())
    }
}

/// libseccomp tries rules in an order of its own, so those with different actions must not overlap.
fn order(call: Call, mut cases: Vec<Case>) -> Result<Vec<Case>, String> {
    cases.sort_by_key(|case| case.action);
    let mut undecided = Undecided::default();
    for alike in cases.chunk_by(|a, b| a.action == b.action) {
        let conditions = Vec::from_iter(alike.iter().map(|c| Condition::new(call, &c.checks)));
        if conditions
            .iter()
            .any(|condition| undecided.overlaps(call, condition))
        {
            return Err(format!(
                "entries with different actions match the same arguments of {call}, \
                 and a profile does not say which wins"
            ));
        }
        for condition in &conditions {
            undecided.take(call, condition);
        }
    }
    Ok(cases)
}
