//! A filter as another sandbox means it, before a policy's own rules are taken into account.

use std::collections::{BTreeMap, BTreeSet};

use vmpl_filter::Action;
use vmpl_policy::{Call, Check, Errno, nearest, quote};

use crate::compare::{Comparison, alternatives};
use crate::printable;

/// A policy takes no more.
const MAX_CASES: usize = 10_000;
/// Looking for a suggestion is slow.
const MAX_SUGGESTIONS: usize = 50;

#[derive(Clone, Debug)]
pub(crate) struct Case {
    /// All must hold.
    pub checks: Vec<Check>,
    pub action: Action,
}

pub(crate) struct Draft {
    pub default: Action,
    /// For each call, the first case that holds decides.
    pub cases: BTreeMap<Call, Vec<Case>>,
    pub jit: bool,
    notes: Vec<String>,
    translated: usize,
    unknown: BTreeSet<String>,
    narrowed: BTreeSet<String>,
}

impl Draft {
    pub fn new(default: Action) -> Self {
        Self {
            default,
            cases: BTreeMap::new(),
            jit: true,
            notes: Vec::new(),
            translated: 0,
            unknown: BTreeSet::new(),
            narrowed: BTreeSet::new(),
        }
    }

    /// `None`, with a note, for a name that x86-64 lacks. Filters name other machines' calls too.
    pub fn call(&mut self, name: &str) -> Result<Option<Call>, String> {
        let plain = |c| matches!(c, 'a'..='z' | '0'..='9' | '_');
        if name.is_empty() || !name.chars().all(plain) {
            return Err(format!(
                "expected one call's name in lower case, not {}",
                quote(name)
            ));
        }
        let call = Call::from_name(name);
        if call.is_none() {
            self.unknown.insert(name.to_owned());
        }
        Ok(call)
    }

    pub fn add(&mut self, call: Call, checks: Vec<Check>, action: Action) {
        self.cases
            .entry(call)
            .or_default()
            .push(Case { checks, action });
    }

    /// The cases that seccomp's `comparisons` come to.
    pub fn translate(
        &mut self,
        call: Call,
        comparisons: &[Comparison],
        action: Action,
    ) -> Result<Vec<Case>, String> {
        let lists = alternatives(call, comparisons)?;
        self.translated += lists.len().max(1);
        if self.translated > MAX_CASES {
            return Err(format!(
                "the filter has more than {MAX_CASES} rules, the limit"
            ));
        }
        let params = comparisons.iter().map(|c| call.params()[c.index]);
        let narrow = params.filter(|param| param.width.bits() < 64);
        self.narrowed
            .extend(narrow.map(|param| format!("{call}'s {}", param.name)));
        Ok(lists
            .into_iter()
            .map(|checks| Case { checks, action })
            .collect())
    }

    pub fn note(&mut self, note: impl Into<String>) {
        let note = printable(&note.into());
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// A note that ends in `items`, unless there are none.
    pub fn note_list(&mut self, start: &str, items: impl IntoIterator<Item: ToString>) {
        let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
        if !items.is_empty() {
            self.note(format!("{start}: {}", items.join(", ")));
        }
    }

    pub fn into_notes(mut self) -> Vec<String> {
        let narrowed = std::mem::take(&mut self.narrowed);
        self.note_list(
            "compared at the width that Linux uses, not as 64 bits",
            narrowed,
        );
        let names = std::mem::take(&mut self.unknown).into_iter();
        let (foreign, unknown): (Vec<_>, Vec<_>) =
            names.partition(|name| name.parse::<syscalls::x86::Sysno>().is_ok());
        self.note_list(
            "left out, as only 32-bit programs or later kernels have them",
            foreign,
        );
        let describe = |(index, name): (usize, &String)| {
            // A short name is near too many.
            let known = Call::all()
                .map(Call::name)
                .filter(|_| index < MAX_SUGGESTIONS && name.len() > 4);
            match nearest(name, known) {
                Some(known) => format!("{} (did you mean {known}?)", quote(name)),
                None => quote(name),
            }
        };
        let unknown = unknown.iter().enumerate().map(describe);
        self.note_list(
            "left out, as Linux 6.12 on x86-64 has no such call",
            unknown,
        );
        self.notes
    }
}

pub(crate) fn deny(errno: libc::c_int) -> Action {
    Action::Deny(errno.cast_unsigned() as u16)
}

/// A denial with an errno's name or number.
pub(crate) fn denial(errno: &str) -> Result<Action, String> {
    let number = || Errno::from_number(errno.parse::<u16>().ok()?);
    match Errno::from_name(errno).or_else(number) {
        Some(errno) => Ok(Action::Deny(errno.0)),
        None if errno == "0" => {
            Err("a policy cannot make a call succeed without running it".into())
        }
        None => Err(format!(
            "{} is not an errno of Linux on x86-64",
            quote(errno)
        )),
    }
}
