//! The pool's allocator against a plain reading of the four calls.

use std::cell::RefCell;

use proptest::prelude::*;
use proxy_kernel::Call;
use proxy_kernel::pool::{Allocator, Pages, Protection};
use vmpl_abi::pool::Pool;

const BASE: u64 = 0x7000_0000;
const COUNT: usize = 12;
const PAGE: u64 = 4096;
const MMAP: u32 = 9;
const MPROTECT: u32 = 10;
const MUNMAP: u32 = 11;
const MREMAP: u32 = 25;

/// Each mapped page, with its contents.
type Memory = [Option<(Protection, usize)>; COUNT];

struct Fake<'a>(&'a RefCell<Memory>);

impl Pages for Fake<'_> {
    fn protection(&self, page: usize) -> Option<Protection> {
        self.0.borrow()[page].map(|it| it.0)
    }

    fn protect(&mut self, page: usize, protection: Protection) {
        self.0.borrow_mut()[page].get_or_insert((protection, 0)).0 = protection;
    }

    fn free(&mut self, page: usize) {
        self.0.borrow_mut()[page] = None;
    }

    fn copy(&mut self, from: usize, to: usize) {
        let mut memory = self.0.borrow_mut();
        memory[to].as_mut().unwrap().1 = memory[from].unwrap().1;
    }
}

fn allocator(memory: &RefCell<Memory>) -> Allocator<Fake<'_>> {
    let range = Pool {
        base: BASE,
        pages: COUNT as u32,
        top: 0,
    };
    Allocator::new(&range, Fake(memory))
}

/// What Linux would leave after `call` has succeeded with `result`. It panics where Linux would not.
fn linux(mut memory: Memory, call: &Call, result: u64) -> Memory {
    let [address, length, third, fourth, ..] = call.args;
    let pages = |address: u64, length: u64| {
        assert!(address.is_multiple_of(PAGE) && length > 0);
        let start = ((address - BASE) / PAGE) as usize;
        start..start + length.div_ceil(PAGE) as usize
    };
    let protection = || match third {
        0 => Protection::None,
        1 => Protection::Read,
        3 => Protection::ReadWrite,
        _ => panic!("the pool has no such protection"),
    };
    match call.number {
        MMAP => {
            assert_eq!((address, fourth), (0, 0x22));
            for page in &mut memory[pages(result, length)] {
                assert_eq!(page.replace((protection(), 0)), None);
            }
        }
        MUNMAP => memory[pages(address, length)].fill(None),
        MPROTECT => {
            for page in &mut memory[pages(address, length)] {
                page.as_mut().unwrap().0 = protection();
            }
        }
        _ => {
            assert!(result == address || fourth == 1);
            let old = Vec::from_iter(memory[pages(address, length)].iter_mut().map(Option::take));
            let kept = old[0].unwrap().0;
            assert!(old.iter().all(|page| page.unwrap().0 == kept));
            for (index, page) in memory[pages(result, third)].iter_mut().enumerate() {
                let moved = old.get(index).map_or((kept, 0), |it| it.unwrap());
                assert_eq!(page.replace(moved), None);
            }
        }
    }
    memory
}

fn calls() -> impl Strategy<Value = Call> {
    let wild = || prop_oneof![Just(0), Just(u64::MAX), Just(BASE + 1), any::<u64>()];
    let address = prop_oneof![9 => (0..14u64).prop_map(|n| BASE + n * PAGE - PAGE), 1 => wild()];
    let length = || prop_oneof![9 => 1..5 * PAGE, 1 => wild()];
    (0..4usize, address, length(), length(), 0..5u64).prop_map(|(kind, at, old, new, bits)| {
        let (number, args) = [
            (MMAP, [0, old, bits, 0x22, 0, 0]),
            (MUNMAP, [at, old, 0, 0, 0, 0]),
            (MPROTECT, [at, old, bits, 0, 0, 0]),
            (MREMAP, [at, old, new, bits % 3, 0, 0]),
        ][kind];
        Call { number, args }
    })
}

proptest! {
    #[test]
    fn a_call_does_what_linux_would_or_nothing(calls in prop::collection::vec(calls(), 60)) {
        let memory = RefCell::new([None; COUNT]);
        let mut pool = allocator(&memory);
        for (step, call) in calls.iter().enumerate() {
            let before = *memory.borrow();
            let expected = pool.serve(call).map_or(before, |result| linux(before, call, result));
            prop_assert_eq!(*memory.borrow(), expected);
            let top = expected.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
            prop_assert_eq!(pool.top() as usize, top);
            for (index, page) in memory.borrow_mut().iter_mut().flatten().enumerate() {
                page.1 = (step + 1) * COUNT + index;
            }
        }
    }
}

#[test]
fn all_four_calls_are_served_until_the_pool_is_full() {
    let memory = RefCell::new([None; COUNT]);
    let mut pool = allocator(&memory);
    let mut call = |number, [a, b, c, d]: [u64; 4]| {
        let args = [a, b, c, d, 0, 0];
        pool.serve(&Call { number, args })
    };
    assert_eq!(call(MMAP, [0, PAGE, 3, 0x22]), Some(BASE));
    assert_eq!(call(MREMAP, [BASE, PAGE, 2 * PAGE, 0]), Some(BASE));
    assert_eq!(call(MMAP, [0, 1, 3, 0x22]), Some(BASE + 2 * PAGE));
    assert_eq!(call(MPROTECT, [BASE, 2 * PAGE, 1, 0]), Some(0));
    let moved = call(MREMAP, [BASE, 2 * PAGE, 9 * PAGE, 1]);
    assert_eq!(moved, Some(BASE + 3 * PAGE));
    assert_eq!(call(MMAP, [0, 3 * PAGE, 3, 0x22]), None);
    assert_eq!(call(MUNMAP, [BASE + 2 * PAGE, PAGE, 0, 0]), Some(0));
    assert_eq!(call(MMAP, [0, 3 * PAGE, 3, 0x21]), None);
    assert_eq!(call(MMAP, [0, 3 * PAGE, 3, 0x22]), Some(BASE));
}
