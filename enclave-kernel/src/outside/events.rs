//! Acts on what the server says unasked. It runs only between syscalls.

use linux_raw_sys::general::{SI_KERNEL, SI_USER};
use vmpl_outside::{Event, News, Recipient};

use crate::prelude::*;
use crate::signal::{Info, Signal};
use crate::time;

impl Kernel {
    pub(crate) fn take_events(&self) {
        // A lie is on record already.
        let _ = self.link.take_events(&mut self.link.wire.borrow_mut());
        let next = || self.link.events.borrow_mut().pop_front();
        while let Some((event, payload)) = next() {
            let _ = self.take_event(event, payload);
            self.machine.relax();
        }
    }

    fn take_event(&self, event: Event, payload: Vec<u8>) -> Result {
        let link = &self.link;
        match event {
            Event::Handle(id, news) => {
                link.believe(
                    id <= link.newest_handle.get(),
                    "there is news of a handle that was never given",
                )?;
                if !matches!(news, News::Sent(_)) {
                    self.expect_changes();
                }
                let handle = link.handles.borrow().get(&id).and_then(Weak::upgrade);
                match (handle, news) {
                    (Some(handle), news)
                        if !matches!(news, News::Accepted { .. }) || self.net.listens(id) =>
                    {
                        handle.hear(news, payload)?;
                    }
                    (Some(_), _) => {
                        return Err(link.caught("a connection came where none is awaited"));
                    }
                    // The program has closed it in the meantime.
                    (None, News::Accepted { handle, .. }) => drop(link.adopt(handle)),
                    (None, _) => {}
                }
            }
            Event::Signal { number, to } => {
                let signal = Signal::new(number.into())
                    .map_err(|_| link.caught("there is no such signal"))?;
                self.expect_changes();
                // Its code and its empty address tell it from a fault, which Linux must not forge.
                let info = Info::new(signal, SI_USER.cast_signed());
                match (to, self.processes.first().filter(|_| self.admits(signal))) {
                    (_, None) => {}
                    (Recipient::FirstProcess, Some(first)) => self.signal_process(&first, info)?,
                    (Recipient::Group, Some(first)) => self.signal_group(first.group.get(), info),
                    (Recipient::Foreground, _) if signal.is_from_terminal() => {
                        let info = Info::new(signal, SI_KERNEL.cast_signed());
                        self.signal_group(self.terminal.foreground.get(), info);
                    }
                    (Recipient::Foreground, _) => {
                        return Err(link.caught("no terminal sends that signal"));
                    }
                }
            }
            Event::Visitor(handle) => self.receive_visitor(link.adopt(handle))?,
            Event::Changed => {}
            Event::Date(date) => {
                link.believe(time::is_date(date), "the date is impossible")?;
                self.clock.advance_date(date);
                self.report_usage();
            }
        }
        Ok(())
    }
}
