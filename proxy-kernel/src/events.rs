//! The events of one slice, which reach the module together.

use syscalls::x86_64::Sysno;
use vmpl_abi::device::{ACTION_PROBE, Event};
use vmpl_abi::run::{EVENT_CAPACITY, MODE_INSPECT, MODE_INSPECT_SOCKET, MODE_TALLY};
use zerocopy::FromZeros;

/// libc tries some kinds of socket unasked, and the supervisor must tell those from the program's.
const SOCKET: u32 = Sysno::socket as u32;

pub struct Batch {
    /// Most slices have none, and are too short to spend time on clearing these.
    events: Option<[Event; EVENT_CAPACITY]>,
    length: usize,
    mode: u32,
}

impl Batch {
    pub fn new(mode: u32) -> Self {
        Self {
            events: None,
            length: 0,
            mode,
        }
    }

    pub fn events(&self) -> &[Event] {
        self.events.as_ref().map_or(&[], |all| &all[..self.length])
    }

    /// Whether the module must have these before the task goes on. If not, one more fits.
    pub fn is_due(&self) -> bool {
        let urgent = |event: &Event| {
            self.mode & MODE_INSPECT != 0
                || self.mode & MODE_INSPECT_SOCKET != 0 && event.number == SOCKET
                || event.action == ACTION_PROBE
        };
        self.length == EVENT_CAPACITY || self.events().last().is_some_and(urgent)
    }

    /// `event` has a count of 1.
    pub fn add(&mut self, event: Event) {
        let events = self.events.get_or_insert_with(FromZeros::new_zeroed);
        let mut earlier = events[..self.length].iter_mut();
        let same = if self.mode & MODE_TALLY != 0 {
            let socket = |it: &Event| (it.number == SOCKET).then(|| [0, 1, 2].map(|n| it.args[n]));
            let kind = |it: &Event| (it.action, it.number, it.rule, socket(it));
            earlier.find(|it| kind(it) == kind(&event))
        } else {
            let last = earlier.next_back();
            last.filter(|last| Event { count: 1, ..**last } == event)
        };
        match same {
            Some(same) => same.count = same.count.saturating_add(1),
            None => {
                events[self.length] = event;
                self.length += 1;
            }
        }
    }
}
