use proxy_kernel::{DEBUG, Exception, GENERAL_PROTECTION, PAGE_FAULT, Slice, Stop};
use vmpl_abi::device::{ACTION_ALLOW, ACTION_DENY, ACTION_KILL, ACTION_LOG, ACTION_PROBE, Event};
use vmpl_abi::run::{
    EVENT_CAPACITY, EXIT_EXCEPTION, EXIT_KILL, EXIT_SYSCALL, EXIT_YIELD, Exit, MODE_ANSWER,
    MODE_INSPECT, MODE_INSPECT_SOCKET, MODE_TALLY, MODE_TRACE, Regs, Setting,
};
use vmpl_filter::{Action, Verdict, encode};
use zerocopy::FromZeros;

const ALLOWED: u64 = 0;
const LOGGED: u64 = 1;
const DENIED: u64 = 2;
const FATAL: u64 = 3;
const GETPID: u64 = 39;
const IP: u64 = 0x40_1000;
const GETTIMEOFDAY: usize = 96;
const EACCES: u16 = 13;

fn policy(gettimeofday: Action) -> Vec<u8> {
    let mut actions = vec![
        Action::Allow,
        Action::Log,
        Action::Deny(EACCES),
        Action::Kill,
    ];
    actions.resize(GETTIMEOFDAY + 1, gettimeofday);
    let verdicts = actions
        .into_iter()
        .zip(100..)
        .map(|(action, rule)| Verdict { action, rule });
    encode(&verdicts.collect::<Vec<_>>()).collect()
}

struct Outcome {
    exit: Exit,
    regs: Regs,
    events: Vec<Event>,
    /// RAX each time that the program was resumed.
    results: Vec<i64>,
}

fn in_mode(mode: u32) -> Setting {
    let mut setting = Setting::new_zeroed();
    (setting.mode, setting.ids.pid) = (mode, 77);
    setting
}

fn play(filter: &[u8], script: &[(Stop, u64)]) -> Outcome {
    play_in(&in_mode(0), filter, script)
}

/// Plays a program that stops for each of `script` in turn, with that value in RAX and RDI.
fn play_in(setting: &Setting, filter: &[u8], script: &[(Stop, u64)]) -> Outcome {
    let mut regs = Regs::new_zeroed();
    regs.rip = IP;
    let gprs = &mut regs.gprs;
    [
        gprs.rdi, gprs.rsi, gprs.rdx, gprs.r10, gprs.r8, gprs.r9, gprs.rcx,
    ] = [1, 2, 3, 4, 5, 6, 7];

    let (mut slice, mut results) = (Slice::new(filter, setting), Vec::new());
    let resume = |regs: &mut Regs| {
        let (stop, rax) = script[results.len()];
        results.push(regs.gprs.rax.cast_signed());
        (regs.gprs.rax, regs.gprs.rdi) = (rax, rax);
        stop
    };
    let exit = slice.run(&mut regs, resume, |call| call.answer(setting));
    assert_eq!(exit.event_count, slice.events().len() as u32);
    Outcome {
        exit,
        regs,
        events: slice.events().to_vec(),
        results,
    }
}

fn call(numbers: &[u64]) -> Outcome {
    call_in(0, numbers)
}

fn call_in(mode: u32, numbers: &[u64]) -> Outcome {
    let script: Vec<_> = numbers
        .iter()
        .map(|&number| (Stop::Syscall, number))
        .collect();
    play_in(&in_mode(mode), &policy(Action::Allow), &script)
}

#[test]
fn an_allowed_call_goes_to_linux_unchanged_and_unrecorded() {
    let outcome = call(&[ALLOWED]);
    assert_eq!(outcome.exit.reason, EXIT_SYSCALL);
    assert_eq!((outcome.regs.gprs.rax, outcome.regs.gprs.r10), (ALLOWED, 4));
    assert_eq!(outcome.events, []);
}

#[test]
fn a_logged_call_goes_to_linux_with_its_arguments_recorded() {
    let outcome = call(&[LOGGED]);
    assert_eq!(outcome.exit.reason, EXIT_SYSCALL);
    let args = [1, 2, 3, 4, 5, 6];
    let event = Event {
        args,
        number: 1,
        rule: 101,
        action: ACTION_LOG,
        ip: IP,
        count: 1,
        ..Event::new_zeroed()
    };
    assert_eq!(outcome.events, [event]);
}

#[test]
fn a_denied_call_is_answered_without_leaving_the_level() {
    let outcome = call(&[DENIED, 1 << 32 | DENIED, 0x4000_0000, ALLOWED]);
    assert_eq!(outcome.results, [0, -13, -13, -38]);
    assert_eq!(outcome.exit.reason, EXIT_SYSCALL);
    assert!(
        outcome
            .events
            .iter()
            .all(|event| event.action == ACTION_DENY)
    );
    assert_eq!(outcome.events.len(), 3);
}

/// A hundred denied calls whose arguments differ, and one that is allowed.
fn varied_denials() -> Vec<u64> {
    (0..100)
        .map(|n| n << 32 | DENIED)
        .chain([ALLOWED])
        .collect()
}

#[test]
fn equal_denials_share_an_event_and_under_a_tally_so_do_similar_ones() {
    let equal = call(&[[DENIED; 100].as_slice(), &[ALLOWED]].concat());
    for outcome in [equal, call_in(MODE_TALLY, &varied_denials())] {
        assert_eq!(outcome.exit.reason, EXIT_SYSCALL);
        assert_eq!(
            Vec::from_iter(outcome.events.iter().map(|e| e.count)),
            [100]
        );
    }
}

#[test]
fn kinds_of_socket_stay_apart_and_can_be_inspected_alone() {
    const SOCKET: u64 = 41;
    let script = [DENIED, SOCKET, SOCKET, 1 << 32 | SOCKET, ALLOWED].map(|it| (Stop::Syscall, it));
    let counts = |mode| {
        let outcome = play_in(&in_mode(mode), &policy(Action::Deny(EACCES)), &script);
        Vec::from_iter(outcome.events.iter().map(|event| event.count))
    };
    assert_eq!(counts(MODE_TALLY), [1, 2, 1]);
    assert_eq!(counts(MODE_TALLY | MODE_INSPECT_SOCKET), [1, 1]);
}

#[test]
fn an_inspected_task_stops_at_its_first_event() {
    let outcome = call_in(MODE_INSPECT, &varied_denials());
    assert_eq!((outcome.exit.reason, outcome.events.len()), (EXIT_YIELD, 1));
    let outcome = call_in(MODE_INSPECT | MODE_TRACE, &[ALLOWED]);
    assert_eq!(outcome.exit.reason, EXIT_SYSCALL);
    assert_eq!(outcome.events[0].action, ACTION_ALLOW);
}

#[test]
fn getpid_is_answered_only_if_the_module_and_the_policy_both_let_it() {
    assert_eq!(call_in(MODE_ANSWER, &[GETPID, ALLOWED]).results, [0, 77]);
    assert_eq!(call(&[GETPID]).exit.reason, EXIT_SYSCALL);
    let script = [(Stop::Syscall, GETPID), (Stop::Tick, 0)];
    let denying = policy(Action::Deny(EACCES));
    let outcome = play_in(&in_mode(MODE_ANSWER), &denying, &script);
    assert_eq!(outcome.results, [0, -13]);
}

#[test]
fn a_probe_is_recorded_and_hidden_from_a_tracer() {
    let mut setting = in_mode(0);
    (setting.breakpoints, setting.probes) = ([IP; 4], [0, 3, 0, 0]);
    // Slots 0 and 1 are enabled. The processor may report the others all the same.
    setting.dr7 = 0b1010;
    let debug = |address| {
        let exception = Exception {
            vector: DEBUG,
            error_code: 0,
            address,
        };
        play_in(&setting, &[], &[(Stop::Exception(exception), 1)])
    };

    let alone = debug(0b0110);
    assert_eq!(
        (alone.exit.reason, alone.regs.rflags),
        (EXIT_YIELD, 1 << 16)
    );
    let event = alone.events[0];
    assert_eq!((event.action, event.number), (ACTION_PROBE, 2));
    assert_eq!(event.args, [1, 2, 3, 7, 5, 6]);

    let both = debug(0b0011);
    assert_eq!((both.exit.reason, both.exit.address), (EXIT_EXCEPTION, 1));
    assert_eq!(both.events.len(), 1);
    assert_eq!(debug(0b0001).events, []);
}

#[test]
fn a_flood_of_denials_yields_before_an_event_is_lost() {
    let outcome = call(&varied_denials());
    assert_eq!(outcome.exit.reason, EXIT_YIELD);
    assert_eq!(outcome.events.len(), EVENT_CAPACITY);
    assert_eq!(outcome.results.len(), EVENT_CAPACITY);
    assert_eq!(outcome.regs.gprs.rax.cast_signed(), -13);
}

#[test]
fn a_fatal_call_is_the_last_event() {
    let outcome = call(&[DENIED, FATAL]);
    assert_eq!(outcome.exit.reason, EXIT_KILL);
    assert_eq!(outcome.events[1].action, ACTION_KILL);
}

#[test]
fn a_rewritten_call_is_judged_once_more() {
    let filter = policy(Action::Allow);
    for (number, reason, rax) in [
        (ALLOWED, EXIT_SYSCALL, 0),
        (DENIED, EXIT_YIELD, -13),
        (FATAL, EXIT_KILL, 3),
    ] {
        let mut regs = Regs::new_zeroed();
        regs.gprs.rax = number;
        let exit = Slice::new(&filter, &in_mode(0)).judge_again(&mut regs);
        assert_eq!((exit.reason, regs.gprs.rax.cast_signed()), (reason, rax));
    }
}

#[test]
fn a_broken_filter_kills() {
    let outcome = play(b"not a filter", &[(Stop::Syscall, ALLOWED)]);
    assert_eq!(outcome.exit.reason, EXIT_KILL);
}

#[test]
fn a_tick_yields_whatever_is_in_rax() {
    let outcome = play(&policy(Action::Allow), &[(Stop::Tick, FATAL)]);
    assert_eq!(outcome.exit.reason, EXIT_YIELD);
    assert_eq!(outcome.events, []);
}

#[test]
fn a_jump_to_the_vsyscall_page_is_judged_and_a_read_of_it_is_not() {
    const ADDRESS: u64 = 0xffff_ffff_ff60_0000;
    let fault = |action, error_code| {
        let exception = Exception {
            vector: PAGE_FAULT,
            error_code,
            address: ADDRESS,
        };
        let exit = play(&policy(action), &[(Stop::Exception(exception), 0)]).exit;
        (exit.reason, exit.vector, exit.address)
    };
    let forwarded = (EXIT_EXCEPTION, PAGE_FAULT.into(), ADDRESS);
    let refused = (EXIT_EXCEPTION, GENERAL_PROTECTION.into(), 0);

    assert_eq!(fault(Action::Allow, 0x14), forwarded);
    assert_eq!(fault(Action::Deny(EACCES), 0x14), refused);
    assert_eq!(fault(Action::Kill, 0x14).0, EXIT_KILL);
    assert_eq!(fault(Action::Kill, 0x04), forwarded);
}
