// SPDX-License-Identifier: GPL-2.0
/*
 * Read-ahead, for write faults.
 *
 * A task that writes its way up through memory would leave its level for every page. So we map a
 * window ahead of it, the larger the longer it has gone on, and have Linux allocate what is not
 * there yet.
 */

#include <linux/mm.h>
#include <linux/userfaultfd_k.h>

#include "memory/prefault.h"
#include "task/trap.h"

/* In pages. */
#define SHORTEST_RUN 8
#define LONGEST_WINDOW 128

/* How many pages just below @page the task can write. */
static unsigned long run_before(struct vmpl_shadow *shadow, unsigned long page)
{
	unsigned long run = 0;

	lockdep_assert_irqs_disabled();
	guard(raw_spinlock)(&shadow->grants->lock);
	while (2 * run < LONGEST_WINDOW && PFN_PHYS(run) < page &&
	       vmpl_shadow_entry(shadow, page - PFN_PHYS(run + 1)) & _PAGE_RW)
		run++;
	return run;
}

static unsigned long window_after(unsigned long run)
{
	return run < SHORTEST_RUN ? 0 : PFN_PHYS(2 * run);
}

/* Where nobody can tell from a fault or a lock which pages have been touched. */
static bool is_plain(struct vm_area_struct *vma)
{
	return vma && vma_is_anonymous(vma) && !userfaultfd_armed(vma) &&
	       (vma->vm_flags & (VM_WRITE | VM_LOCKED | VM_GROWSDOWN | VM_RAND_READ)) == VM_WRITE;
}

/* Returns the end of the new pages, which is @start if there are none. Failures are Linux's to report. */
static unsigned long populate(unsigned long start, unsigned long run)
{
	struct mm_struct *mm = current->mm;
	unsigned long at = start, end = start;
	struct vm_area_struct *vma;

	if (!mmap_read_trylock(mm))
		return start;
	vma = vma_lookup(mm, start);
	if (is_plain(vma))
		end = min(vma->vm_end, start + window_after(min(run, PHYS_PFN(start - vma->vm_start))));
	while (at < end && !vmpl_linux_maps_any(at, at + 1) &&
	       !(handle_mm_fault(vma, at, FAULT_FLAG_WRITE, NULL) & VM_FAULT_ERROR))
		at += PAGE_SIZE;
	mmap_read_unlock(mm);
	/* It may have stopped because the first was a huge page. */
	return at == start ? start : end;
}

/* Follows a write fault whose own page got @fill, and returns what that has become. It may sleep. */
enum vmpl_fill vmpl_prefault(struct vmpl_space *space, unsigned long address, enum vmpl_fill fill)
{
	unsigned long page = address & PAGE_MASK, run, end;

	if (address >= TASK_SIZE_MAX || (fill != VMPL_FILL_RETRY && fill != VMPL_FILL_ABSENT))
		return fill;
	run = run_before(&space->shadow, page);
	end = page + window_after(run);
	if (end > page && fill == VMPL_FILL_ABSENT)
		end = with_interrupts(populate(page, run));
	if (end == page)
		return fill;

	vmpl_fill_present(space, page, min(end, TASK_SIZE_MAX));
	return VMPL_FILL_RETRY;
}
