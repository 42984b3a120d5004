//! The few lines that tell the user, at the end, what the policy did.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use vmpl_abi::device::Event;
use vmpl_policy::{Abi, Call, Errno, Policy};

use super::incident::{Incident, Outcome, Verdict, Violation};
use super::log::Context;
use super::refusal::{Cause, Refusal};
use super::tally::Tally;
use super::uses::Use;

/// Of calls, again of files and ports, and again of what is harmless.
const MAX_SHOWN: usize = 12;
const MAX_VIOLATIONS: usize = 3;
const MAX_GAPS: usize = 3;
/// Under a rule about arguments, calls of one kind may need different remedies.
const MAX_SAMPLES: usize = 4;

#[derive(Default)]
pub struct Summary {
    /// With the arguments of the last few.
    calls: Tally<Verdict, Vec<[u64; 6]>>,
    /// The last that each change to a policy would have allowed, and whether they differed.
    refusals: Tally<(bool, Cause), (Refusal, bool)>,
    /// By whether it was enforced, and what it was.
    harmless: Tally<(bool, String), ()>,
    /// The last read of each page.
    pages: Tally<(u64, u64), Violation>,
    /// The calls that an enclave's kernel lacks.
    unimplemented: Tally<Option<Call>, ()>,
}

/// How the run went, besides its incidents.
#[derive(Clone, Copy, Default)]
pub struct Ending {
    /// The program is known to have exited with 0.
    pub has_succeeded: bool,
    /// Events that never reached us.
    pub lost: u64,
    /// Calls that may have been refused, and whose file or port we could not read.
    pub unseen: u64,
    /// Entries for which `vmpl policy learn` had no room.
    pub unlearned: u64,
}

impl Summary {
    /// Returns whether it is the first of its kind.
    pub fn record(&mut self, incident: &Incident, event: &Event) -> bool {
        let count = event.count;
        let mut harmless =
            |is_enforced, what| self.harmless.add((is_enforced, what), count, || ()).1;
        match incident {
            Incident::Verdict(kind) => {
                if let Some(purpose) = kind.harmless {
                    return harmless(kind.is_enforced, purpose.to_owned());
                }
                // Other registers hold whatever was left in them.
                let mut args = event.args;
                args[kind.call.map_or(0, |call| call.params().len())..].fill(0);
                let (samples, is_new) = self.calls.add(*kind, count, Vec::new);
                samples.retain(|other| *other != args);
                samples.insert(0, args);
                samples.truncate(MAX_SAMPLES);
                is_new
            }
            Incident::Refusal(it) if it.is_harmless => {
                harmless(it.is_enforced, format!("{}{}", it.used, aside(it.reason())))
            }
            Incident::Refusal(it) => {
                let (key, new) = ((it.by_image, it.cause.clone()), || (it.clone(), false));
                let ((last, differed), is_new) = self.refusals.add(key, count, new);
                *differed |= last.used != it.used;
                last.used.clone_from(&it.used);
                is_new
            }
            Incident::Violation(read) => {
                let (last, is_new) = self.pages.add(read.page(), count, || *read);
                *last = *read;
                is_new
            }
        }
    }

    pub fn note_unimplemented(&mut self, number: u32) {
        self.unimplemented
            .add(Call::from_number(number as usize), 1, || ());
    }

    fn unimplemented_line(&self) -> Option<String> {
        let calls = BTreeSet::from_iter(
            self.unimplemented
                .latest()
                .into_iter()
                .map(|(call, _)| call),
        );
        let names = Vec::from_iter(
            calls
                .iter()
                .map(|it| it.map_or("calls that Linux lacks too", Call::name)),
        );
        (!names.is_empty()).then(|| {
            format!(
                "an enclave does not implement {}, and answered ENOSYS",
                names.join(", ")
            )
        })
    }

    pub fn lines(&self, context: Context, ending: Ending) -> Vec<String> {
        let mut lines = self.harmless_lines(ending.has_succeeded);
        lines.extend(self.call_lines(context.policy));
        lines.extend(self.refusal_lines());
        lines.extend(self.unimplemented_line());
        let mut rest = self.pages.total;
        for (_, page) in self.pages.latest().into_iter().take(MAX_VIOLATIONS) {
            lines.extend(page.value.describe(page.count, context));
            rest -= page.count;
        }
        if rest > 0 {
            lines.push(format!("and blocked reads of other code {}", times(rest)));
        }
        // Even among routine calls: a flood of those could hide anything.
        for (count, what) in [
            (ending.lost, "more calls came too fast to be counted"),
            (
                ending.unseen,
                "more calls used a file or port whose name could not be read",
            ),
            (ending.unlearned, "more entries were too many to be learned"),
        ] {
            lines.extend((count > 0).then(|| format!("{count} {what}")));
        }
        // Whether or not the rule was met: a program that goes round it meets nothing.
        let gaps = context.policy.gaps();
        let more = gaps.len().saturating_sub(MAX_GAPS);
        lines.extend(gaps.into_iter().take(MAX_GAPS));
        lines.extend((more > 0).then(|| format!("and `vmpl policy check` shows {more} more")));
        lines
    }

    /// They explain nothing in a run that went well. An audit cannot know whether it would have.
    fn harmless_lines(&self, has_succeeded: bool) -> Vec<String> {
        let line = |is_enforced| {
            let kinds = self.harmless.latest().into_iter().map(|(key, _)| key);
            let kinds = kinds.filter(|key| key.0 == is_enforced);
            let mut names = Vec::from_iter(kinds.map(|key| key.1.as_str()));
            if names.len() > MAX_SHOWN {
                names.splice(MAX_SHOWN.., ["and more"]);
            }
            let (denied, list) = (denied(is_enforced), names.join(", "));
            let is_wanted = !(names.is_empty() || is_enforced && has_succeeded);
            is_wanted.then(|| format!("{denied} what most programs do without: {list}"))
        };
        [true, false].into_iter().filter_map(line).collect()
    }

    fn call_lines(&self, policy: &Policy) -> Vec<String> {
        let mut kinds = self.calls.latest();
        kinds.retain(|(kind, _)| !kind.is_routine(policy));
        kinds.sort_by_key(|(it, _)| (it.outcome != Outcome::Killed, it.outcome == Outcome::Logged));
        let more = kinds.len().saturating_sub(MAX_SHOWN);
        kinds.truncate(MAX_SHOWN);
        kinds.sort_by_key(|&(kind, tally)| (kind.outcome, Reverse(tally.count), kind));
        let mut lines = Vec::new();
        for (kind, tally) in kinds {
            lines.push(kind.describe(tally.count, policy));
            // An enclave shows no arguments, and zeros may meet another rule than the call did.
            let fits = |args: &&[u64; 6]| {
                kind.call
                    .is_some_and(|call| policy.verdict(call, args).rule == kind.rule)
            };
            let remedies =
                (tally.value.iter().filter(fits)).map(|args| policy.remedy(kind.call?, args));
            lines.extend(BTreeSet::from_iter(remedies.flatten()).iter().map(advice));
        }
        lines.extend((more > 0).then(|| format!("and {more} more denied or logged")));
        lines
    }

    fn refusal_lines(&self) -> Vec<String> {
        // Directories take turns, so that a walk through one hides nothing elsewhere.
        let mut turns = BTreeMap::new();
        let mut kinds = Vec::from_iter(self.refusals.latest().into_iter().map(|(_, kind)| {
            let directory = match &kind.value.0.used {
                Use::File(_, path) => path.parent(),
                _ => None,
            };
            let turn = turns
                .entry(directory)
                .and_modify(|it| *it += 1)
                .or_insert(0);
            (*turn, kind)
        }));
        kinds.sort_by_key(|&(turn, _)| turn);
        kinds.truncate(MAX_SHOWN);
        kinds.sort_by_key(|(_, kind)| kind.last);
        let (mut lines, mut rest) = (Vec::new(), self.refusals.total);
        for (_, kind) in kinds {
            let (last, differed) = &kind.value;
            let (verb, times) = (denied(last.is_enforced), times(kind.count));
            let others = if *differed { " and the like" } else { "" };
            let reason = aside(last.reason());
            lines.push(format!("{verb} {}{others} {times}{reason}", last.used));
            lines.extend(last.remedy().map(advice));
            rest -= kind.count;
        }
        lines.extend((rest > 0).then(|| format!("and other files or ports {}", times(rest))));
        lines
    }
}

fn aside(reason: Option<String>) -> String {
    reason.map(|it| format!(" ({it})")).unwrap_or_default()
}

fn advice(remedy: impl Display) -> String {
    format!("  to allow it, {remedy}")
}

fn denied(is_enforced: bool) -> &'static str {
    match is_enforced {
        true => "denied",
        false => "would have denied",
    }
}

fn times(count: u64) -> String {
    match count {
        1 => "once".to_owned(),
        _ => format!("{count} times"),
    }
}

impl Violation {
    fn describe(&self, count: u64, Context { policy, files }: Context) -> [String; 2] {
        let (code, reader) = (self.code.show(files), self.reader.show(files));
        let call = self.call.map(|call| format!("{call} at "));
        let (call, times) = (call.unwrap_or_default(), times(count));
        let remedy = match self.remedy(files) {
            Some(entry) => format!("readable = [{entry}]"),
            None => "execute_only = \"off\"".to_owned(),
        };
        [
            format!("blocked a read of the code at {code} {times} (by {call}{reader})"),
            match self.is_by_image(policy, files) {
                true => "  the image's policy protects that code".to_owned(),
                false => advice(format_args!("put in [code]: {remedy}")),
            },
        ]
    }
}

impl Verdict {
    fn describe(&self, count: u64, policy: &Policy) -> String {
        let call = match self.abi {
            Abi::Native => self.call.map_or("an unknown call", Call::name),
            Abi::X32(call) => call.map_or("a call", Call::name),
        };
        let (denied, times) = (denied(self.is_enforced), times(count));
        let what = match self.outcome {
            Outcome::Killed if self.is_enforced => format!("killed the sandbox for {call}"),
            Outcome::Killed => format!("would have killed the sandbox for {call}"),
            Outcome::Denied(errno) => format!("{denied} {call} {times} with {}", Errno(errno)),
            Outcome::Logged => format!("logged {call} {times}"),
        };
        format!("{what} ({})", self.reason(policy))
    }
}

#[cfg(test)]
mod tests {
    use vmpl_abi::device::{ACTION_DENY, ACTION_KILL, ACTION_LOG};
    use vmpl_filter::{Action, Filter};
    use zerocopy::FromZeros;

    use super::super::incident::Place;
    use super::super::mapper::{CodeFile, Files};
    use super::super::uses::FileOp;
    use super::*;
    use vmpl_wire::learned::{Entry, Key};

    const POLICY: &str = "version = 1
        [[syscalls.rule]]
        names = ['unlink']
        action = 'log'
        [[syscalls.rule]]
        names = ['ptrace']
        action = 'kill'";

    fn once() -> Event {
        Event {
            count: 1,
            ..Event::new_zeroed()
        }
    }

    fn lines(policy: &Policy, numbers: impl IntoIterator<Item = i64>, dropped: u64) -> Vec<String> {
        let mut lines = lines_under(&policy.compile(), policy, numbers, dropped);
        lines.retain(|line| !line.starts_with(&advice("")));
        lines
    }

    /// The lines after a program has made these calls.
    fn lines_under(
        filter: &[u8],
        policy: &Policy,
        numbers: impl IntoIterator<Item = i64>,
        dropped: u64,
    ) -> Vec<String> {
        let mut summary = Summary::default();
        for number in numbers.into_iter().map(i64::cast_unsigned) {
            let verdict = Filter::parse(filter).unwrap().judge(number, &[0; 6]);
            let (action, errno) = match verdict.action {
                Action::Allow => continue,
                Action::Log => (ACTION_LOG, 0),
                Action::Deny(errno) => (ACTION_DENY, errno),
                Action::Kill => (ACTION_KILL, 0),
            };
            let event = Event {
                number: number as u32,
                rule: verdict.rule,
                action,
                errno,
                ..once()
            };
            summary.record(&Incident::of(&event, policy).unwrap(), &event);
        }
        let files = &Files::default();
        let ending = Ending {
            lost: dropped,
            ..Ending::default()
        };
        summary.lines(Context { policy, files }, ending)
    }

    #[test]
    fn an_audit_says_what_would_have_happened_and_how_to_allow_it() {
        use libc::{SYS_bpf, SYS_mkdir, SYS_ptrace, SYS_unlink};
        let policy = Policy::parse(POLICY, "p.toml").unwrap();
        let calls = [SYS_unlink, SYS_mkdir, SYS_bpf, SYS_ptrace];
        let remedy = |name| {
            advice(
                policy
                    .remedy(Call::from_name(name).unwrap(), &[0; 6])
                    .unwrap(),
            )
        };
        assert_eq!(
            lines_under(&policy.compile_audit(), &policy, calls, 0),
            [
                "would have killed the sandbox for ptrace (the rule at p.toml:5)",
                &remedy("ptrace"),
                "denied bpf once with EPERM (no policy can allow it)",
                "would have denied mkdir once with ENOSYS (not in `allow` in p.toml)",
                &remedy("mkdir"),
                "logged unlink once (the rule at p.toml:2)",
            ]
        );
    }

    #[test]
    fn each_line_names_what_decided() {
        use libc::{SYS_bpf, SYS_mkdir, SYS_ptrace, SYS_unlink};
        let policy = Policy::parse(POLICY, "p.toml").unwrap();
        let calls = [SYS_unlink, SYS_mkdir, 900, 901, SYS_bpf, SYS_ptrace];
        assert_eq!(
            lines(&policy, calls, 7),
            [
                "killed the sandbox for ptrace (the rule at p.toml:5)",
                "denied bpf once with EPERM (no policy can allow it)",
                "denied an unknown call 2 times with ENOSYS (no policy can allow it)",
                "denied mkdir once with ENOSYS (not in `allow` in p.toml)",
                "logged unlink once (the rule at p.toml:2)",
                "7 more calls came too fast to be counted",
            ]
        );
    }

    #[test]
    fn the_last_reads_of_code_are_named_with_their_remedies() {
        let mut files = Files::default();
        let file = CodeFile {
            file: Some("/a\n".to_owned()),
            code_pages: 9,
            protected_pages: 9,
        };
        files.listed.insert(1, file);
        let place = |file, offset| Place {
            address: 0x70000 + offset,
            file,
            offset,
        };
        let mut summary = Summary::default();
        for (file, offset) in [(1, 0x1000), (1, 0x5000), (1, 0x2000), (2, 0), (1, 0x1fff)] {
            let read = Violation {
                code: place(file, offset),
                reader: place(0, 7),
                call: Call::from_number(1).filter(|_| file == 2),
            };
            summary.record(&Incident::Violation(read), &once());
        }
        let (policy, files) = (&Policy::built_in(), &files);
        let lines = summary.lines(Context { policy, files }, Ending::default());
        assert_eq!(
            lines[..4],
            [
                r"blocked a read of the code at /a\u000a+0x1fff 2 times (by 0x70007)",
                r#"  to allow it, put in [code]: readable = [{ file = "/a\u000a", range = "0x1000-0x2000" }]"#,
                "blocked a read of the code at 0x70000 once (by write at 0x70007)",
                r#"  to allow it, put in [code]: execute_only = "off""#,
            ]
        );
        assert_eq!(lines[6..], ["and blocked reads of other code once"]);

        let policy = &mut Policy::built_in();
        policy.bind(Policy::built_in());
        let lines = summary.lines(Context { policy, files }, Ending::default());
        assert_eq!(lines[1], "  the image's policy protects that code");
    }

    #[test]
    fn the_x32_abi_and_the_image_are_named_even_with_the_built_in_rules() {
        let mut policy = Policy::built_in();
        policy.bind(Policy::parse("version = 1", "the image's policy").unwrap());
        let calls = [
            libc::SYS_mount,
            1 << 30 | libc::SYS_getpid,
            1 << 30 | 520,
            -1,
        ];
        assert_eq!(
            lines_under(&policy.compile(), &policy, calls, 0),
            [
                "denied mount once with EPERM (the image's policy, which has the built-in rules)",
                "denied a call once with ENOSYS (it used the x32 ABI, which no policy can allow)",
                "denied getpid once with ENOSYS (it used the x32 ABI, which no policy can allow)",
            ]
        );
    }

    #[test]
    fn no_flood_crowds_out_the_last_refusal_or_one_elsewhere() {
        let mut summary = Summary::default();
        let mut refuse = |path: String, is_harmless| {
            let refusal = Refusal {
                used: Use::File(FileOp::Read, path.clone().into()),
                cause: Cause::Lacks(Entry::exact(Key::Read, path)),
                by_image: false,
                is_enforced: true,
                is_harmless,
            };
            summary.record(&Incident::Refusal(refusal), &once());
        };
        (0..10_000).for_each(|n| refuse(format!("/a/{n}"), false));
        refuse("/z/cause".into(), false);
        (0..100).for_each(|n| refuse(format!("/b/{n}"), false));
        (0..10_000).for_each(|n| refuse(format!("/locale/{n}/x"), true));
        let (policy, files) = (&Policy::built_in(), &Files::default());
        let lines = |has_succeeded| {
            let ending = Ending {
                has_succeeded,
                ..Ending::default()
            };
            summary.lines(Context { policy, files }, ending)
        };
        let (passed, failed) = (lines(true), lines(false));
        for line in ["denied reading /z/cause once", "denied reading /b/99 once"] {
            assert!(passed.contains(&line.to_owned()), "{passed:#?}");
        }
        assert_eq!(
            passed[2 * MAX_SHOWN..],
            ["and other files or ports 10089 times"]
        );
        assert_eq!(failed[1..], passed);
        assert!(failed[0].contains("without: reading /locale/9999/x, ") && failed[0].len() < 400);
    }

    #[test]
    fn the_last_denied_call_is_shown_however_rare() {
        let policy = Policy::parse("version = 1\n[syscalls]", "p.toml").unwrap();
        let lines = lines(&policy, (0..14).chain(0..14).chain([libc::SYS_mkdir]), 0);
        assert!(lines[MAX_SHOWN - 1].starts_with("denied mkdir once"));
    }

    #[test]
    fn the_built_in_policy_keeps_quiet_about_probes_only() {
        let probes = [libc::SYS_io_uring_setup, libc::SYS_ustat, 900];
        assert_eq!(lines(&Policy::built_in(), probes, 0), [""; 0]);
        assert_eq!(
            lines(&Policy::built_in(), probes, 3),
            ["3 more calls came too fast to be counted"]
        );
        assert_eq!(
            lines(&Policy::built_in(), [libc::SYS_mount], 0),
            ["denied mount once with EPERM (the built-in policy)"]
        );
    }

    #[test]
    fn a_program_that_tries_everything_gets_a_short_summary_with_the_kill_first() {
        let lines = lines(&Policy::parse(POLICY, "p.toml").unwrap(), 0..10_000, 0);
        assert_eq!(lines.len(), MAX_SHOWN + 1);
        assert!(lines[0].starts_with("killed the sandbox for ptrace"));
    }
}
