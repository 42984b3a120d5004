//! What is said and written once a run has ended, wherever it ran.

use vmpl_error::Error;
use vmpl_files::destinations::Sink;
use vmpl_process::message::say;

use super::log::Context;
use super::observer::Observer;
use super::outcome::Outcome;
use super::report;

pub struct Closing {
    pub outcome: Outcome,
    /// Events that never reached us.
    pub lost: u64,
    /// About the limits. They follow the summary.
    pub lines: Vec<String>,
    /// The module's `PROTECTION_*`.
    pub protection: u32,
}

impl Closing {
    pub fn write(
        self,
        mut observer: Observer,
        context: Context,
        report: Option<Sink>,
    ) -> Result<Outcome, Error> {
        observer.has_succeeded = self.outcome.status == Some(0);
        let finished = observer.finish(context, self.lost);
        self.lines.into_iter().for_each(say);
        let (denials, lost) = finished?;
        if let Some(file) = report {
            let (denials, mode) = (denials.listing(lost), context.policy.code.execute_only);
            report::write(
                file,
                &self.outcome,
                denials,
                mode,
                self.protection,
                context.files,
            )
            .map_err(|error| Error::os("write the report", error))?;
        }
        Ok(self.outcome)
    }
}
