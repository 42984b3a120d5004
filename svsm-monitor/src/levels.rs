//! The memory and the first state of the proxy at VMPL2 and VMPL3.
//!
//! All of it is laid out during the boot. A level can rewrite its own page tables and blocks, so
//! the monitor neither reads nor writes them once the level exists.

use core::ops::Range;

use arrayvec::ArrayVec;
use spin::Once;
use vmpl_abi::LowerLevel;
use vmpl_abi::boot::MaskResults;
use vmpl_abi::monitor::MAX_VCPUS;
use vmpl_abi::proxy::{BLOCK_SIZE, BLOCKS_BASE, Boot, IMAGE_BASE, block};
use vmpl_abi::run::{PROXY_SLOT, WINDOW_SLOT};
use vmpl_snp::vmsa::Vmsa;
use vmpl_snp::{Gpa, GpaRange, PAGE_SIZE, PageSize, Rights, Vmpl};

use crate::launch::{Parameters, RESTRICTED_FEATURES};
use crate::memory::{Arena, Owner, PageTables, Pages, Region};
use crate::paging::{self, Flags};
use crate::ram::must;
use crate::{Platform, Reason, Stop};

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
    text: Region<'static>,
    text_rights: Rights,
    rodata: Region<'static>,
    levels: [Level; 2],
}

struct Level {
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

        let [text, rodata] = arena.proxy_image(parameters);
        Ok(Self {
            execute_only,
            masks,
            text,
            text_rights: text_rights.ok_or(Reason::Rmp.with(scratch.start().0))?,
            rodata,
            levels: [
                Level::new(arena, parameters, vcpus)?,
                Level::new(arena, parameters, vcpus)?,
            ],
        })
    }

    pub fn record_owners(&self, pages: &mut Pages) {
        pages.assign(self.text.range(), Owner::ProxyImage);
        pages.assign(self.rodata.range(), Owner::ProxyImage);
        for level in LowerLevel::ALL {
            pages.assign(self.levels[level.index()].memory, Owner::Proxy(level));
        }
    }

    pub fn exists(&self, level: LowerLevel) -> bool {
        self.levels[level.index()].created.is_completed()
    }

    /// Gives the level its rights on the proxy, and returns the proxy's third-level table. Does
    /// nothing if the level exists.
    pub fn create(
        &self,
        platform: &impl Platform,
        level: LowerLevel,
        window: Gpa,
    ) -> Result<Option<Gpa>, Stop> {
        let this = &self.levels[level.index()];
        let mut table = None;
        this.created.try_call_once(|| {
            this.idle.link(platform, WINDOW_SLOT, window);
            for (region, rights) in [
                (&self.text, self.text_rights),
                (&self.rodata, Rights::READ),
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
    ) -> Result<Self, Stop> {
        let vmsas = (0..vcpus)
            .map(|_| arena.vmsa_page())
            .collect::<Result<_, _>>()?;
        let shared = arena.shared(vcpus as u64 * 2 * PAGE_SIZE)?;

        let ((idle, proxy_table), private) = arena.gather(|arena| {
            let idle = PageTables::new(arena)?;
            let proxy_table = idle.child(arena, PROXY_SLOT)?;
            let (text, rodata) = (parameters.proxy_text(), parameters.proxy_rodata());
            idle.map(arena, IMAGE_BASE, text, Flags::TEXT)?;
            idle.map(arena, IMAGE_BASE + text.len(), rodata, Flags::READ_ONLY)?;
            for (slot, ghcb) in shared.pages().step_by(2).enumerate() {
                map_block(arena, &idle, slot, ghcb, ghcb + PAGE_SIZE)?;
            }
            Ok((idle, proxy_table))
        })?;
        Ok(Self {
            memory: GpaRange::between(shared.start(), arena.next()),
            private,
            idle,
            proxy_table,
            vmsas,
            created: Once::new(),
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
