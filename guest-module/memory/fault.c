// SPDX-License-Identifier: GPL-2.0
/*
 * Fills a shadow from Linux's page tables, as a CPU fills its TLB: it takes no reference, sets the
 * accessed and dirty bits, and leaves to Linux whatever the tables do not allow.
 *
 * The address and the access come from the proxy, and may be lies. They get it nothing that the
 * task's own tables do not give user mode, so this is where a program's reach into memory is
 * decided.
 */

#include <linux/mem_encrypt.h>
#include <linux/mm.h>
#include <asm/pvclock.h>
#include <asm/trap_pf.h>

#include "memory/fault.h"

/* The aligned run of pages that one fault maps, where Linux has them already. */
#define FAULT_AROUND 32

struct linux_entry {
	u64 *at;
	u64 value;
	/* The entry covers BIT(shift) bytes. */
	unsigned int shift;
};

/* Finds the entry at which a walk ends. Linux frees no table while our interrupts are off. */
static struct linux_entry walk(unsigned long address)
{
	u64 *table = (u64 *)current->mm->pgd;

	lockdep_assert_irqs_disabled();
	for (unsigned int shift = P4D_SHIFT;; shift -= PMD_SHIFT - PAGE_SHIFT) {
		u64 *at = &table[(address >> shift) % PTRS_PER_PTE];
		u64 value = READ_ONCE(*at);

		if (shift == PAGE_SHIFT || !(value & _PAGE_PRESENT) || value & _PAGE_PSE)
			return (struct linux_entry){ at, value, shift };
		table = __va(value & PTE_PFN_MASK);
	}
}

/* Counts a page that is being migrated, since Linux will map it again. */
bool vmpl_linux_maps_any(unsigned long start, unsigned long end)
{
	while (start < end) {
		struct linux_entry entry;

		scoped_guard(irq)
			entry = walk(start);
		if (entry.value)
			return true;
		start = ALIGN(start + 1, BIT(entry.shift));
	}
	return false;
}

static bool is_mapped(u64 value)
{
	return (value & (_PAGE_PRESENT | _PAGE_USER)) == (_PAGE_PRESENT | _PAGE_USER);
}

static bool is_pvclock(phys_addr_t page)
{
	void *pvclock = pvclock_get_pvti_cpu0_va();

	return pvclock && page == __pa(pvclock);
}

/* Returns zero for memory that a lower level may not have: shared with the host, or a device's. */
static u64 shadow_entry_for(struct linux_entry entry, unsigned long address)
{
	u64 within = BIT(entry.shift) - 1;
	phys_addr_t page = (entry.value & PTE_PFN_MASK & ~within) | (address & within & PAGE_MASK);
	u64 shadow = page | (entry.value & (_PAGE_PRESENT | _PAGE_USER | _PAGE_PKEY_MASK | _PAGE_NX));

	/* The vDSO reads this shared page, and the RMP has no say over shared pages. */
	if (!(entry.value & _PAGE_ENC))
		return is_pvclock(page) ? shadow | _PAGE_NX : 0;
	if (entry.value & (_PAGE_PWT | _PAGE_PCD | _PAGE_DEVMAP) || !pfn_valid(PHYS_PFN(page)))
		return 0;

	shadow |= _PAGE_ENC | SHADOW_RIGHTS(VMPL_RIGHT_READ);
	if (!(entry.value & _PAGE_NX))
		shadow |= SHADOW_RIGHTS(VMPL_RIGHT_EXECUTE);
	/* A clean page stays read-only, so that its first write comes here and marks it. */
	if (entry.value & _PAGE_RW && entry.value & _PAGE_DIRTY)
		shadow |= _PAGE_RW | _PAGE_DIRTY | SHADOW_RIGHTS(VMPL_RIGHT_WRITE);
	return shadow;
}

static u64 neighbour_entry(struct vmpl_space *space, unsigned long address)
{
	struct linux_entry entry;

	if (vmpl_space_is_changing(space, address) || vmpl_shadow_entry(&space->shadow, address))
		return 0;
	entry = walk(address);
	return is_mapped(entry.value) ? shadow_entry_for(entry, address) : 0;
}

enum vmpl_fill vmpl_fill_outcome(int map_error)
{
	if (!map_error)
		return VMPL_FILL_RETRY;
	return map_error == -ENOMEM ? VMPL_FILL_NO_TABLE : VMPL_FILL_REFUSED;
}

/* Maps what Linux has in the range, as far as that is easy. */
void vmpl_fill_present(struct vmpl_space *space, unsigned long start, unsigned long end)
{
	lockdep_assert_irqs_disabled();
	guard(raw_spinlock)(&space->shadow.grants->lock);

	while (start < end) {
		unsigned long next = min(end, ALIGN(start + 1, FAULT_AROUND * PAGE_SIZE));
		unsigned int count = PHYS_PFN(next - start);
		u64 entries[FAULT_AROUND], any = 0;

		for (unsigned int i = 0; i < count; i++)
			any |= entries[i] = neighbour_entry(space, start + i * PAGE_SIZE);
		if (any && vmpl_shadow_map(&space->shadow, start, entries, count))
			return;
		start = next;
	}
}

/* Maps the page at @address for the access in @error_code. */
enum vmpl_fill vmpl_fill(struct vmpl_space *space, unsigned long address, u64 error_code)
{
	unsigned long first = ALIGN_DOWN(address, FAULT_AROUND * PAGE_SIZE);
	bool write = error_code & X86_PF_WRITE;
	u64 marks = _PAGE_ACCESSED | (write ? _PAGE_DIRTY : 0);
	u64 entries[FAULT_AROUND], wanted;
	struct linux_entry entry;

	lockdep_assert_irqs_disabled();
	if (address >= TASK_SIZE_MAX)
		return VMPL_FILL_ABSENT;

	/* A change that starts after we take the lock unmaps what we map here. */
	guard(raw_spinlock)(&space->shadow.grants->lock);

	entry = walk(address);
	if (!is_mapped(entry.value))
		return VMPL_FILL_ABSENT;
	if ((write && !(entry.value & _PAGE_RW)) ||
	    (error_code & X86_PF_INSTR && entry.value & _PAGE_NX))
		return VMPL_FILL_FORBIDDEN;
	if (vmpl_space_is_changing(space, address))
		return VMPL_FILL_RETRY;

	if ((entry.value & marks) != marks &&
	    !try_cmpxchg(entry.at, &entry.value, entry.value | marks))
		return VMPL_FILL_RETRY;
	entry.value |= marks;
	wanted = shadow_entry_for(entry, address);
	if (!wanted || (write && !(wanted & _PAGE_RW)))
		return VMPL_FILL_REFUSED;

	for (unsigned int i = 0; i < FAULT_AROUND; i++)
		entries[i] = neighbour_entry(space, first + i * PAGE_SIZE);
	entries[PHYS_PFN(address - first)] = wanted;
	return vmpl_fill_outcome(vmpl_shadow_map(&space->shadow, first, entries, FAULT_AROUND));
}
