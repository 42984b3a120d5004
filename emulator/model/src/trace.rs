//! The event trace: one line for each event.

use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;
use std::time::Instant;

use crate::addr::Vmpl;

#[derive(Default)]
pub struct Trace {
    /// With the time of the launch.
    file: OnceLock<(File, Instant)>,
    /// Why a line could not be written. No later one is tried, so the trace has no gap.
    failure: OnceLock<io::Error>,
}

impl Trace {
    /// Call it once the launch can no longer fail, since it empties the last run's trace.
    pub fn start(&self, path: &Path) -> io::Result<()> {
        let mut file = File::create(path)?;
        file.write_all(b"# snp trace, version 1\n")?;
        self.file.get_or_init(|| (file, Instant::now()));
        Ok(())
    }

    #[inline]
    pub fn log(&self, vcpu: usize, level: Vmpl, event: Arguments<'_>) {
        if let Some((file, start)) = self.file.get()
            && self.failure().is_none()
        {
            let time = start.elapsed().as_secs_f64();
            // One write keeps the lines of two vCPUs apart.
            let line = format!("{time:.6} cpu{vcpu} {level} {event}\n");
            if let Err(error) = { file }.write_all(line.as_bytes()) {
                self.failure.get_or_init(|| error);
            }
        }
    }

    pub fn failure(&self) -> Option<&io::Error> {
        self.failure.get()
    }
}
