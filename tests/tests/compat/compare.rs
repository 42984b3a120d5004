//! Judges the confined side by the unconfined one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::cases::Cases;
use crate::expected::Expected;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Unconfined,
    Confined,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unconfined => "unconfined",
            Self::Confined => "confined",
        })
    }
}

#[derive(Default)]
pub struct Comparison {
    /// Those that the unconfined side reported.
    pub cases: usize,
    pub unconfined: usize,
    /// Of those that pass unconfined.
    pub confined: usize,
    /// How many cases differ for each reason on the list.
    pub expected: BTreeMap<&'static str, usize>,
    /// The cases that differed only in the first of two runs, and are known to fail unconfined too.
    pub flaky: Vec<String>,
    pub faults: Vec<String>,
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} confined", self.confined, self.unconfined)
    }
}

/// `flaky` names the cases that sometimes fail unconfined. `run` is given the side and the number
/// of the attempt.
pub fn compare(
    list: &[Expected],
    flaky: &[&str],
    mut run: impl FnMut(Side, u32) -> Cases,
) -> Comparison {
    let mut both = |attempt| (run(Side::Unconfined, attempt), run(Side::Confined, attempt));
    let passed = |cases: &Cases, name: &str| cases.get(name) == Some(&true);
    let entry = |name: &str| list.iter().position(|entry| entry.covers(name));

    let first = both(1);
    let mut second = None;
    let mut result = Comparison::default();
    let mut needed = BTreeSet::new();
    for name in first.0.keys() {
        let verdicts = |(a, b): &(Cases, Cases)| (passed(a, name), passed(b, name));
        let mut verdict = verdicts(&first);
        if verdict == (true, false) && entry(name).is_none() {
            // A race in the module would come and go too. So the second run excuses nothing by
            // itself, and only tells which kind of fault this is.
            verdict = verdicts(second.get_or_insert_with(|| both(2)));
            match verdict {
                (true, false) => {}
                _ if flaky.contains(&name.as_str()) => result.flaky.push(name.clone()),
                _ => result
                    .faults
                    .push(format!("only unconfined, in one of two runs: {name}")),
            }
        }
        result.cases += 1;
        result.unconfined += usize::from(verdict.0);
        match (verdict, entry(name)) {
            ((true, true), _) => result.confined += 1,
            ((true, false), None) => result.faults.push(format!("only unconfined: {name}")),
            ((true, false), Some(index)) => {
                *result.expected.entry(list[index].reason).or_default() += 1;
                needed.insert(index);
            }
            ((false, _), index) => needed.extend(index),
        }
    }
    // An entry that excuses nothing today would hide a fault tomorrow.
    let idle = (0..list.len()).filter(|index| !needed.contains(index));
    let idle = idle.map(|index| format!("no longer differs: {:?}", list[index].cases));
    result.faults.extend(idle);
    result
}
