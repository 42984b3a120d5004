// SPDX-License-Identifier: GPL-2.0
/*
 * Maps what a task is about to need after fork, exec or a mapping of code, in one monitor call.
 *
 * The work has a bound that does not depend on the size of the process. Whatever is left out, or
 * fails, is mapped by a fault.
 */

#include <linux/mm.h>
#include <linux/ptrace.h>
#include <linux/sched/task_stack.h>

#include "execute-only/copies.h"
#include "memory/ahead.h"
#include "memory/fault.h"

/* How many mappings are looked at, and the size of the largest that is mapped whole. */
#define MAPPINGS 48
#define SMALL (16 * PAGE_SIZE)
/* What the loader uses below the first stack pointer. */
#define LOADER_STACK (3 * PAGE_SIZE)

static bool is_small(const struct vm_area_struct *vma)
{
	return vma->vm_end - vma->vm_start <= SMALL;
}

/* After exec there are only the program and its loader, which reads and relocates both. */
static void populate_segment(struct vmpl_space *space, struct vm_area_struct *vma)
{
	if (!is_small(vma))
		return;
	if (vmpl_can_populate(vma) && vmpl_is_program_data(vma))
		vmpl_guess(space, vma, vma->vm_start, vma->vm_end);
	else
		vmpl_populate_constants(vma);
}

/* Returns the part of the stack that is worth mapping. Its end is exclusive. */
static struct range populate_stack(struct vmpl_space *space, bool execed)
{
	unsigned long page = (current_pt_regs()->sp - 1) & PAGE_MASK, start;
	struct vm_area_struct *vma = vma_lookup(current->mm, page);

	if (!vmpl_can_populate(vma) || !vma_is_anonymous(vma) || !(vma->vm_flags & VM_WRITE))
		return (struct range){};
	start = page - min(page - vma->vm_start, LOADER_STACK);
	/* The first call writes this page. */
	if (vmpl_populate(vma, page, FAULT_FLAG_WRITE) && execed)
		vmpl_guess(space, vma, start, page);
	return (struct range){ start, min(vma->vm_end, page + SMALL) };
}

static void map_new_space(struct vmpl_space *space, struct vmpl_copies *copies)
{
	struct mm_struct *mm = current->mm;
	/* A task may also get here by entering a sandbox, long after its exec. */
	bool execed = current_pt_regs()->sp == mm->start_stack;
	unsigned long ip = current_pt_regs()->ip;
	unsigned long thread_data = max(current->thread.fsbase & PAGE_MASK, PAGE_SIZE);
	struct vm_area_struct *vma, *running = vma_lookup(mm, ip);
	struct range stack = populate_stack(space, execed);
	struct range small[MAPPINGS];
	unsigned int count = 0;
	VMA_ITERATOR(vmas, mm, 0);

	if (running)
		vmpl_copies_gather_kept(copies, space, running, ip);
	for (unsigned int seen = 0; seen < MAPPINGS && (vma = vma_next(&vmas)); seen++) {
		if (execed)
			populate_segment(space, vma);
		/* A child often execs at once, and needs little of its parent's code. */
		if (vma != running && (execed || is_small(vma)))
			vmpl_copies_gather_kept(copies, space, vma, vma->vm_start);
		if (is_small(vma))
			small[count++] = (struct range){ vma->vm_start, vma->vm_end };
	}

	guard(raw_spinlock_irq)(&space->shadow.grants->lock);
	vmpl_copies_stage(copies, space);
	vmpl_stage_present(space, stack.start, stack.end);
	vmpl_stage_present(space, thread_data - PAGE_SIZE, thread_data + PAGE_SIZE);
	while (count--)
		vmpl_stage_present(space, small[count].start, small[count].end);
	vmpl_shadow_publish(&space->shadow);
}

/* Needs the mmap lock. Whatever else fails, the level can walk the root afterwards. */
void vmpl_map_new_space(struct vmpl_space *space)
{
	struct vmpl_copies *copies __free(vmpl_copies) = vmpl_copies_alloc();

	mmap_assert_locked(current->mm);
	if (copies)
		map_new_space(space, copies);
	guard(raw_spinlock_irq)(&space->shadow.grants->lock);
	vmpl_shadow_publish(&space->shadow);
}

/* @range is where a syscall may have put code. */
void vmpl_map_new_code(struct vmpl_space *space, struct range range)
{
	struct vmpl_copies *copies __free(vmpl_copies) = space->code_key ? vmpl_copies_alloc() : NULL;
	struct vm_area_struct *vma;

	if (!copies || mmap_read_lock_killable(current->mm))
		return;
	vma = vma_lookup(current->mm, range.start);
	if (vma)
		vmpl_copies_gather_kept(copies, space, vma, range.start);
	scoped_guard(raw_spinlock_irq, &space->shadow.grants->lock) {
		vmpl_copies_stage(copies, space);
		vmpl_shadow_publish(&space->shadow);
	}
	mmap_read_unlock(current->mm);
}
