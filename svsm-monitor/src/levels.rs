//! The memory and the first state of VMPL2 and VMPL3. Each runs the proxy, except that in an enclave
//! image VMPL2 runs the enclave kernel.
//!
//! All of it is laid out during the boot. A level can rewrite its own page tables and blocks, so once
//! it exists the monitor touches nothing of them but the enclave kernel's calling areas.

use core::ops::Range;

use arrayvec::ArrayVec;
use spin::Once;
use vmpl_abi::LowerLevel;
use vmpl_abi::boot::MaskResults;
use vmpl_abi::enclave::{self, Facts};
use vmpl_abi::monitor::MAX_VCPUS;
use vmpl_abi::proxy::{BLOCK_SIZE, BLOCKS_BASE, Boot, IMAGE_BASE, block};
use vmpl_abi::run::{PROXY_SLOT, WINDOW_SLOT};
use vmpl_snp::vmsa::Vmsa;
use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE, PageSize, Rights, Vmpl};

use crate::launch::{Parameters, RESTRICTED_FEATURES};
use crate::memory::{Arena, Owner, PageTables, Pages, Region};
use crate::paging::{self, Flags};
use crate::ram::must;
use crate::{Platform, Reason, Stop, layout};

/// The rights for the proxy's text, best first. Some processors refuse execute without read, or
/// supervisor execute without user execute.
const TEXT_RIGHTS: [Rights; 4] = {
    let execute = Rights::SUPERVISOR_EXECUTE;
    [
        execute,
        execute.union(Rights::READ),
        execute.union(Rights::USER_EXECUTE),
        execute.union(Rights::READ).union(Rights::USER_EXECUTE),
    ]
};

pub fn vmpl(level: LowerLevel) -> Vmpl {
    match level {
        LowerLevel::Two => Vmpl::Two,
        LowerLevel::Three => Vmpl::Three,
    }
}

pub struct Levels {
    /// Whether the processor accepts user execute without read.
    pub execute_only: bool,
    pub masks: MaskResults,
    text_rights: Rights,
    levels: [Level; 2],
}

/// What only the enclave kernel's level has.
struct EnclaveParts {
    facts: Region<'static>,
    /// By slot.
    calling_areas: ArrayVec<Region<'static>, MAX_VCPUS>,
}

struct Level {
    text: Region<'static>,
    rodata: Region<'static>,
    enclave: Option<EnclaveParts>,
    /// The page tables and the blocks.
    memory: GpaRange,
    /// The part of `memory` that is not shared with the host.
    private: Region<'static>,
    /// They map the proxy and the window, and no program.
    idle: PageTables,
    /// The third-level table in `PROXY_SLOT`.
    proxy_table: Gpa,
    /// By slot.
    vmsas: ArrayVec<Region<'static>, MAX_VCPUS>,
    created: Once,
}

impl Levels {
    pub fn new(
        arena: &mut Arena<impl Platform>,
        parameters: &Parameters,
        vcpus: usize,
    ) -> Result<Self, Stop> {
        let platform = arena.platform;
        let scratch = &arena.private_page()?;
        let probe = |rights| platform.set_rights(scratch, PageSize::Small, Vmpl::Three, rights);
        let masks: MaskResults = core::array::from_fn(|mask| {
            let result = probe(Rights::from_bits_truncate(mask as u8));
            result.err().map_or(0, |error| error.0)
        });
        let accepted = |rights: &Rights| masks[usize::from(rights.bits())] == 0;
        let execute_only = accepted(&Rights::USER_EXECUTE);
        let text_rights = TEXT_RIGHTS.into_iter().find(accepted);
        must(scratch, probe(Rights::NONE))?;
        // Every revocation needs this, so a host that forbids it should fail now.
        platform.flush();

        Ok(Self {
            execute_only,
            masks,
            text_rights: text_rights.ok_or(Reason::Rmp.with(scratch.start().0))?,
            levels: [
                Level::new(
                    arena,
                    parameters,
                    vcpus,
                    !parameters.enclave_text().is_empty(),
                )?,
                Level::new(arena, parameters, vcpus, false)?,
            ],
        })
    }

    pub fn record_owners(&self, pages: &mut Pages) {
        for (level, this) in LowerLevel::ALL.into_iter().zip(&self.levels) {
            pages.assign(this.text.range(), Owner::ProxyImage);
            pages.assign(this.rodata.range(), Owner::ProxyImage);
            pages.assign(this.memory, Owner::Proxy(level));
        }
    }

    pub fn runs_proxy(&self, level: LowerLevel) -> bool {
        self.levels[level.index()].enclave.is_none()
    }

    pub fn has_enclave_kernel(&self) -> bool {
        !self.runs_proxy(LowerLevel::Two)
    }

    /// The enclave kernel's calling area and VMSA on one vCPU.
    pub fn enclave_caller(&self, slot: usize) -> Option<(&Region<'static>, Gpa)> {
        let this = &self.levels[LowerLevel::Two.index()];
        Some((
            &this.enclave.as_ref()?.calling_areas[slot],
            this.vmsas[slot].start(),
        ))
    }

    pub fn exists(&self, level: LowerLevel) -> bool {
        self.levels[level.index()].created.is_completed()
    }

    /// Gives the level its rights on its kernel, and returns that kernel's third-level table. Does
    /// nothing if the level exists. For the enclave kernel, `window` is only the page of mailboxes.
    pub fn create(
        &self,
        platform: &impl Platform,
        level: LowerLevel,
        window: Gpa,
    ) -> Result<Option<Gpa>, Stop> {
        let this = &self.levels[level.index()];
        let mut table = None;
        this.created.try_call_once(|| {
            match &this.enclave {
                Some(parts) => platform.write(
                    &parts.facts,
                    &Facts {
                        mailboxes: window.0,
                    },
                ),
                None => this.idle.link(platform, WINDOW_SLOT, window),
            }
            for (region, rights) in [
                (&this.text, self.text_rights),
                (&this.rodata, Rights::READ),
                (&this.private, Rights::READ_WRITE),
            ] {
                for page in region.pages() {
                    must(
                        &page,
                        platform.set_rights(&page, PageSize::Small, vmpl(level), rights),
                    )?;
                }
            }
            table = Some(this.proxy_table);
            Ok::<_, Stop>(())
        })?;
        Ok(table)
    }

    /// Fills the level's VMSA for one vCPU. Once only: the host can run it from then on.
    pub fn make_vmsa(
        &self,
        platform: &impl Platform,
        level: LowerLevel,
        slot: usize,
        tsc_aux: u32,
    ) -> Result<Gpa, Stop> {
        const CR4_OSFXSR_OSXMMEXCPT_FSGSBASE_OSXSAVE: u64 = 1 << 9 | 1 << 10 | 1 << 16 | 1 << 18;
        const EFER_SCE: u64 = 1 << 0;

        let this = &self.levels[level.index()];
        let cr3 = paging::cr3(this.idle.root());
        let mut vmsa = Vmsa::long_mode(vmpl(level), RESTRICTED_FEATURES, cr3, IMAGE_BASE);
        vmsa.cr4 |= CR4_OSFXSR_OSXMMEXCPT_FSGSBASE_OSXSAVE;
        vmsa.efer |= EFER_SCE;
        vmsa.rdi = block_address(slot);
        vmsa.rsp = block_address(slot) + BLOCK_SIZE;
        vmsa.tsc_aux = tsc_aux;

        let page = &this.vmsas[slot];
        platform.write(page, &vmsa);
        must(page, platform.make_vmsa(page, Rights::NONE))?;
        Ok(page.start())
    }
}

impl Level {
    fn new(
        arena: &mut Arena<impl Platform>,
        parameters: &Parameters,
        vcpus: usize,
        is_for_enclaves: bool,
    ) -> Result<Self, Stop> {
        let parts = match is_for_enclaves {
            true => [parameters.enclave_text(), parameters.enclave_rodata()],
            false => [parameters.proxy_text(), parameters.proxy_rodata()],
        };
        let [text, rodata] = arena.kernel_image(parameters, parts);
        let vmsas = (0..vcpus)
            .map(|_| arena.vmsa_page())
            .collect::<Result<_, _>>()?;
        let shared = arena.shared(vcpus as u64 * 2 * PAGE_SIZE)?;

        let ((idle, proxy_table, enclave), private) = arena.gather(|arena| {
            let idle = PageTables::new(arena)?;
            let proxy_table = idle.child(arena, PROXY_SLOT)?;
            let [text, rodata] = parts;
            idle.map(arena, IMAGE_BASE, text, Flags::TEXT)?;
            idle.map(arena, IMAGE_BASE + text.len(), rodata, Flags::READ_ONLY)?;
            for (slot, ghcb) in shared.pages().step_by(2).enumerate() {
                map_block(arena, &idle, slot, ghcb, ghcb + PAGE_SIZE)?;
            }
            let enclave = is_for_enclaves.then(|| EnclaveParts::new(arena, &idle, vcpus));
            let enclave = enclave.transpose()?;
            Ok((idle, proxy_table, enclave))
        })?;
        Ok(Self {
            text,
            rodata,
            enclave,
            memory: GpaRange::between(shared.start(), arena.next()),
            private,
            idle,
            proxy_table,
            vmsas,
            created: Once::new(),
        })
    }
}

impl EnclaveParts {
    fn new(
        arena: &mut Arena<impl Platform>,
        tables: &PageTables,
        vcpus: usize,
    ) -> Result<Self, Stop> {
        const _: () = assert!(enclave::DIRECT_MAP_SIZE == layout::RAM_LIMIT.0);
        tables.map_all(arena, (enclave::DIRECT_MAP >> 39) as usize % 512)?;
        let platform = arena.platform;
        let mut page_at = |address, flags| {
            let page = arena.private_page()?;
            tables
                .map(arena, address, page.range(), flags)
                .map(|()| page)
        };
        let cpuid: [u8; PAGE_SIZE as usize] = platform.read(layout::CPUID);
        platform.write(&page_at(enclave::CPUID, Flags::READ_ONLY)?, &cpuid);
        page_at(enclave::SLOTS, Flags::DATA)?;
        Ok(Self {
            facts: page_at(enclave::FACTS, Flags::READ_ONLY)?,
            calling_areas: (0..vcpus)
                .map(|slot| page_at(block_address(slot) + block::CALLING_AREA.start, Flags::DATA))
                .collect::<Result<_, _>>()?,
        })
    }
}

fn block_address(slot: usize) -> u64 {
    BLOCKS_BASE + slot as u64 * BLOCK_SIZE
}

fn map_block(
    arena: &mut Arena<impl Platform>,
    tables: &PageTables,
    slot: usize,
    ghcb: Gpa,
    doorbell: Gpa,
) -> Result<(), Stop> {
    let base = block_address(slot);
    for (part, page) in [(block::GHCB, ghcb), (block::DOORBELL, doorbell)] {
        let page = GpaRange::between(page, page + PAGE_SIZE);
        tables.map(arena, base + part.start, page, Flags::SHARED)?;
    }

    let mut map_private = |part: Range<u64>| {
        let memory = arena.private(part.end - part.start)?;
        tables
            .map(arena, base + part.start, memory.range(), Flags::DATA)
            .map(|()| memory)
    };
    map_private(block::TRAP_STACKS)?;
    map_private(block::STACK)?;
    let state = map_private(block::STATE)?;

    let boot = Boot {
        slot: slot as u64,
        ghcb_gpa: ghcb.0,
        doorbell_gpa: doorbell.0,
        idle_root: paging::cr3(tables.root()),
    };
    arena.platform.write(&state, &boot);
    Ok(())
}
