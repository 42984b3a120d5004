//! From a draft to a valid policy, with a note for each thing that a policy decides otherwise.

use std::collections::BTreeMap;

use vmpl_filter::Action;
use vmpl_policy::{
    Call, Condition, Errno, Escaped, List, Op, Policy, Source, Undecided, action_name, write_args,
};

use crate::draft::{Case, Draft};
use crate::{Error, Import};

const ENOSYS: Action = Action::Deny(Errno::ENOSYS.0);
const COMMENT_WIDTH: usize = 100;

/// A call's cases that have checks and can match, and what it gets when none does.
struct Plan {
    cases: Vec<Case>,
    otherwise: Action,
}

impl Plan {
    fn new(call: Call, draft: &Draft) -> Self {
        let mut undecided = Undecided::default();
        let mut plan = Self {
            cases: Vec::new(),
            otherwise: draft.default,
        };
        for case in draft.cases.get(&call).into_iter().flatten() {
            if !undecided.take(call, &Condition::new(call, &case.checks)) {
                continue;
            }
            if !undecided.can_take(call, &Condition::default()) {
                plan.otherwise = case.action;
                break;
            }
            plan.push(case);
        }
        while plan
            .cases
            .pop_if(|case| case.action == plan.otherwise)
            .is_some()
        {}
        plan
    }

    /// Joins cases that differ only in the value that one argument equals.
    fn push(&mut self, case: &Case) {
        if let Some(last) = self
            .cases
            .last_mut()
            .filter(|last| last.action == case.action)
            && let [(index, Op::OneOf(values))] = &mut last.checks[..]
            && let [(same, Op::OneOf(more))] = &case.checks[..]
            && index == same
        {
            return values.extend(more);
        }
        self.cases.push(case.clone());
    }

    fn actions(&self) -> impl Iterator<Item = Action> {
        self.cases
            .iter()
            .map(|case| case.action)
            .chain([self.otherwise])
    }
}

impl Draft {
    pub fn finish(mut self, source: &Source) -> Result<Import, Error> {
        let mut plans = BTreeMap::from_iter(Call::all().map(|c| (c, Plan::new(c, &self))));
        self.yield_to_guards(&mut plans);
        self.note_differences(&plans);
        let body = self
            .body(&plans)
            .map_err(|why| Error::at(&source.name, why))?;
        let notes = self.into_notes();
        let mut text = format!("# Imported from {}. What differs:\n", Escaped(&source.name));
        text.extend(notes.iter().map(|note| comment(note)));
        text += &body;
        match Policy::parse(&text, "the policy") {
            Ok(_) => Ok(Import { text, notes }),
            Err(error) => Err(Error::at(
                &source.name,
                format!("cannot be expressed ({error})"),
            )),
        }
    }

    /// Takes out the calls that no rule can decide.
    fn yield_to_guards(&mut self, plans: &mut BTreeMap<Call, Plan>) {
        let mut changed: BTreeMap<Action, Vec<Call>> = BTreeMap::new();
        for (call, action) in Call::all().filter_map(|call| Some((call, call.guard()?))) {
            if plans
                .remove(&call)
                .is_some_and(|plan| plan.actions().any(|a| a != action))
            {
                changed.entry(action).or_default().push(call);
            }
        }
        for (action, calls) in changed {
            match action {
                Action::Deny(errno) => {
                    self.note_list(&format!("guards fail these with {}", Errno(errno)), calls);
                }
                _ => self.note_list("guards let these pass", calls),
            }
        }
        self.note(
            "guards fail x32 and 32-bit calls, and numbers that Linux 6.12 lacks, with ENOSYS",
        );
        for (call, older) in Call::all().filter_map(|call| Some((call, call.older_form()?))) {
            if !plans[&older].cases.is_empty()
                && plans
                    .remove(&call)
                    .is_some_and(|plan| plan.actions().any(|a| a != ENOSYS))
            {
                self.note(format!(
                    "{call} fails with ENOSYS, because {older}'s arguments are tested"
                ));
            }
        }
    }

    fn note_differences(&mut self, plans: &BTreeMap<Call, Plan>) {
        if plans
            .values()
            .flat_map(Plan::actions)
            .any(|action| action == Action::Kill)
        {
            self.note("a kill ends the whole sandbox, not one thread or process");
        }
        let stuck = plans.iter().filter(|(call, plan)| {
            let has_fallback = ["clone3", "faccessat2", "statx"].contains(&call.name());
            has_fallback && matches!(plan.otherwise, Action::Deny(_)) && plan.otherwise != ENOSYS
        });
        self.note_list(
            "as in the original, libc will not fall back from these, which fail but not with ENOSYS",
            stuck.map(|(call, _)| call),
        );
    }

    fn body(&self, plans: &BTreeMap<Call, Plan>) -> Result<String, String> {
        // Any other default takes a last rule for every call, after which `allow` is not reached.
        let native = matches!(self.default, Action::Allow | Action::Kill | ENOSYS);
        let mut rules = String::new();
        let mut by_action: BTreeMap<Action, Vec<Call>> = BTreeMap::new();
        let mut defaulted = false;
        for (&call, plan) in plans {
            for case in &plan.cases {
                let args = write_args(call, &case.checks);
                let args =
                    args.ok_or(format!("{call} has three like conditions on one argument"))?;
                rules += &rule(List::calls("names", [call]), Some(args), case.action);
            }
            // A policy's default gives EPERM to a call that rules name.
            if plan.otherwise != self.default || self.default == ENOSYS && !plan.cases.is_empty() {
                by_action.entry(plan.otherwise).or_default().push(call);
            } else {
                defaulted = true;
            }
        }
        let default = if native { self.default } else { ENOSYS };
        let mut text = format!(
            "version = 1\n\n[syscalls]\ndefault = \"{}\"\n",
            action_name(default)
        );
        if native && let Some(calls) = by_action.remove(&Action::Allow) {
            text += &List::calls("allow", calls).to_string();
        }
        text += &rules;
        for (action, calls) in by_action {
            text += &rule(List::calls("names", calls), None, action);
        }
        if defaulted && !native {
            text += "\n# The original's default. Without this rule, the other calls get ENOSYS.";
            text += &rule(List::quoted("names", ["@known"]), None, self.default);
        }
        if !self.jit {
            text += "\n[code]\njit = false\n";
        }
        Ok(text)
    }
}

fn rule(names: List, args: Option<String>, action: Action) -> String {
    let args = args
        .map(|args| format!("args = {args}\n"))
        .unwrap_or_default();
    let errno = match action {
        Action::Deny(errno) => format!("errno = \"{}\"\n", Errno(errno)),
        _ => String::new(),
    };
    format!(
        "\n[[syscalls.rule]]\n{names}{args}action = \"{}\"\n{errno}",
        action_name(action)
    )
}

/// An item of a list in a comment, wrapped.
fn comment(note: &str) -> String {
    let mut lines = vec!["# -".to_owned()];
    for word in note.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < COMMENT_WIDTH => line.extend([" ", word]),
            _ => lines.push(format!("#   {word}")),
        }
    }
    lines.join("\n") + "\n"
}
