//! Tells the supervisor what the policy did.
//!
//! This is the only way in which registers or memory can leave other than by a write, and it is shut
//! unless the enclave was launched with a log or a trace.

use syscalls::x86_64::Sysno;
use vmpl_abi::device::{
    ACTION_FAULT, ACTION_RETURN, ACTION_SIGNAL, EVENT_NO_ARGUMENTS, EVENT_WAITING, Event,
};
use vmpl_bare_metal::exception::Exception;
use vmpl_outside::{Disclosure, MAX_PAYLOAD, Question, Reply, Report, Request, Used};

use crate::prelude::*;
use crate::signal::Info;

/// With `SOCK_NONBLOCK` and `SOCK_CLOEXEC`.
const SOCKET_TYPE: u64 = 0x8_080f;

/// A number that Linux could never give to a call is only the contents of a register.
fn public_number(number: u32) -> u32 {
    if number < 1024 { number } else { u32::MAX }
}

impl Task<'_> {
    pub fn report_unimplemented(&self, number: u32) {
        self.report(Report::Unimplemented(public_number(number)));
    }

    pub fn report(&self, report: Report) {
        self.kernel.link.post(Request::Report(report));
    }

    pub(super) fn report_verdict(&self, action: u16, rule: u32, errno: u16) {
        let (call, args) = self.call_registers();
        let mut event = Event {
            rule,
            errno,
            ..self.event(action, call)
        };
        if self.kernel.policy.disclosure != Disclosure::Numbers {
            let result = self.thread.regs.borrow().rsp;
            return self.disclose(Event {
                args,
                result,
                ..event
            });
        }
        event.number = public_number(call);
        // The family, type and protocol of a socket tell libc's probes from the program's own.
        if call == Sysno::socket as u32 {
            event.args[..3].copy_from_slice(&[
                args[0] & 0x3f,
                args[1] & SOCKET_TYPE,
                args[2] & 0xff,
            ]);
        } else {
            event.flags = EVENT_NO_ARGUMENTS;
        }
        self.kernel
            .link
            .post_with(Request::Report(Report::Event), event.as_bytes());
    }

    pub(super) fn report_refusal(&self, used: Used, errno: Errno) {
        // With a trace, the supervisor works that out from the call.
        if !self.is_traced() {
            let (tid, call) = (self.thread.tid.get(), self.call_registers().0);
            self.report(Report::Refused {
                tid,
                call,
                used,
                errno,
            });
        }
    }

    pub fn trace_return(&self, number: u32, args: [u64; 6], result: u64) {
        if self.is_traced() && !super::is_unjudged(number) {
            self.disclose(Event {
                args,
                result,
                ..self.event(ACTION_RETURN, number)
            });
        }
    }

    pub fn trace_signal(&self, info: &Info, handler: u64) {
        if self.is_traced() {
            let args = [
                info.code.cast_unsigned().into(),
                info.fields[0],
                handler,
                0,
                0,
                0,
            ];
            self.disclose(Event {
                args,
                ..self.event(ACTION_SIGNAL, info.signal().number())
            });
        }
    }

    pub fn trace_fault(&self, exception: Exception) {
        if self.is_traced() {
            let args = [exception.error_code, 0, 0, 0, 0, 0];
            self.disclose(Event {
                args,
                ..self.event(ACTION_FAULT, exception.vector.into())
            });
        }
    }

    fn is_traced(&self) -> bool {
        self.kernel.policy.disclosure == Disclosure::Everything
    }

    fn event(&self, action: u16, number: u32) -> Event {
        Event {
            action,
            number,
            tid: self.thread.tid.get(),
            count: 1,
            ..Event::new_zeroed()
        }
    }

    /// Reports `event`, and answers questions about the thread until there are no more.
    fn disclose(&self, mut event: Event) {
        (event.ip, event.flags) = (self.thread.regs.borrow().rip, EVENT_WAITING);
        let (mut report, mut payload) = (Report::Event, event.as_bytes().to_vec());
        let link = &self.kernel.link;
        while let Ok(Reply::Question(question)) =
            link.exchange(Request::Report(report), &payload, 0, |reply, _| Ok(reply))
        {
            (report, payload) = (Report::Answer, self.answer(question).unwrap_or_default());
            payload.truncate(MAX_PAYLOAD);
        }
    }

    fn answer(&self, question: Question) -> Result<Vec<u8>> {
        match question {
            Question::Memory { address, len } => {
                self.get_bytes(Address(address), len.min(MAX_PAYLOAD))
            }
            Question::Entry(name) => self.own_proc_entry(&name),
            Question::Protocol(fd) => self.protocol_name(fd).map(Into::into),
        }
    }
}
