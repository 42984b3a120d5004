//! Every interleaving of the proxy's real code with a model of `guest-module/hotcall.c`.

use std::cell::Cell;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, AtomicU32};
use loom::thread;
use proxy_kernel::hotcall::{Slot, post};
use proxy_kernel::{Call, Served};
use vmpl_abi::hotcall::{HOT_DECLINED, HOT_DONE, HOT_IDLE, HOT_POSTED, HOT_TAKEN};

const WRITE: u32 = 1;
/// The worker declines the call with this argument, and doubles any other.
const UNSUITED: u64 = 2;

/// Plain memory: loom fails the test if two threads reach it with nothing to order them.
#[derive(Default)]
struct Plain<T>(UnsafeCell<T>);

#[expect(unsafe_code, reason = "loom checks these accesses")]
impl<T: Copy> Plain<T> {
    fn get(&self) -> T {
        // SAFETY: loom runs one thread at a time.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: T) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

#[derive(Default)]
struct World {
    state: AtomicU32,
    polling: AtomicBool,
    argument: Plain<u64>,
    result: Plain<u64>,
    /// The module's private record of the slot's owner.
    owned: AtomicBool,
    last_result: Plain<Option<u64>>,
    /// The task's own memory: a sum of the arguments of the calls that have run.
    effects: Plain<u64>,
}

impl World {
    fn poll(&self) {
        if self.state.load(Relaxed) != HOT_POSTED || !self.owned.swap(false, AcqRel) {
            return;
        }
        let state = &self.state;
        if (state.compare_exchange(HOT_POSTED, HOT_TAKEN, AcqRel, Relaxed)).is_ok() {
            let result = Some(self.argument.get()).filter(|&it| it != UNSUITED);
            self.effects.set(self.effects.get() + result.unwrap_or(0));
            self.last_result.set(result.map(|it| 2 * it));
            self.result.set(2 * result.unwrap_or(0));
            state.store(result.map_or(HOT_DECLINED, |_| HOT_DONE), Release);
        }
        self.owned.swap(true, AcqRel);
    }

    fn take_back(&self) -> Option<u64> {
        let owned = &self.owned;
        while owned
            .compare_exchange(true, false, AcqRel, Relaxed)
            .is_err()
        {
            thread::yield_now();
        }
        self.last_result.get()
    }
}

struct Proxy<'a> {
    world: &'a World,
    pauses_left: Cell<u32>,
}

impl Slot for Proxy<'_> {
    fn state(&self, order: Ordering) -> u32 {
        self.world.state.load(order)
    }

    fn set_state(&self, state: u32, order: Ordering) {
        // Loom orders plain stores more loosely than any processor does.
        self.world.state.swap(state, order);
    }

    fn exchange_state(&self, old: u32, new: u32) -> bool {
        let state = &self.world.state;
        state.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }

    fn write_call(&self, call: &Call) {
        self.world.argument.set(call.args[0]);
    }

    fn read_result(&self) -> u64 {
        self.world.result.get()
    }

    fn worker_is_polling(&self) -> bool {
        self.world.polling.load(Relaxed)
    }

    fn take_worker_for_absent(&self) {
        self.world.polling.store(false, Relaxed);
    }

    fn slice_is_over(&self) -> bool {
        self.pauses_left.get() == 0
    }

    fn pause(&self) {
        self.pauses_left
            .set(self.pauses_left.get().saturating_sub(1));
        thread::yield_now();
    }
}

/// One slice: calls until one does not come back from the worker. Returns how the last one ended.
fn stay(arguments: [u64; 2], pauses: u32) -> Served {
    let world = Arc::new(World::default());
    world.owned.store(true, Relaxed);
    world.polling.store(true, Relaxed);
    let worker = Arc::clone(&world);
    let worker = thread::spawn(move || {
        worker.poll();
        worker.poll();
        worker.polling.store(false, Relaxed);
    });

    let proxy = Proxy {
        world: &world,
        pauses_left: Cell::new(pauses),
    };
    let (mut by_worker, mut served) = (0, Served::No);
    for argument in arguments {
        let args = [argument; 6];
        served = post(
            &proxy,
            &Call {
                number: WRITE,
                args,
            },
        );
        let result = match served {
            Served::Result(result) => Some(result),
            Served::Pending => world.take_back(),
            Served::No => None,
        };
        assert!(result.is_none_or(|it| it == 2 * argument && argument != UNSUITED));
        by_worker += result.map_or(0, |_| argument);
        if !matches!(served, Served::Result(_)) {
            break;
        }
    }
    if served != Served::Pending {
        assert_eq!(world.state.load(Acquire), HOT_IDLE);
        world.take_back();
    }
    // The task is Linux's again, so the worker may no longer touch it.
    assert_eq!(world.effects.get(), by_worker);
    worker.join().unwrap();
    served
}

#[test]
fn a_call_runs_exactly_once_and_only_while_its_task_is_lent() {
    static ENDINGS: std::sync::Mutex<[bool; 3]> = std::sync::Mutex::new([false; 3]);
    for arguments in [[1, 4], [1, UNSUITED]] {
        for pauses in 0..3 {
            loom::model(move || {
                let ending = match stay(arguments, pauses) {
                    Served::No => 0,
                    Served::Result(_) => 1,
                    Served::Pending => 2,
                };
                ENDINGS.lock().unwrap()[ending] = true;
            });
        }
    }
    assert_eq!(*ENDINGS.lock().unwrap(), [true; 3]);
}
