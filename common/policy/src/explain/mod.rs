//! Why a call gets its verdict, and what would change it.

mod gaps;

use vmpl_filter::Verdict;

use crate::binding::combine;
use crate::rules::{LIMITS, Name};
use crate::{BUILT_IN_NAME, Call, Check, Condition, Op, Origin, Policy, Undecided, write_args};

impl Policy {
    /// What the compiled policy gives.
    pub fn verdict(&self, call: Call, args: &[u64; 6]) -> Verdict {
        let verdict = self.syscalls().verdict(call, args);
        let closure = self.closure(call, args).filter(|_| verdict.action.passes());
        let own = closure.map_or(verdict, |closure| closure.verdict);
        (self.image()).map_or(own, |image| combine(image.verdict(call, args), own))
    }

    /// What the `rule` of a verdict stands for. `None` if this policy gives no such verdict.
    pub fn origin(&self, rule: u32) -> Option<Origin> {
        match self.image_rule(rule) {
            Some((image, rule)) => image.origin(rule).map(|origin| match origin {
                Origin::Guard | Origin::Fallback => origin,
                _ => Origin::Image,
            }),
            None => self.syscalls().origin(rule),
        }
    }

    /// The same in a few words, for a call that was refused or logged.
    pub fn reason(&self, rule: u32) -> String {
        if let Some((image, rule)) = self.image_rule(rule) {
            let reason = image.reason(rule);
            return match reason == BUILT_IN_NAME {
                true => format!("{}, which has the built-in rules", image.name()),
                false => reason,
            };
        }
        let name = self.name();
        match self.origin(rule) {
            None | Some(Origin::Image) => "the compiled policy is damaged".to_owned(),
            Some(Origin::Guard) => "no policy can allow it".to_owned(),
            Some(_) if rule == LIMITS => format!("[limits] in {name}"),
            Some(Origin::Net) => format!("[net] in {name}"),
            Some(Origin::Jit) => format!("`jit = false` in {name}"),
            Some(_) if self.has_built_in_syscalls() => BUILT_IN_NAME.to_owned(),
            Some(Origin::Rule { line }) => format!("the rule at {name}:{line}"),
            Some(Origin::Fallback) => format!("{name} tests the arguments of its older form"),
            Some(Origin::AllowList) => format!("`allow` in {name}"),
            Some(Origin::Default) => format!("not in `allow` in {name}"),
        }
    }

    /// What decides the call, in full: with the line and the group.
    pub fn explain(&self, call: Call, args: &[u64; 6]) -> String {
        let (syscalls, rule) = (self.syscalls(), self.verdict(call, args).rule);
        let at = |what: &str, line: usize, entry: Option<&Name>| {
            let group = entry.and_then(|entry| entry.group);
            let group = group
                .map(|group| format!(", through {group}"))
                .unwrap_or_default();
            match self.has_built_in_syscalls() {
                true => format!("{what} at line {line} of the built-in policy{group}"),
                false => format!("{what} at {}:{line}{group}", self.name()),
            }
        };
        if let Some(guard) = crate::guard::Guard::of(call) {
            return format!("a guard, because {}", guard.reason);
        }
        if let Some(rule) = syscalls.index(rule).map(|index| &syscalls.rules[index]) {
            return at("the rule", rule.line, rule.names.entry(call));
        }
        let tests_older = call.older_form().and_then(|older| {
            let mut rules = syscalls.rules.iter();
            Some((
                older,
                rules
                    .find(|rule| rule.conditions.contains_key(&older))?
                    .line,
            ))
        });
        match (self.origin(rule), syscalls.allow.entry(call), tests_older) {
            (Some(Origin::AllowList), Some(entry), _) => at("`allow`", entry.line, Some(entry)),
            (Some(Origin::Fallback), _, Some((older, line))) => {
                let rule = at("the rule", line, None);
                format!("{rule}, which tests {older}: {call} would hide those arguments")
            }
            (Some(Origin::Default), ..) => {
                let default = syscalls
                    .default_line
                    .map(|line| at("`default`", line, None));
                let why = match self.has_rule_for(call) {
                    true => "no rule matches these arguments",
                    false => "nothing names the call",
                };
                format!(
                    "{}, since {why}",
                    default.as_deref().unwrap_or("the default")
                )
            }
            _ => self.reason(rule),
        }
    }

    /// Whether a `[[syscalls.rule]]` covers `call`, with or without `args`.
    pub fn has_rule_for(&self, call: Call) -> bool {
        let mut rules = self.syscalls().rules.iter();
        rules.any(|rule| rule.names.calls.contains(call))
    }

    /// Whether argument `index` is looked at when `call` is judged.
    pub fn tests_arg(&self, call: Call, index: usize) -> bool {
        let (cases, closures) = (self.syscalls().cases(call), self.closures(call));
        let conditions = cases.first.iter().map(|case| case.0);
        conditions
            .chain(closures.iter().map(|c| &c.condition))
            .any(|c| c.tests(index))
    }

    /// The smallest change that lets the call pass, worded to follow "to allow it, ". `None` if it
    /// passes already, or no change can help.
    pub fn remedy(&self, call: Call, args: &[u64; 6]) -> Option<String> {
        if (self.image()).is_some_and(|image| !image.verdict(call, args).action.passes()) {
            return None;
        }
        let verdict = self.syscalls().verdict(call, args);
        let closure = self.closure(call, args).map(|closure| closure.remedy);
        if verdict.action.passes() {
            return closure.map(str::to_owned);
        }
        let mut remedy = self.syscalls_remedy(call, args, verdict.rule)?;
        if self.has_built_in_syscalls() {
            remedy = format!("in a copy of default.toml, {remedy}");
        }
        Some(closure.map_or(remedy.clone(), |more| format!("{remedy}, and {more}")))
    }

    fn syscalls_remedy(&self, call: Call, args: &[u64; 6], rule: u32) -> Option<String> {
        let syscalls = self.syscalls();
        if let Some(index) = syscalls.index(rule) {
            let (earlier, rule) = (&syscalls.rules[..index], &syscalls.rules[index]);
            let checks = exactly(call, args, |index| rule.condition(call).tests(index));
            // A new rule that left this one nothing to match would make the policy invalid.
            let mut undecided = Undecided::default();
            undecided.take(call, &Condition::new(call, &checks));
            let mut calls = rule
                .names
                .calls
                .iter()
                .filter(|&c| syscalls.fixed(c).is_none());
            let lives_on = calls.any(|call| {
                for earlier in earlier
                    .iter()
                    .filter(|rule| rule.names.calls.contains(call))
                {
                    undecided.take(call, earlier.condition(call));
                }
                undecided.take(call, rule.condition(call))
            });
            return Some(match lives_on {
                true => format!(
                    "add above line {} the rule {}",
                    rule.line,
                    allowing(call, &checks)?
                ),
                false => format!("make the rule at line {} allow it", rule.line),
            });
        }
        let cases = syscalls.cases(call).first;
        let allowed = Vec::from_iter(cases.iter().filter(|case| case.1.action.passes()));
        let checks = exactly(call, args, |index| {
            allowed.iter().any(|case| case.0.tests(index))
        });
        match self.origin(rule)? {
            Origin::Default if checks.is_empty() => {
                Some(format!("add \"{call}\" to `allow` in [syscalls]"))
            }
            Origin::Default => Some(format!(
                "add at the end the rule {}",
                allowing(call, &checks)?
            )),
            Origin::Fallback => Some(format!("test no argument of {}", call.older_form()?)),
            _ => None,
        }
    }
}

/// Checks that pin the `tested` arguments to these values.
fn exactly(call: Call, args: &[u64; 6], tested: impl Fn(usize) -> bool) -> Vec<Check> {
    let params = call.params().iter().enumerate();
    let pin = |(index, param): (usize, &crate::Param)| match args[index] & param.width.mask() {
        1.. if param.kind.is_pointer() => (index, Op::NoneOf(vec![0])),
        value => (index, Op::OneOf(vec![value])),
    };
    params
        .filter(|&(index, _)| tested(index))
        .map(pin)
        .collect()
}

fn allowing(call: Call, checks: &[Check]) -> Option<String> {
    let args = match checks {
        [] => String::new(),
        _ => format!("args = {}, ", write_args(call, checks)?),
    };
    Some(format!(
        "{{ names = [\"{call}\"], {args}action = \"allow\" }}"
    ))
}
