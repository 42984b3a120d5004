//! An enclave that runs a job for another machine.
//!
//! The server is on that machine, at the end of a channel whose keys only this kernel has. Linux here carries
//! the frames, and decides whose turn it is. It has no other say: even signals come from afar.

use vmpl_abi::enclave::Service;
use vmpl_channel::{Answer, Keys, PREFIX, Purpose, Refusal, tunnel};
use vmpl_outside::{Garbled, Receiver, Report, Request, Sender, Usage};

use crate::outside::Link;
use crate::prelude::*;
use crate::{Machine, machine};

/// Between calls, the kernel answers the date every second.
const MAX_SILENCE: u64 = 3 * crate::time::SECOND;

type Transport = (Box<dyn Sender>, Box<dyn Receiver>);

/// Has the monitor vouch for fresh keys, and waits for the job's owner to shake hands with them. The error says
/// why there is no job.
pub fn accept(
    machine: Rc<dyn Machine>,
    mut rings: Transport,
) -> core::result::Result<Rc<Link>, &'static str> {
    const BROKEN: &str = "the handshake is malformed, or is for another enclave";
    let keys = Keys::new(machine::random(&*machine), Service::WORKER, false);
    if !machine.claim(Some(&keys.service())) {
        return Err("this guest has run another enclave, or is running one");
    }
    send(&*machine, &mut rings, &[]).map_err(|_| BROKEN)?;
    let mut next = || receive(&*machine, &mut rings).map_err(|_| BROKEN);
    let (listed, first) = (next()?, next()?);
    let greeting = keys.greet(&first, machine::random(&*machine));
    let greeting = greeting.map_err(|_| BROKEN)?;
    let is_listed = greeting.purpose() == Purpose::Job && greeting.key()[..] == listed;
    // The first message may be a replay. What follows needs the fresh key of this answer.
    let (session, frame) = greeting.answer(match is_listed {
        true => Answer::Admitted,
        false => Answer::Refused(Refusal::NotListed),
    });
    send(&*machine, &mut rings, &frame[PREFIX..]).map_err(|_| BROKEN)?;
    if !is_listed {
        return Err("the handshake is not by the key whose turn it is");
    }
    let (sender, receiver) = tunnel::over(session, rings.0, rings.1);
    let (sender, receiver) = (Box::new(sender), Box::new(receiver));
    Ok(Link::new(machine, sender, receiver, true))
}

fn send(
    machine: &dyn Machine,
    (sender, _): &mut Transport,
    payload: &[u8],
) -> core::result::Result<(), Garbled> {
    while (sender.reserve(payload.len())?.map(|it| it.write(payload))).is_none() {
        machine.wait_for_server();
    }
    sender.send(&[], payload.len());
    Ok(())
}

fn receive(
    machine: &dyn Machine,
    (_, receiver): &mut Transport,
) -> core::result::Result<Vec<u8>, Garbled> {
    loop {
        if let Some(payload) = receiver.peek()?.map(|it| it.payload.to_vec()) {
            receiver.consume();
            return Ok(payload);
        }
        machine.wait_for_server();
    }
}

impl Kernel {
    /// The server has no cgroup to tell it this, and takes it for a sign of life too.
    pub(crate) fn report_usage(&self) {
        if self.link.is_remote {
            self.link.alive_at.set(self.machine.nanoseconds());
            self.link.post(Request::Report(Report::Usage(Usage {
                cpu_nanoseconds: self.scheduler.cpu_time.get(),
                peak_memory: self.peak_memory.get(),
            })));
        }
    }

    /// For a call that takes long: gives Linux the vCPU if its time is up, and the server a sign of life if one
    /// is overdue.
    pub(crate) fn relax(&self) {
        self.machine.relax();
        let silence = || {
            self.machine
                .nanoseconds()
                .saturating_sub(self.link.alive_at.get())
        };
        if self.link.is_remote && silence() > MAX_SILENCE {
            self.report_usage();
            self.link.pass_on();
        }
    }

    /// Whether the job keeps to its memory limit, which only its kernel knows.
    pub(crate) fn is_within_limit(&self) -> bool {
        let used = self.machine.memory_used();
        self.peak_memory.update(|it| it.max(used));
        used <= self.system.memory
    }
}
