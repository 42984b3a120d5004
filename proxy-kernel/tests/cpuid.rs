use proxy_kernel::{Exception, Slice, Stop};
use vmpl_abi::cpuid::{CpuidAnswer, CpuidPage};
use vmpl_abi::run::{EXIT_YIELD, Regs, Setting};
use zerocopy::FromZeros;

const SITE: u64 = 0x40_1000;
const CPUID: u64 = 0x72;
const SINGLE_STEP: u64 = 1 << 8;

/// It knows all of leaf 1, and subleaf 1 of leaf 7. What lies beyond its counts is stale.
fn page() -> CpuidPage {
    let mut page = CpuidPage::new_zeroed();
    (page.answer_count, page.site_count) = (2, 1);
    page.sites[..2].copy_from_slice(&[SITE, SITE + 0x10]);
    let keys = [(1, 0, 0), (7, 1, u32::MAX), (4, 0, 0)];
    for (answer, (leaf, subleaf, subleaf_mask)) in page.answers.iter_mut().zip(keys) {
        *answer = CpuidAnswer {
            leaf,
            subleaf,
            subleaf_mask,
            reserved: 0,
            eax: leaf + 10,
            ebx: 20,
            ecx: 30,
            edx: 40,
        };
    }
    page
}

/// The registers after a #VC with this `error_code`, or `None` if it goes to the module.
fn ask(
    page: Option<&CpuidPage>,
    error_code: u64,
    [rip, rax, rcx, rflags]: [u64; 4],
) -> Option<Regs> {
    let (setting, mut regs) = (Setting::new_zeroed(), Regs::new_zeroed());
    (regs.rip, regs.gprs.rax, regs.gprs.rcx, regs.rflags) = (rip, rax, rcx, rflags);
    regs.gprs.rbx = u64::MAX;
    let before = regs;
    let exception = Exception {
        vector: 29,
        error_code,
        address: 0,
    };
    let mut stops = [Stop::Exception(exception), Stop::Tick].into_iter();
    let mut slice = Slice::new(&[], &setting).with_cpuid(page);
    let exit = slice.run(&mut regs, |_| stops.next().unwrap(), |_| None);
    assert_eq!(exit.reason == EXIT_YIELD, regs != before);
    (exit.reason == EXIT_YIELD).then_some(regs)
}

#[test]
fn a_known_leaf_at_a_known_site_is_answered() {
    for (rax, rcx, eax) in [(1, 0x1234, 11), (1 << 32 | 7, 1 << 32 | 1, 17)] {
        let regs = ask(Some(&page()), CPUID, [SITE, rax, rcx, 0]).unwrap();
        let gprs = regs.gprs;
        assert_eq!([gprs.rax, gprs.rbx, gprs.rcx, gprs.rdx], [eax, 20, 30, 40]);
        assert_eq!(regs.rip, SITE + 2);
    }
}

#[test]
fn all_else_goes_to_the_module() {
    let known = [SITE, 1, 0, 0];
    assert_eq!(ask(None, CPUID, known), None);
    assert_eq!(ask(Some(&page()), CPUID + 1, known), None);
    for case in [
        // A prefix.
        [SITE - 1, 1, 0, 0],
        [SITE + 0x10, 1, 0, 0],
        [SITE, 4, 0, 0],
        [SITE, 7, 0, 0],
        [SITE, 1, 0, SINGLE_STEP],
    ] {
        assert_eq!(ask(Some(&page()), CPUID, case), None, "{case:x?}");
    }
}
