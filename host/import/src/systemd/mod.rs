//! The settings of a systemd unit that filter syscalls, as systemd.exec(5) describes them.

mod groups;
mod restrict;

use std::collections::{BTreeMap, BTreeSet};

use vmpl_filter::Action;
use vmpl_policy::{Call, Source, nearest, quote, unknown_name};

use crate::draft::{Draft, denial};
use crate::{Error, Import, logical_lines};
use restrict::Restrictions;

/// Those that start a program. Lines before any section count too, so that a snippet will do.
const SECTIONS: [&str; 4] = ["[Service]", "[Socket]", "[Mount]", "[Swap]"];

const IMPORTED: [&str; 10] = [
    "SystemCallFilter",
    "SystemCallErrorNumber",
    "SystemCallLog",
    "SystemCallArchitectures",
    "RestrictAddressFamilies",
    "RestrictNamespaces",
    "RestrictRealtime",
    "RestrictSUIDSGID",
    "LockPersonality",
    "MemoryDenyWriteExecute",
];

/// A key this near to one of those is a slip. Of systemd's own, `Personality` is nearest, at 4. Any
/// other key is left out and named, so that no list of keys can fall behind systemd.
const MAX_SLIP: usize = 3;

/// A list that a first line makes one of members or, with `~`, of exceptions. Later lines of the
/// same kind add to it, and those of the other kind take away.
struct Selection<T> {
    inverted: bool,
    listed: BTreeSet<T>,
}

impl<T: Ord> Selection<T> {
    fn update(this: &mut Option<Self>, inverted: bool, items: impl IntoIterator<Item = T>) {
        let this = this.get_or_insert(Self {
            inverted,
            listed: BTreeSet::new(),
        });
        for item in items {
            if inverted == this.inverted {
                this.listed.insert(item);
            } else {
                this.listed.remove(&item);
            }
        }
    }

    fn contains(&self, item: &T) -> bool {
        self.listed.contains(item) != self.inverted
    }
}

struct Unit {
    draft: Draft,
    allowed: Option<Selection<Call>>,
    logged: Option<Selection<Call>>,
    refusal: Action,
    /// From entries like `mkdir:EROFS`.
    own_refusals: BTreeMap<Call, Action>,
    restrictions: Restrictions,
    unknown_groups: BTreeSet<String>,
}

pub fn systemd(source: &Source) -> Result<Import, Error> {
    let mut unit = Unit {
        draft: Draft::new(Action::Allow),
        allowed: None,
        logged: None,
        refusal: Action::Kill,
        own_refusals: BTreeMap::new(),
        restrictions: Restrictions::default(),
        unknown_groups: BTreeSet::new(),
    };
    let (mut applies, mut found, mut left_out) = (true, false, BTreeSet::new());
    let mut foreign = false;
    for (number, line) in logical_lines(source, code)? {
        let fail = |why: String| Error::at(format!("{}:{number}", source.name), why);
        if line.starts_with('[') {
            applies = SECTIONS.contains(&line.trim());
            foreign = line.starts_with("[X-");
            continue;
        }
        // systemd leaves these to other programs.
        if foreign || line.starts_with("X-") {
            continue;
        }
        let setting = line
            .split_once('=')
            .map(|(key, value)| (key.trim(), value.trim()));
        let (key, value) =
            setting.ok_or_else(|| fail("expected a line like `Key=value`".into()))?;
        match meant(key) {
            Some(known) if known != key => {
                return Err(fail(format!(
                    "unknown setting {}; did you mean {known}?",
                    quote(key)
                )));
            }
            Some(_) if !applies => return Err(fail(format!("{key} belongs in [Service]"))),
            Some(_) => {
                unit.set(key, value).map_err(fail)?;
                found = true;
            }
            None if applies => left_out.extend([key.to_owned()]),
            None => {}
        }
    }
    if !found {
        return Err(Error::at(
            &source.name,
            "it has no SystemCallFilter or like setting",
        ));
    }
    let mut draft = unit.into_draft();
    let (filters, others): (Vec<_>, Vec<_>) = left_out.iter().partition(|key| {
        let key = key.to_ascii_lowercase();
        key.starts_with("systemcall") || key.starts_with("syscall")
    });
    draft.note_list(
        "misspelt or newer than systemd 257, so the calls that they filter are not filtered",
        filters,
    );
    draft.note_list("left out, with whatever they restrict", others);
    draft.finish(source)
}

/// Only a backslash that ends a line, and is not itself escaped, continues it. To take more would
/// hide the next line's setting.
fn code(line: &str) -> Option<(&str, bool)> {
    let line = line.trim_start();
    let backslashes = line.len() - line.trim_end_matches('\\').len();
    let continues = backslashes % 2 == 1;
    let code = &line[..line.len() - usize::from(continues)];
    (!line.starts_with(['#', ';'])).then_some((code, continues))
}

/// The imported setting that `key` is, or is a slip for.
fn meant(key: &str) -> Option<&'static str> {
    let distance = |known: &str| strsim::osa_distance(&key.to_lowercase(), &known.to_lowercase());
    let length = key.chars().count();
    let alike = IMPORTED.into_iter();
    let alike = alike.filter(|known| known.len().abs_diff(length) <= MAX_SLIP);
    let (distance, known) = alike.map(|known| (distance(known), known)).min()?;
    (distance <= MAX_SLIP).then_some(known)
}

impl Unit {
    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        if value.ends_with('\\') {
            return Err("systemd continues a line only if nothing follows its one `\\`".to_owned());
        }
        let (inverted, words) = words(value);
        match key {
            "SystemCallFilter" if value.is_empty() => {
                (self.allowed, self.own_refusals) = Default::default();
            }
            "SystemCallFilter" => self.filter(inverted, &words)?,
            "SystemCallErrorNumber" => self.refusal = refusal(value)?,
            "SystemCallLog" if value.is_empty() => self.logged = None,
            "SystemCallLog" => {
                for word in words {
                    let calls = self.calls(word, false)?;
                    Selection::update(&mut self.logged, inverted, calls);
                }
            }
            // Guards allow only the native one.
            "SystemCallArchitectures" => {}
            "MemoryDenyWriteExecute" => self.draft.jit = !boolean(value)?,
            _ => self.restrictions.set(key, value)?,
        }
        Ok(())
    }

    fn filter(&mut self, inverted: bool, words: &[&str]) -> Result<(), String> {
        if self.allowed.is_none() {
            let implied = if inverted {
                Vec::new()
            } else {
                self.calls("@default", false)?
            };
            Selection::update(&mut self.allowed, inverted, implied);
        }
        for word in words {
            let (name, own) = match word.split_once(':') {
                Some((name, errno)) if inverted => (name, Some(refusal(errno)?)),
                Some(_) => {
                    return Err(format!(
                        "{} has an errno, so its list needs `~`",
                        quote(word)
                    ));
                }
                None => (*word, None),
            };
            let calls = self.calls(name, inverted)?;
            for call in &calls {
                self.own_refusals.remove(call);
                self.own_refusals.extend(own.map(|own| (*call, own)));
            }
            Selection::update(&mut self.allowed, inverted, calls);
        }
        Ok(())
    }

    /// A later systemd may have more groups. Unless they are `refused`, the policy is no weaker
    /// without their calls.
    fn calls(&mut self, name: &str, refused: bool) -> Result<Vec<Call>, String> {
        if !name.starts_with('@') {
            return Ok(Vec::from_iter(self.draft.call(name)?));
        }
        self.draft.note("groups have the members of systemd 257");
        if let Some(calls) = groups::members(name) {
            return Ok(Vec::from_iter(calls));
        }
        let misspelt = nearest(name, vmpl_policy::groups().map(|group| group.0)).is_some();
        let plain = |c| matches!(c, 'a'..='z' | '0'..='9' | '-');
        if refused || misspelt || !name[1..].chars().all(plain) {
            return Err(unknown_name(name));
        }
        self.unknown_groups.insert(name.to_owned());
        Ok(Vec::new())
    }

    fn into_draft(self) -> Draft {
        let mut draft = self.draft;
        draft.note_list(
            "left out, as systemd 257 has no such group",
            &self.unknown_groups,
        );
        if self
            .allowed
            .as_ref()
            .is_some_and(|allowed| !allowed.inverted)
        {
            draft.default = self.refusal;
        }
        if !draft.jit {
            draft.note(
                "MemoryDenyWriteExecute became `jit = false`, which fails with EACCES and also refuses \
                 memfd_create, and shared or anonymous executable memory",
            );
        }
        for call in Call::all() {
            let action = if self
                .allowed
                .as_ref()
                .is_some_and(|allowed| !allowed.contains(&call))
            {
                self.own_refusals
                    .get(&call)
                    .copied()
                    .unwrap_or(self.refusal)
            } else if self
                .logged
                .as_ref()
                .is_some_and(|logged| logged.contains(&call))
            {
                Action::Log
            } else {
                Action::Allow
            };
            if action.passes() {
                for (checks, refusal) in self.restrictions.cases(call) {
                    draft.add(call, checks, refusal);
                }
            }
            draft.add(call, Vec::new(), action);
        }
        draft
    }
}

/// Whether the list begins with `~`, and its words.
fn words(value: &str) -> (bool, Vec<&str>) {
    let list = value.strip_prefix('~').unwrap_or(value);
    let words = list
        .split_whitespace()
        .map(|word| word.trim_matches(['"', '\'']));
    (value.starts_with('~'), words.collect())
}

fn refusal(errno: &str) -> Result<Action, String> {
    match errno {
        "" | "kill" => Ok(Action::Kill),
        _ => denial(errno),
    }
}

fn boolean(value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "yes" | "y" | "true" | "t" | "on" => Ok(true),
        "0" | "no" | "n" | "false" | "f" | "off" => Ok(false),
        _ => Err(format!("expected yes or no, not {}", quote(value))),
    }
}
