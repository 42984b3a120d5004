//! `--log`: one line of JSON for each incident.

mod record;

use std::io::{self, Write};
use std::num::NonZeroU32;
use std::time::SystemTime;

use serde::Serialize;
use vmpl_abi::device::Event;
use vmpl_policy::Policy;

use super::json::push_line;
use super::mapper::Files;
use super::task::Task;
pub use record::Record;

const VERSION: u32 = 1;
/// Beyond this, only the first incident of each kind is written, so that a flood hides nothing.
const SOFT_LIMIT: usize = 16 << 20;
/// Beyond this, only the kill.
const HARD_LIMIT: usize = 32 << 20;

#[derive(Serialize)]
struct Line<'a> {
    version: u32,
    time: String,
    #[serde(flatten)]
    record: Record<'a>,
    #[serde(flatten)]
    thread: Option<&'a Thread>,
}

#[derive(Serialize)]
struct Thread {
    /// `None` for a query that the resolver got.
    pid: Option<NonZeroU32>,
    executable: Option<String>,
}

/// What gives an event's numbers their meaning.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub policy: &'a Policy,
    pub files: &'a Files,
}

pub struct Log<W> {
    file: W,
    pending: Vec<u8>,
    flushed: usize,
    /// The thread and the record of the last line, and how often they have come again.
    last: Vec<u8>,
    repeats: u64,
    /// The last one that was looked up since the flush.
    thread: Option<Thread>,
    dropped: u64,
    has_kill: bool,
}

impl<W: Write> Log<W> {
    pub fn start(file: W, policy: &Policy, audit: bool) -> io::Result<Self> {
        let mut log = Self {
            file,
            pending: Vec::new(),
            flushed: 0,
            last: Vec::new(),
            repeats: 0,
            thread: None,
            dropped: 0,
            has_kill: false,
        };
        let policy = policy.name();
        push(&mut log.pending, Record::Start { policy, audit }, None);
        log.flush()?;
        Ok(log)
    }

    pub fn record(&mut self, task: &Task, event: &Event, record: Record, is_new: bool) {
        let count = u64::from(event.count);
        let limit = match (record.kills() && !self.has_kill, is_new) {
            (true, _) => usize::MAX,
            (_, true) => HARD_LIMIT,
            _ => SOFT_LIMIT,
        };
        if self.flushed + self.pending.len() >= limit {
            self.end_repeats();
            self.dropped += count;
            return;
        }
        // The registers would not do: one buffer may hold one path after another.
        let mut identity = Vec::new();
        push_line(&mut identity, &(event.tid, &record));
        if identity == self.last {
            self.repeats += count;
            return;
        }
        self.end_repeats();
        self.has_kill |= record.kills();
        (self.last, self.repeats) = (identity, count.saturating_sub(1));

        self.thread
            .take_if(|thread| thread.pid != NonZeroU32::new(event.tid));
        let thread = self.thread.get_or_insert_with(|| {
            let path = task.executable();
            Thread {
                pid: NonZeroU32::new(event.tid),
                executable: path.map(|it| it.to_string_lossy().into_owned()),
            }
        });
        push(&mut self.pending, record, Some(thread));
    }

    fn end_repeats(&mut self) {
        self.last.clear();
        if let count @ 1.. = std::mem::take(&mut self.repeats) {
            push(&mut self.pending, Record::Repeat { count }, None);
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.thread = None;
        self.flushed += self.pending.len();
        let written = self.file.write_all(&self.pending);
        self.pending.clear();
        written
    }

    /// `lost` events never reached us.
    pub fn finish(mut self, lost: u64) -> io::Result<()> {
        self.end_repeats();
        let dropped = self.dropped.saturating_add(lost);
        push(&mut self.pending, Record::End { dropped }, None);
        self.flush()
    }
}

fn push(text: &mut Vec<u8>, record: Record, thread: Option<&Thread>) {
    let line = Line {
        version: VERSION,
        time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        record,
        thread,
    };
    push_line(text, &line);
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use vmpl_abi::device::{ACTION_DENY, ACTION_KILL, ACTION_LOG};
    use zerocopy::FromZeros;

    use super::super::incident::Incident;
    use super::*;

    /// The lines after calls with these actions and first arguments, if `is_new` says which are new.
    fn lines(calls: impl IntoIterator<Item = (u16, u64, bool)>, already: usize) -> Vec<Value> {
        let (policy, files) = (&Policy::built_in(), &Files::default());
        let mut text = Vec::new();
        let mut log = Log::start(&mut text, policy, false).unwrap();
        log.flushed = already;
        for (action, first, is_new) in calls {
            let event = Event {
                args: [first, 0, 0, 0, 0, 0],
                number: libc::SYS_getpid as u32,
                rule: 3,
                tid: std::process::id(),
                action,
                errno: 1,
                count: 1,
                ..Event::new_zeroed()
            };
            let incident = Incident::of(&event, policy).unwrap();
            let record = Record::of(&event, &incident, None, Context { policy, files });
            log.record(&Task::gone_on(event.tid), &event, record, is_new);
        }
        log.finish(100).unwrap();
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        lines.map(|l| serde_json::from_slice(l).unwrap()).collect()
    }

    fn column(lines: &[Value], key: &str) -> String {
        let values = lines.iter().filter_map(|line| line.get(key));
        Vec::from_iter(values.map(|value| value.to_string().replace('"', ""))).join(" ")
    }

    #[test]
    fn repeats_are_counted_after_their_line() {
        let lines = lines(
            [1, 1, 1, u64::MAX, 1, 1].map(|n| (ACTION_DENY, n, false)),
            0,
        );
        assert_eq!(
            column(&lines, "event"),
            "start syscall repeat syscall syscall repeat end"
        );
        assert_eq!(column(&lines, "count"), "2 1");
        assert_eq!(lines[3]["args"][0], "0xffffffffffffffff");
        let own = std::env::current_exe().unwrap();
        assert_eq!(lines[1]["executable"], own.to_str().unwrap());
    }

    #[test]
    fn a_full_log_keeps_what_is_new_and_then_only_the_kill() {
        let calls = [
            (ACTION_DENY, 1, false),
            (ACTION_DENY, 1, false),
            (ACTION_LOG, 2, true),
            (ACTION_KILL, 3, true),
            (ACTION_KILL, 4, false),
        ];
        for (already, actions, dropped) in
            [(SOFT_LIMIT, "log kill", "103"), (HARD_LIMIT, "kill", "104")]
        {
            let lines = lines(calls, already);
            assert_eq!(column(&lines, "action"), actions);
            assert_eq!(column(&lines, "dropped"), dropped);
        }
    }
}
