//! For `vmpl policy learn`: writes each entry that the policy lacks, as a line of JSON.
//!
//! They go out at once, so that a run which is killed still leaves what it found.

use std::collections::BTreeSet;
use std::io::{self, Write};

use vmpl_files::destinations::Sink;
use vmpl_policy::{Call, Origin, Policy};
use vmpl_wire::learned::{Entry, Key, MAX_SIZE};

use super::incident::Verdict;
use super::json::push_line;
use super::task::Task;

pub struct Learner {
    file: Sink,
    known: BTreeSet<Entry>,
    text: Vec<u8>,
    flushed: usize,
    /// Entries for which there was no room.
    pub dropped: u64,
}

impl Learner {
    pub fn new(file: Sink) -> Self {
        Self {
            file,
            known: BTreeSet::new(),
            text: Vec::new(),
            flushed: 0,
            dropped: 0,
        }
    }

    pub fn add(&mut self, entry: Entry) {
        if self.known.contains(&entry) {
            return;
        }
        let size = self.text.len();
        push_line(&mut self.text, &entry);
        if self.text.len() <= MAX_SIZE {
            self.known.insert(entry);
        } else {
            self.text.truncate(size);
            self.dropped += 1;
        }
    }

    /// Returns whether learning settles it. What the user has written a rule for is left to them.
    pub fn add_verdict(&mut self, verdict: Verdict, policy: &Policy) -> bool {
        match (verdict.call, policy.origin(verdict.rule)) {
            (Some(call), Some(Origin::Default)) if !policy.has_rule_for(call) => {
                self.add(Entry::exact(Key::Allow, call.name()));
                true
            }
            (Some(call), Some(Origin::Net)) => ["socket", "listen"].contains(&call.name()),
            _ => false,
        }
    }

    /// The kinds of socket, whatever the verdict: while `allow` lacks the call, `[net]` is not asked.
    pub fn add_call(&mut self, task: &Task, call: Call, args: &[u64; 6]) {
        const TYPE_MASK: i32 = 0xf;
        let [first, kind, protocol, ..] = args.map(|arg| (arg as u32).cast_signed());
        let (key, text) = match (call.name(), first, kind & TYPE_MASK) {
            ("socket", libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM) => return,
            ("socket", libc::AF_INET | libc::AF_INET6, libc::SOCK_DGRAM) => {
                // One that blocks is free until it is used.
                if kind & libc::SOCK_NONBLOCK == 0 {
                    return;
                }
                (Key::Connect, "udp")
            }
            ("socket", libc::AF_NETLINK, _) if protocol == libc::NETLINK_ROUTE => return,
            ("socket", libc::AF_UNIX, _) => (Key::Connect, "unix"),
            ("socket", ..) => (Key::Connect, "any"),
            ("listen", fd, _) => match task.protocol(fd) {
                Some(name) if name.starts_with("UNIX") => (Key::Listen, "unix"),
                _ => return,
            },
            _ => return,
        };
        self.add(Entry::exact(key, text));
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let flushed = std::mem::replace(&mut self.flushed, self.text.len());
        self.file.write_all(&self.text[flushed..])
    }
}
