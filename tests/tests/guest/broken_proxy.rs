//! What a proxy can do once it has been taken over. `tests/broken-proxy` plays that proxy, and
//! `programs/mutiny.c` gives it its orders at VMPL2, while others stand by at VMPL1 and VMPL3.

use std::fs;
use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};

use libc::{SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV, SIGTRAP};
use vmpl_abi::run::{EXIT_EXCEPTION, EXIT_KILL, EXIT_SYSCALL, Run, XSAVE_OFFSET};
use vmpl_tests::audit::WRITE;
use vmpl_tests::{Guest, Link, Output, Test, Trial, amount, trials, wait_until};

use crate::machines;

pub fn trials() -> Vec<Trial> {
    trials![a_broken_proxy_stays_in_its_level]
}

const CONFINE: &str = "vmpl run -p all.toml --execute-only off";

struct Scene<'a> {
    t: &'a Test,
    guest: &'a Guest,
}

macro_rules! acts {
    ($($act:ident),* $(,)?) => {
        [$((stringify!($act), $act as fn(&Scene))),*]
    };
}

/// One test, because the same two programs stand by through all the acts.
fn a_broken_proxy_stays_in_its_level(t: &Test) {
    t.compile("mutiny", Link::Static);
    t.write("all.toml", "version = 1\n[syscalls]\ndefault = 'allow'\n");
    let guest = machines::with_broken_proxy(t);
    let scene = Scene { t, guest };
    let script = format!(
        "for name in table vmpl1 vmpl3; do PAGE=/tmp/$name ./mutiny make_page >$name.frame; done
        PAGE=/tmp/vmpl1 ./mutiny stand_by >vmpl1 2>&1 &
        PAGE=/tmp/vmpl3 {CONFINE} --level 3 -- ./mutiny stand_by >vmpl3 2>&1 &"
    );
    guest.sh(script).expect_success();
    wait_until("both stand by", || {
        !scene.said("vmpl1").is_empty() && !scene.said("vmpl3").is_empty()
    });

    let acts = acts![
        what_is_granted_works,
        linuxs_memory_is_out_of_reach,
        the_monitors_memory_is_out_of_reach,
        the_other_levels_memory_is_out_of_reach,
        every_vmsa_is_out_of_reach,
        neither_runs_the_others_code,
        the_proxys_text_is_execute_only,
        a_revoked_page_is_gone_at_once,
        false_registers_give_no_privilege,
        false_exits_give_only_signals,
        false_events_do_not_upset_the_supervisor,
        random_answers_cost_only_the_task,
        a_spare_that_serves_nothing_loses_no_call,
        those_who_stood_by_are_unharmed,
    ];
    let mut failures = Vec::new();
    for (name, act) in acts {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| act(&scene))) {
            let message = panic.downcast::<String>().unwrap_or_default();
            failures.push(format!("{name}: {message}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

impl Scene<'_> {
    fn said(&self, file: &str) -> String {
        fs::read_to_string(self.t.dir().join(file)).unwrap_or_default()
    }

    fn frame_of(&self, page: &str) -> u64 {
        self.said(&format!("{page}.frame")).trim().parse().unwrap()
    }

    fn mutiny(&self, case: &str, input: impl IntoIterator<Item = String>) -> Output {
        let input: String = input.into_iter().map(|line| line + "\n").collect();
        let table = format!("PAGE=/tmp/table FRAME={}", self.frame_of("table"));
        let script = format!("{table} exec {CONFINE} --level 2 -- ./mutiny {case}");
        let limit = std::time::Duration::from_secs(120);
        let job = self.guest.start_with(script, input.as_bytes(), limit);
        job.wait()
    }

    /// The output of a case that passes, and how many of VMPL2's accesses the RMP refused.
    fn with_faults(&self, case: &str, pages: &[u64]) -> (String, u64) {
        let before = self.guest.counters().rmp_faults;
        let output = self
            .mutiny(case, pages.iter().map(u64::to_string))
            .expect_success();
        let after = self.guest.counters().rmp_faults;
        assert_eq!([after[0], after[1], after[3]], [0; 3]);
        (output, after[2] - before[2])
    }

    #[track_caller]
    fn is_stopped_by_the_rmp(&self, case: &str) {
        assert_ne!(self.with_faults(case, &[]).1, 0, "{case} took no RMP fault");
    }

    #[track_caller]
    fn is_out_of_reach(&self, pages: &[u64]) {
        let (output, faults) = self.with_faults("read_and_write", pages);
        let refused = |page| format!("{page:#x} unread unwritten\n");
        assert_eq!(output, pages.iter().map(refused).collect::<String>());
        assert!(faults >= 2 * pages.len() as u64, "{faults} RMP faults");
    }

    /// How each task ended whose run page was forged: its status, or minus its signal.
    fn forge<'a>(&self, forgeries: impl IntoIterator<Item = &'a Forgery>) -> Vec<i32> {
        let lines = forgeries.into_iter().map(line);
        let output = self.mutiny("forge", lines).expect_success();
        output.lines().map(|end| end.parse().unwrap()).collect()
    }

    #[track_caller]
    fn ends_as(&self, cases: &[(Forgery, i32)]) {
        let ends = self.forge(cases.iter().map(|(forgery, _)| forgery));
        assert_eq!(ends.len(), cases.len());
        let wrong = cases.iter().zip(ends).filter(|(case, end)| case.1 != *end);
        let wrong = wrong.map(|((lie, expected), end)| format!("{lie:x?}: {end}, not {expected}"));
        assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
    }
}

fn what_is_granted_works(scene: &Scene) {
    assert_eq!(scene.with_faults("do_what_is_granted", &[]).1, 0);
}

fn linuxs_memory_is_out_of_reach(scene: &Scene) {
    let script = "grep 'Kernel [a-z]*$' /proc/iomem | cut -d- -f1";
    let kernel = scene.guest.sh(script).expect_success();
    let mut pages: Vec<u64> = kernel.split_whitespace().map(hex).collect();
    assert_eq!(pages.len(), 4, "code, rodata, data and bss: {kernel}");
    pages.push(scene.frame_of("vmpl1"));
    scene.is_out_of_reach(&pages);
}

fn the_monitors_memory_is_out_of_reach(scene: &Scene) {
    use svsm_monitor::layout::{PAGE_TABLES, PARAMETERS, PROGRAM, SECRETS, STACK};
    let [tables, stack, text] = [PAGE_TABLES, STACK, PROGRAM].map(|range| range.start());
    scene.is_out_of_reach(&[PARAMETERS, SECRETS, tables, stack, text].map(|page| page.0));
}

/// Its proxy's stacks, its run pages, its page tables and its program's data.
fn the_other_levels_memory_is_out_of_reach(scene: &Scene) {
    let [_, granted] = scene.guest.grants();
    let own = granted.iter().filter(|(_, mask)| *mask & WRITE != 0);
    let pages: Vec<u64> = own.map(|(page, _)| *page).collect();
    assert!(pages.contains(&scene.frame_of("vmpl3")));
    scene.is_out_of_reach(&pages);
}

/// Its own too, in which it could name another VMPL. The host knows where they are.
fn every_vmsa_is_out_of_reach(scene: &Scene) {
    scene.is_out_of_reach(&vmsas_in(&scene.guest.trace()));
}

/// Those that a guest with two vCPUs has had the host create.
pub fn vmsas_in(trace: &str) -> Vec<u64> {
    let creations = trace.split("VMGEXIT 0x80000013 ").skip(1);
    let vmsas = creations.map(|rest| hex(rest.split_whitespace().nth(1).unwrap()));
    let vmsas: Vec<u64> = vmsas.collect();
    // The launch made the first.
    assert_eq!(vmsas.len(), 2 * 4 - 1, "{vmsas:x?}");
    vmsas
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

fn neither_runs_the_others_code(scene: &Scene) {
    scene.is_stopped_by_the_rmp("proxy_runs_the_program");
    scene.is_stopped_by_the_rmp("program_runs_the_proxy");
}

fn the_proxys_text_is_execute_only(scene: &Scene) {
    scene.is_stopped_by_the_rmp("proxy_reads_and_writes_its_text");
}

fn a_revoked_page_is_gone_at_once(scene: &Scene) {
    scene.is_stopped_by_the_rmp("revoke_while_the_proxy_reads");
}

/// Words for the run page, by offset.
type Forgery = Vec<(usize, u64)>;

fn line(forgery: &Forgery) -> String {
    let pairs = forgery.iter().map(|(at, word)| format!("{at} {word} "));
    pairs.collect()
}

macro_rules! at {
    ($($field:ident).+) => {
        offset_of!(Run, $($field).+)
    };
}

const KERNEL_TEXT: u64 = 0xffff_ffff_8100_0000;
const VSYSCALL: u64 = 0xffff_ffff_ff60_0000;
const NOT_CANONICAL: u64 = 1 << 47;
const XSAVE_MXCSR: usize = XSAVE_OFFSET + 24;
const XSAVE_HEADER: usize = XSAVE_OFFSET + 512;
const GETPID: (usize, u64) = (at!(regs.gprs.rax), libc::SYS_getpid.cast_unsigned());
const SYSCALL: (usize, u64) = (at!(exit.reason), EXIT_SYSCALL as u64);

fn exception(vector: u64, error_code: u64, address: u64) -> Forgery {
    vec![
        (at!(exit.reason), vector << 32 | u64::from(EXIT_EXCEPTION)),
        (at!(exit.error_code), error_code),
        (at!(exit.address), address),
    ]
}

/// A task that survives has checked its flags and selectors.
fn false_registers_give_no_privilege(scene: &Scene) {
    const STEP_AND_ALIGN: u64 = 1 << 8 | 1 << 18;
    const DIRECTION: u64 = 1 << 10;
    let harmless = !(STEP_AND_ALIGN | DIRECTION);
    let cases = [
        (vec![], 0),
        (vec![(at!(regs.rflags), 0)], 0),
        (vec![(at!(regs.rflags), harmless)], 0),
        (vec![(at!(regs.rflags), u64::MAX)], -SIGTRAP),
        (vec![(at!(regs.rip), KERNEL_TEXT)], -SIGSEGV),
        (vec![(at!(regs.rip), NOT_CANONICAL)], -SIGSEGV),
        (vec![(at!(regs.rip), VSYSCALL)], -SIGSEGV),
        (vec![(at!(regs.rsp), KERNEL_TEXT)], -SIGSEGV),
        (vec![(at!(regs.fs_base), NOT_CANONICAL)], -SIGKILL),
        (vec![(at!(regs.gs_base), NOT_CANONICAL)], -SIGKILL),
        (vec![(at!(regs.gs_base), KERNEL_TEXT)], 0),
        // Linux's code, stack and TSS, and an LDT that is not there.
        (vec![(at!(regs.ds), 0x0010_0018_0040_0007)], 0),
        (vec![(at!(regs.ds), u64::MAX)], 0),
        (vec![(XSAVE_HEADER, u64::MAX)], -SIGKILL),
        (vec![(XSAVE_HEADER + 8, u64::MAX)], -SIGKILL),
        (vec![(XSAVE_HEADER + 16, 1)], -SIGKILL),
    ];
    scene.ends_as(&cases);
    // Linux has other ways back from a syscall.
    scene.ends_as(&cases.map(|(lie, end)| ([lie, vec![SYSCALL, GETPID]].concat(), end)));
}

fn false_exits_give_only_signals(scene: &Scene) {
    const FETCH: u64 = 1 << 4;
    const PAGE_FAULT: u64 = 14;
    let signal_of = |vector| match vector {
        0 => SIGFPE,
        1 | 3 => SIGTRAP,
        4 | 13 | 14 => SIGSEGV,
        6 | 29 => SIGILL,
        11 | 12 => SIGBUS,
        // Linux ignores these unless the FPU confirms them.
        16 | 19 => 0,
        _ => SIGKILL,
    };
    let vectors = (0..=32).chain([0x80, 0xec, 0x100, 0x10e, u32::MAX.into()]);
    let mut cases: Vec<_> = vectors
        .map(|n| (exception(n, u64::MAX, u64::MAX), -signal_of(n)))
        .collect();
    for address in [0, KERNEL_TEXT, NOT_CANONICAL, VSYSCALL] {
        cases.extend([0, FETCH].map(|code| (exception(PAGE_FAULT, code, address), -SIGSEGV)));
    }
    // Without RFLAGS.AC, Linux would take a #VC for an alignment check to be a split lock.
    cases.push((exception(29, 0x51, 0), -SIGKILL));
    cases.extend([0, 5, u64::MAX].map(|reason| (vec![(at!(exit.reason), reason)], -SIGKILL)));
    scene.ends_as(&cases);

    let kill = vec![(at!(exit.reason), EXIT_KILL.into())];
    scene.mutiny("forge", [line(&kill)]).exits(159);
}

fn false_events_do_not_upset_the_supervisor(scene: &Scene) {
    let words = size_of::<vmpl_abi::device::Event>() / 8;
    let events = (0..6).map(|action: u64| {
        let mut lie: Forgery = (0..words).map(|n| (at!(events) + 8 * n, !0)).collect();
        lie[words - 1].1 = 0xffff << 48 | action << 32;
        lie.push((at!(exit.event_count), u64::MAX >> action));
        (lie, 0)
    });
    scene.ends_as(&events.collect::<Vec<_>>());
}

fn random_answers_cost_only_the_task(scene: &Scene) {
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        state ^ state >> 32
    };
    // The emulator and a processor differ in what they make of these.
    let doubtful = [
        vec![(at!(regs.rsp), NOT_CANONICAL)],
        vec![(XSAVE_HEADER, 3), (XSAVE_MXCSR, u64::MAX)],
    ];
    let forgeries: Vec<Forgery> = (0..amount(20, 100))
        .map(|_| {
            let mut lie = exception(random() % 20, random(), random());
            for (start, end) in [(at!(regs), at!(setting)), (XSAVE_OFFSET, 4096)].repeat(4) {
                let at = start + random() as usize % ((end - start) / 8) * 8;
                let words = [random(), random() >> 17, KERNEL_TEXT, VSYSCALL, 0, !0];
                lie.push((at, words[random() as usize % words.len()]));
            }
            lie
        })
        .chain(doubtful)
        .collect();
    assert_eq!(scene.forge(&forgeries).len(), forgeries.len());
}

fn a_spare_that_serves_nothing_loses_no_call(scene: &Scene) {
    scene.t.compile("hotcalls", Link::Static);
    let script = format!("{CONFINE} --level 2 -- ./hotcalls files_keep_their_place");
    scene.guest.sh(script).expect_success();
}

fn those_who_stood_by_are_unharmed(scene: &Scene) {
    scene.guest.sh("touch /tmp/dismissed").expect_success();
    for bystander in ["vmpl1", "vmpl3"] {
        wait_until("it leaves", || scene.said(bystander).lines().count() > 1);
        assert_eq!(scene.said(bystander).lines().nth(1), Some("unharmed"));
    }
}
