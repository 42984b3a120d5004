// SPDX-License-Identifier: GPL-2.0
/*
 * Maps what a task is about to need after fork, exec or mmap, in one monitor call.
 *
 * The work has a bound that does not depend on the size of the process. Whatever is left out, or
 * fails, is mapped by a fault.
 */

#include <linux/mm.h>
#include <linux/ptrace.h>
#include <linux/sched/task_stack.h>
#include <asm/unistd.h>

#include "execute-only/copies.h"
#include "memory/ahead.h"
#include "memory/fault.h"

/* How many mappings are looked at. */
#define MAPPINGS 48
/* What the loader uses below the first stack pointer. */
#define LOADER_STACK (3 * PAGE_SIZE)

static bool is_small(const struct vm_area_struct *vma)
{
	return vma->vm_end - vma->vm_start <= VMPL_SMALL_MAPPING;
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
	return (struct range){ start, min(vma->vm_end, page + VMPL_SMALL_MAPPING) };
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

	/* The loader reads the vDSO's symbols. A program may have put a file in its place. */
	vma = execed ? vma_lookup(mm, (unsigned long)mm->context.vdso) : NULL;
	if (vmpl_can_populate(vma) && !vma->vm_file)
		vmpl_populate(vma, vma->vm_start, 0);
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
	struct range header = {};

	if (!copies || mmap_read_lock_killable(current->mm))
		return;
	vma = vma_lookup(current->mm, range.start);
	if (vma)
		vmpl_copies_gather_kept(copies, space, vma, range.start);
	vma = vma_lookup(current->mm, range.start - 1);
	if (vma && vmpl_is_program_header(vma) && vmpl_populate_constants(vma))
		header = (struct range){ vma->vm_start, vma->vm_end };
	scoped_guard(raw_spinlock_irq, &space->shadow.grants->lock) {
		vmpl_copies_stage(copies, space);
		vmpl_stage_present(space, header.start, header.end);
		vmpl_shadow_publish(&space->shadow);
	}
	mmap_read_unlock(current->mm);
}

/* Whether @vma is the zeroed end of a program's data. */
static bool is_bss(struct vm_area_struct *vma)
{
	struct vm_area_struct *below = vma_lookup(vma->vm_mm, vma->vm_start - 1);

	return vma_is_anonymous(vma) && vma->vm_flags & VM_WRITE && below &&
	       vmpl_is_program_data(below);
}

/* Mapping such a file reads nothing from a disk. */
static bool is_cached(const struct file *file)
{
	return file && READ_ONCE(file->f_mapping->nrpages) >= PFN_UP(i_size_read(file->f_mapping->host));
}

/* Returns the range that is worth mapping. Its end is exclusive. */
static struct range populate_mapping(struct vmpl_space *space, unsigned long start)
{
	struct vm_area_struct *vma = vma_lookup(current->mm, start);

	if (!vmpl_can_populate(vma) || !is_small(vma))
		return (struct range){};
	if (is_bss(vma) || vmpl_is_program_data(vma))
		vmpl_guess(space, vma, vma->vm_start, vma->vm_end);
	else if (!is_cached(vma->vm_file) || !vmpl_populate_constants(vma))
		return (struct range){};
	return (struct range){ vma->vm_start, vma->vm_end };
}

/* After mmap or fork. A tracer or a signal may have changed @regs since, which only spoils the guess. */
void vmpl_map_after_syscall(struct vmpl_space *space, const struct pt_regs *regs)
{
	struct range range;

	if (!mmap_read_trylock(current->mm))
		return;
	range = regs->orig_ax == __NR_mmap ? populate_mapping(space, regs->ax) :
					     populate_stack(space, false);
	if (range.end) {
		guard(raw_spinlock_irq)(&space->shadow.grants->lock);
		vmpl_stage_present(space, range.start, range.end);
		vmpl_shadow_publish(&space->shadow);
	}
	mmap_read_unlock(current->mm);
}
