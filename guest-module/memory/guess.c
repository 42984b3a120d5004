// SPDX-License-Identifier: GPL-2.0
/*
 * Has Linux allocate pages that a task has not touched yet, but probably will.
 *
 * A wrong guess wastes memory, so each takes one of a space's few slots, and gives it up only when
 * its page has been written or unmapped. A program that touches little soon gets no more guesses.
 */

#include <linux/memcontrol.h>
#include <linux/mm.h>
#include <linux/userfaultfd_k.h>

#include "memory/fault.h"

/* The slots that one guess looks at. */
#define SLOTS_SEARCHED 32
/* How many mappings may lie between a program's code and its data. */
#define SEGMENTS_BETWEEN 3
#define CONSTANT_PAGES 64

/* Where nobody can tell from a fault or a lock which pages have been touched. */
bool vmpl_can_populate(struct vm_area_struct *vma)
{
	return vma && !userfaultfd_armed(vma) &&
	       (vma->vm_flags & (VM_READ | VM_MAYSHARE | VM_LOCKED | VM_RAND_READ | VM_IO |
				 VM_PFNMAP | VM_MIXEDMAP | VM_HUGETLB)) == VM_READ;
}

/* Has Linux serve a fault. Its failures are for Linux to report, if the task ever gets there. */
bool vmpl_populate(struct vm_area_struct *vma, unsigned long address, unsigned int flags)
{
	mmap_assert_locked(vma->vm_mm);
	/* Neither waits for a file or for swap while it holds the lock, nor drops the lock. */
	flags |= FAULT_FLAG_ALLOW_RETRY | FAULT_FLAG_RETRY_NOWAIT;
	return !(handle_mm_fault(vma, address, flags, NULL) & (VM_FAULT_ERROR | VM_FAULT_RETRY));
}

/* Has Linux map a small read-only mapping of a file whole. Returns false if @vma is none. */
bool vmpl_populate_constants(struct vm_area_struct *vma)
{
	/* Linux maps neighbours with each fault. That also leaves out protected code. */
	if (!vma->vm_ops || !vma->vm_ops->map_pages || vma->vm_flags & (VM_WRITE | VM_EXEC) ||
	    vma_pages(vma) > CONSTANT_PAGES || !vmpl_can_populate(vma))
		return false;
	for (unsigned long at = vma->vm_start; at < vma->vm_end; at += PAGE_SIZE) {
		if (!vmpl_linux_maps_any(at, at + 1) && !vmpl_populate(vma, at, 0))
			break;
	}
	return true;
}

/* Whether @vma is the first segment of a program or library, with the tables that the loader reads. */
bool vmpl_is_program_header(struct vm_area_struct *vma)
{
	struct vm_area_struct *above;

	if (!vma->vm_file || vma->vm_pgoff)
		return false;
	above = vma_lookup(vma->vm_mm, vma->vm_end);
	return above && above->vm_file == vma->vm_file && above->vm_flags & VM_EXEC;
}

/* A write to a file reaches no copy, so the pages of such a one are copied no sooner than needed. */
bool vmpl_is_being_written(const struct vm_area_struct *vma)
{
	struct inode *inode = file_inode(vma->vm_file);

	/* Linux does not count the first descriptor of a memfd as a writer. */
	return inode_is_open_for_write(inode) || mapping_writably_mapped(vma->vm_file->f_mapping) ||
	       !inode->i_nlink;
}

/*
 * Whether @vma is the writable segment of a program or library. Another private mapping of a file
 * is not copied early, since it would stop showing what is written to the file.
 */
bool vmpl_is_program_data(struct vm_area_struct *vma)
{
	VMA_ITERATOR(vmas, vma->vm_mm, vma->vm_start);

	if (!vma->vm_file || (vma->vm_flags & (VM_WRITE | VM_EXEC)) != VM_WRITE ||
	    vmpl_is_being_written(vma))
		return false;
	for (unsigned int passed = 0; passed <= SEGMENTS_BETWEEN; passed++) {
		struct vm_area_struct *below = vma_prev(&vmas);

		if (!below || below->vm_file != vma->vm_file || below->vm_pgoff > vma->vm_pgoff)
			break;
		if (below->vm_flags & VM_EXEC)
			return true;
	}
	return false;
}

static unsigned long *slot(struct vmpl_guesses *guesses, unsigned int number)
{
	return &guesses->pages[number % VMPL_MAX_GUESSES];
}

/* A page that is only read would have cost Linux nothing. */
static bool is_wasted(struct vmpl_space *space, unsigned long page)
{
	if (!page || !vmpl_linux_maps_any(page, page + 1))
		return false;
	guard(raw_spinlock_irq)(&space->shadow.grants->lock);
	return !vmpl_shadow_is_written(&space->shadow, page);
}

/* A program that fits its limit on Linux must not be killed for our guesses. */
static bool has_memory_limit(void)
{
	guard(rcu)();
	for (struct mem_cgroup *group = mem_cgroup_disabled() ? NULL : mem_cgroup_from_task(current);
	     group; group = parent_mem_cgroup(group)) {
		if (READ_ONCE(group->memory.max) != PAGE_COUNTER_MAX)
			return true;
	}
	return false;
}

/* Populates the absent pages of the range for writing, as far as there are slots. May sleep. */
void vmpl_guess(struct vmpl_space *space, struct vm_area_struct *vma, unsigned long start,
		unsigned long end)
{
	struct vmpl_guesses *guesses = &space->guesses;
	unsigned int last;

	if (has_memory_limit() || test_and_set_bit_lock(0, &guesses->busy))
		return;
	last = guesses->hand + SLOTS_SEARCHED;
	for (unsigned int i = guesses->hand; i != last; i++) {
		if (!is_wasted(space, *slot(guesses, i)))
			*slot(guesses, i) = 0;
	}
	for (; start < end; start += PAGE_SIZE) {
		if (vmpl_linux_maps_any(start, start + 1))
			continue;
		while (guesses->hand != last && *slot(guesses, guesses->hand))
			guesses->hand++;
		if (guesses->hand == last || !vmpl_populate(vma, start, FAULT_FLAG_WRITE))
			break;
		*slot(guesses, guesses->hand++) = start;
	}
	clear_bit_unlock(0, &guesses->busy);
}
