//! The caller's side of a hotcall. [`vmpl_abi::hotcall`] has the protocol.

use core::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use vmpl_abi::hotcall::{HOT_CALLS, HOT_DONE, HOT_IDLE, HOT_POSTED, HOT_TAKEN};

use crate::{Call, Served};

/// Pauses in which a worker that runs at all takes a call. The host may have stopped its vCPU.
const PATIENCE: u32 = 2048;

/// The slot that the task has been given. It is a trait so that a model checker can stand in.
pub trait Slot {
    fn state(&self, order: Ordering) -> u32;
    fn set_state(&self, state: u32, order: Ordering);
    /// Atomically, with no ordering. Returns whether the state was `old`.
    fn exchange_state(&self, old: u32, new: u32) -> bool;
    fn write_call(&self, call: &Call);
    fn read_result(&self) -> u64;

    fn worker_is_polling(&self) -> bool;
    /// Until the worker says otherwise.
    fn take_worker_for_absent(&self);
    fn slice_is_over(&self) -> bool;
    fn pause(&self);
}

/// Has the worker run `call`, if it will. The slot is idle afterwards unless the call is pending.
pub fn post(slot: &impl Slot, call: &Call) -> Served {
    let eligible = HOT_CALLS.checked_shr(call.number).unwrap_or(0) & 1 != 0;
    if !eligible || !slot.worker_is_polling() {
        return Served::No;
    }
    slot.write_call(call);
    slot.set_state(HOT_POSTED, Release);
    let mut pauses = 0u32;
    loop {
        let served = match slot.state(Acquire) {
            HOT_POSTED => {
                if pauses >= PATIENCE || slot.slice_is_over() {
                    slot.take_worker_for_absent();
                }
                let in_vain = !slot.worker_is_polling() || slot.slice_is_over();
                (in_vain && slot.exchange_state(HOT_POSTED, HOT_IDLE)).then_some(Served::No)
            }
            // Linux's interrupts wait for us, and the worker may be waiting for one of them.
            HOT_TAKEN if slot.slice_is_over() => return Served::Pending,
            HOT_TAKEN => None,
            HOT_DONE => Some(Served::Result(slot.read_result())),
            _ => Some(Served::No),
        };
        if let Some(served) = served {
            slot.set_state(HOT_IDLE, Relaxed);
            return served;
        }
        slot.pause();
        pauses = pauses.saturating_add(1);
    }
}
