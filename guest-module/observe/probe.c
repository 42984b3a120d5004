// SPDX-License-Identifier: GPL-2.0
/*
 * A probe is a breakpoint in a debug register of the lower level. Those are the proxy's alone, so
 * neither the program's code nor what Linux knows of the task changes.
 */

#include <linux/file.h>
#include <linux/mm.h>
#include <asm/debugreg.h>

#include "observe/probe.h"

#define SITE_PROBE_SHIFT 56

static DEFINE_MUTEX(probes_lock);

int vmpl_probes_add(struct vmpl_probes *probes, const struct vmpl_probe *request)
{
	struct file *file __free(fput) = fget(request->fd);
	unsigned int number;

	if (!file)
		return -EBADF;
	if (request->reserved || !S_ISREG(file_inode(file)->i_mode))
		return -EINVAL;

	guard(mutex)(&probes_lock);
	number = probes->count;
	if (number == VMPL_MAX_PROBES)
		return -ENOSPC;
	path_get(&file->f_path);
	probes->list[number].path = file->f_path;
	probes->list[number].offset = request->offset;
	smp_store_release(&probes->count, number + 1);
	return 0;
}

void vmpl_probes_free(struct vmpl_probes *probes)
{
	for (unsigned int i = 0; i < probes->count; i++)
		path_put(&probes->list[i].path);
}

/* Zero if probe @i is not in @vma. */
static u64 site_in(const struct vmpl_probes *probes, u64 i, const struct vm_area_struct *vma)
{
	u64 within;

	if (!vma || !vma->vm_file || !(vma->vm_flags & VM_EXEC) ||
	    file_user_inode(vma->vm_file) != d_inode(probes->list[i].path.dentry))
		return 0;
	within = probes->list[i].offset - PFN_PHYS(vma->vm_pgoff);
	if (within >= vma->vm_end - vma->vm_start)
		return 0;
	return (i + 1) << SITE_PROBE_SHIFT | (vma->vm_start + within);
}

/* Whether no site has gone, and none has come in @changed. */
static bool still_hold(const struct vmpl_probes *probes, const struct vmpl_probe_sites *sites,
		       struct range changed)
{
	struct vm_area_struct *vma;
	VMA_ITERATOR(vmas, current->mm, changed.start);

	mmap_assert_locked(current->mm);
	for (unsigned int slot = 0; slot < VMPL_MAX_PROBES; slot++) {
		u64 site = READ_ONCE(sites->sites[slot]);

		vma = vma_lookup(current->mm, site % BIT(SITE_PROBE_SHIFT));
		if (site && site != site_in(probes, (site >> SITE_PROBE_SHIFT) - 1, vma))
			return false;
	}
	for_each_vma_range(vmas, vma, changed.end) {
		for (unsigned int i = 0; i < READ_ONCE(sites->count); i++) {
			if (site_in(probes, i, vma))
				return false;
		}
	}
	return true;
}

/* Finds the probes in the current task's memory. Each gets a site before any gets a second. */
int vmpl_probes_locate(const struct vmpl_probes *probes, struct vmpl_probe_sites *sites,
		       struct range changed)
{
	unsigned int count = smp_load_acquire(&probes->count), spare = count;
	u64 found[VMPL_MAX_PROBES] = {};
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;
	VMA_ITERATOR(vmas, mm, 0);

	might_sleep();
	if (!count)
		return 0;
	if (mmap_read_lock_killable(mm))
		return -EINTR;
	if (READ_ONCE(sites->count) == count && still_hold(probes, sites, changed))
		goto unlock;
	for_each_vma(vmas, vma) {
		for (unsigned int i = 0; i < count; i++) {
			u64 site = site_in(probes, i, vma);
			unsigned int slot;

			if (!site)
				continue;
			slot = found[i] ? spare++ : i;
			if (slot < VMPL_MAX_PROBES)
				found[slot] = site;
		}
	}
	for (unsigned int slot = 0; slot < VMPL_MAX_PROBES; slot++)
		WRITE_ONCE(sites->sites[slot], found[slot]);
	WRITE_ONCE(sites->count, count);
unlock:
	mmap_read_unlock(mm);
	return 0;
}

/* Takes the debug registers that @setting leaves free. */
void vmpl_probes_arm(const struct vmpl_probe_sites *sites, struct vmpl_setting *setting)
{
	unsigned int next = 0;

	for (unsigned int i = 0; i < VMPL_MAX_PROBES; i++) {
		u64 site = 0;

		while (!site && next < VMPL_MAX_PROBES && !(setting->dr7 >> (i * DR_ENABLE_SIZE) & 3))
			site = READ_ONCE(sites->sites[next++]);
		setting->probes[i] = site >> SITE_PROBE_SHIFT;
		if (site) {
			setting->breakpoints[i] = site & (BIT(SITE_PROBE_SHIFT) - 1);
			setting->dr7 |= DR_GLOBAL_ENABLE << (i * DR_ENABLE_SIZE);
		}
	}
}
