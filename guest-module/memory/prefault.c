// SPDX-License-Identifier: GPL-2.0
/*
 * Read-ahead, for faults on pages that Linux has yet to allocate or map.
 *
 * A task would leave its level for every page. So we have Linux allocate a window ahead of one that
 * writes its way up through memory, the larger the longer it has gone on. For any other, we guess
 * that it wants a few pages more.
 */

#include <linux/mm.h>
#include <linux/sizes.h>
#include <asm/trap_pf.h>

#include "memory/prefault.h"
#include "task/trap.h"

/* In a smaller mapping, a guess could save one fault at most. */
#define WORTH_A_GUESS (3 * PAGE_SIZE)
#define GUESS_SIZE (16 * PAGE_SIZE)
/* The loader reads a data segment and then relocates it, unless it is large and mostly tables. */
#define RELOCATED_SIZE SZ_1M

static unsigned long sequential_end(struct vmpl_space *space, struct vm_area_struct *vma,
				    unsigned long page)
{
	unsigned long run;

	scoped_guard(raw_spinlock_irq, &space->shadow.grants->lock)
		run = min(vmpl_run_before(space, page), PHYS_PFN(page - vma->vm_start));
	return min(vma->vm_end, page + vmpl_window_after(run));
}

static struct range populate_sequence(struct vm_area_struct *vma, unsigned long start,
				      unsigned long end)
{
	unsigned long at = start;

	while (at < end && !vmpl_linux_maps_any(at, at + 1) &&
	       vmpl_populate(vma, at, FAULT_FLAG_WRITE))
		at += PAGE_SIZE;
	/* It may have stopped because the first was a huge page. */
	return at == start ? (struct range){} : (struct range){ start, end };
}

/* The mapping that has @page, as the program made it if that is known. The end is exclusive. */
static struct range mapping_at(struct vmpl_space *space, struct vm_area_struct *vma,
			       unsigned long page)
{
	unsigned long start = READ_ONCE(space->newest_start) & PAGE_MASK;
	unsigned long end = PAGE_ALIGN(READ_ONCE(space->newest_end));

	if (page < start || page >= end)
		return (struct range){ vma->vm_start, vma->vm_end };
	return (struct range){ max(start, vma->vm_start), min(end, vma->vm_end) };
}

static struct range populate_around(struct vmpl_space *space, struct vm_area_struct *vma,
				    unsigned long page)
{
	struct range range = mapping_at(space, vma, page);

	if (vma_is_anonymous(vma) && range.end - range.start < WORTH_A_GUESS)
		return (struct range){};
	if (range.end - range.start > GUESS_SIZE)
		range = (struct range){ page, min(range.end, page + GUESS_SIZE) };
	/* In another page table, one page could turn out to be a huge one. */
	range.start = max(range.start, page & PMD_MASK);
	range.end = min(range.end, (page & PMD_MASK) + PMD_SIZE);
	if (!vmpl_populate(vma, page, FAULT_FLAG_WRITE))
		return (struct range){};
	vmpl_guess(space, vma, range.start, range.end);
	return range;
}

static struct range populate_in(struct vmpl_space *space, struct vm_area_struct *vma,
				unsigned long page, bool write)
{
	unsigned long end;

	if (vma && !write && vmpl_is_program_header(vma) && vmpl_populate_constants(vma))
		return (struct range){ vma->vm_start, vma->vm_end };
	if (!vmpl_can_populate(vma) || (vma->vm_flags & (VM_WRITE | VM_GROWSDOWN)) != VM_WRITE)
		return (struct range){};
	if (vmpl_is_program_data(vma) && (write || vma->vm_end - vma->vm_start <= RELOCATED_SIZE))
		return populate_around(space, vma, page);
	if (!write || !vma_is_anonymous(vma))
		return (struct range){};

	end = sequential_end(space, vma, page);
	if (end > page)
		return populate_sequence(vma, page, end);
	/* That is how a program says that it uses the memory sparsely. */
	return vma->vm_flags & VM_NOHUGEPAGE ? (struct range){} : populate_around(space, vma, page);
}

/* Returns a range with the new pages, whose end is exclusive, or zero if there are none. */
static struct range populate(struct vmpl_space *space, unsigned long page, bool write)
{
	struct mm_struct *mm = current->mm;
	struct range range = {};

	/* A page that is swapped out is Linux's to wait for. */
	if (!vmpl_linux_maps_any(page, page + 1) && mmap_read_trylock(mm)) {
		range = populate_in(space, vma_lookup(mm, page), page, write);
		mmap_read_unlock(mm);
	}
	return range;
}

/* Handles a read or write of a page that Linux's tables do not map. It may sleep. */
enum vmpl_fill vmpl_prefault(struct vmpl_space *space, unsigned long address, u32 access)
{
	struct range range;

	if (address >= TASK_SIZE_MAX)
		return VMPL_FILL_ABSENT;
	range = with_interrupts(populate(space, address & PAGE_MASK, access & X86_PF_WRITE));
	return range.end ? vmpl_fill(space, address, access, range) : VMPL_FILL_ABSENT;
}
