//! The results, as docs/compatibility.md has them.

use crate::compare::Comparison;
use crate::suite::Suite;

#[derive(Clone, Default)]
pub struct Row {
    title: &'static str,
    floor: usize,
    least_percent: usize,
    planned: usize,
    programs: usize,
    cases: usize,
    unconfined: usize,
    confined: usize,
    /// Program, number of cases, reason.
    expected: Vec<(String, usize, &'static str)>,
    /// Program and case.
    flaky: Vec<(String, String)>,
}

impl Row {
    pub fn new(suite: &Suite, quick: bool) -> Self {
        Self {
            title: suite.title,
            floor: if quick {
                suite.quick_floor
            } else {
                suite.floor
            },
            least_percent: suite.least_percent,
            planned: suite.programs.len(),
            ..Self::default()
        }
    }

    pub fn add(&mut self, program: &str, comparison: &Comparison) {
        self.programs += 1;
        self.cases += comparison.cases;
        self.unconfined += comparison.unconfined;
        self.confined += comparison.confined;
        for (&reason, &count) in &comparison.expected {
            self.expected.push((program.into(), count, reason));
        }
        for case in &comparison.flaky {
            self.flaky.push((program.into(), case.clone()));
        }
    }

    /// Says so if the whole suite ran, and too little of it works, even unconfined or in spite of the list.
    pub fn shortfall(&self) -> Option<String> {
        let (title, passed, floor) = (self.title, self.unconfined, self.floor);
        let (confined, percent) = (self.confined, self.least_percent);
        let unconfined = (passed < floor)
            .then(|| format!("{title}: {passed} cases pass unconfined, and {floor} should"));
        let confined = (100 * confined < percent * passed).then(|| {
            format!("{title}: {confined} of {passed} cases pass confined, and {percent}% should")
        });
        unconfined
            .or(confined)
            .filter(|_| self.programs == self.planned)
    }

    fn line(&self) -> String {
        let programs = match self.programs == self.planned {
            true => self.programs.to_string(),
            false => format!("{} of {}", self.programs, self.planned),
        };
        let expected: usize = self.expected.iter().map(|(_, count, _)| count).sum();
        let (title, cases, flaky) = (self.title, self.cases, self.flaky.len());
        let (unconfined, confined) = (self.unconfined, self.confined);
        format!(
            "| {title} | {programs} | {cases} | {unconfined} | {confined} | {expected} | {flaky} |\n"
        )
    }
}

pub fn markdown(rows: &[Row]) -> String {
    let rows = || rows.iter().filter(|row| row.programs > 0);
    let expected = rows().flat_map(|row| &row.expected);
    let flaky = rows().flat_map(|row| &row.flaky);
    [
        table(
            "Suite | Programs | Cases | Pass unconfined | Pass confined | Expected differences | Flaky",
            rows().map(Row::line),
        ),
        table(
            "Program | Cases that differ | Reason",
            expected.map(|(program, count, why)| format!("| `{program}` | {count} | {why} |\n")),
        ),
        table(
            "Program | Flaky case that differed once",
            flaky.map(|(program, case)| format!("| `{program}` | `{case}` |\n")),
        ),
    ]
    .concat()
}

fn table(heading: &str, lines: impl Iterator<Item = String>) -> String {
    let body: String = lines.collect();
    if body.is_empty() {
        return body;
    }
    let rule = "---|".repeat(heading.split('|').count());
    format!("| {heading} |\n|{rule}\n{body}\n")
}
