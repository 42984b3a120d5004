//! The policy of an image, which binds a sandbox besides its own. Both must allow.

use vmpl_filter::{Action, Verdict};

use crate::{Code, Error, ExecuteOnly, Files, Policy, Readable, Source};

/// Marks the `rule` of a verdict as one of the image's. The evaluator's own have the bit above too.
const IMAGE_RULE: u32 = 1 << 30;

impl Policy {
    /// Reads the policy that an image holds.
    pub fn of_image(text: Vec<u8>) -> Result<Self, Error> {
        Source::decode(text, "the image's policy".into())?.parse_for_image()
    }
}

impl Source {
    /// Checks a policy for an image, where no directory gives a relative path its meaning.
    pub fn parse_for_image(&self) -> Result<Policy, Error> {
        let policy = Policy::parse(&self.text, &self.name)?;
        if policy.enclave.is_some() {
            let message = "an image's policy cannot have [enclave]; use `vmpl enclave build`";
            return Err(Error::invalid(&self.name, None, message.to_owned()));
        }
        let mut entries = policy.files.iter().flat_map(Files::entries);
        if let Some(entry) = entries.find(|entry| entry.path.is_relative()) {
            let line = entry.line;
            let message = format!("{entry} on line {line} must be absolute in an image's policy");
            return Err(Error::invalid(&self.name, None, message));
        }
        drop(entries);
        Ok(policy)
    }
}

impl Policy {
    /// Makes `image` judge each call first, and takes the stricter of their `[code]` and `[limits]`.
    /// Either can turn hotcalls off.
    ///
    /// `[files]`, `[net]` and `jit` stay apart: see [`Self::image`].
    pub fn bind(&mut self, image: Self) {
        fn least<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.into_iter().chain(b).min()
        }
        if image.speed.hotcalls == Some(false) {
            self.speed.hotcalls = Some(false);
        }
        let (ours, theirs) = (&mut self.limits, image.limits);
        ours.memory = least(ours.memory, theirs.memory);
        ours.wall_time = least(ours.wall_time, theirs.wall_time);
        ours.tasks = least(ours.tasks, theirs.tasks);
        ours.cpu_time = least(ours.cpu_time, theirs.cpu_time);
        ours.disk = least(ours.disk, theirs.disk);
        self.code.tighten(&image.code);
        self.image = Some(Box::new(image));
    }

    pub fn image(&self) -> Option<&Self> {
        self.image.as_deref()
    }

    /// The one of the two policies that has `rule`.
    pub fn decider(&self, rule: u32) -> &Self {
        self.image_rule(rule).map_or(self, |(image, _)| image)
    }

    /// The image's policy and its own name for `rule`, if that is one of its rules.
    pub(crate) fn image_rule(&self, rule: u32) -> Option<(&Self, u32)> {
        let image = self.image().filter(|_| rule >> IMAGE_RULE.ilog2() == 1)?;
        Some((image, rule - IMAGE_RULE))
    }
}

/// A verdict of the image's policy, as the bound policy gives it.
pub(crate) fn of_image(verdict: Verdict) -> Verdict {
    Verdict {
        rule: verdict.rule | IMAGE_RULE,
        ..verdict
    }
}

/// The image's verdict stands if it refuses the call, or logs one that `own` merely allows.
pub(crate) fn combine(image: Verdict, own: Verdict) -> Verdict {
    match (image.action, own.action) {
        (Action::Deny(_) | Action::Kill, _) | (Action::Log, Action::Allow) => of_image(image),
        _ => own,
    }
}

impl Code {
    fn tighten(&mut self, other: &Self) {
        self.require_rmp |= other.require_rmp;
        match (self.execute_only, other.execute_only) {
            (_, ExecuteOnly::Off) => return,
            (ExecuteOnly::Off, _) => self.readable.clone_from(&other.readable),
            _ => {
                let common = |a| other.readable.iter().filter_map(move |b| overlap(a, b));
                self.readable = self.readable.iter().flat_map(common).collect();
            }
        }
        if self.execute_only != ExecuteOnly::Strict {
            self.execute_only = other.execute_only;
        }
    }
}

fn overlap(a: &Readable, b: &Readable) -> Option<Readable> {
    let range = match (&a.range, &b.range) {
        (Some(a), Some(b)) => Some(a.start.max(b.start)..a.end.min(b.end)),
        (range, None) | (None, range) => range.clone(),
    };
    let exists = a.file == b.file && range.as_ref().is_none_or(|range| !range.is_empty());
    exists.then(|| Readable {
        file: a.file.clone(),
        range,
    })
}
