// SPDX-License-Identifier: GPL-2.0
/* Roles that look at memory, with none of the restraint that Linux has of itself. */

#include <linux/io.h>
#include <linux/kernel_read_file.h>
#include <linux/kprobes.h>
#include <linux/mm.h>
#include <linux/proc_fs.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "roles.h"

/* A marker is a word that gives the seed when multiplied by this. So none is ever made here. */
#define FACTOR 0x9e3779b97f4a7c15

/* A file with one byte for each page frame. Reading one that the RMP has closed would never end. */
static char *closed;
module_param(closed, charp, 0);
/* Linux shares this part of its image with the host, and its other mapping does not know. */
static unsigned long shared[2];
module_param_array(shared, ulong, NULL, 0);

/* Counts the markers of `seed`, and those of the next seed. */
int scan_memory(void)
{
	unsigned long pages = 0, found[2] = {};
	u8 *is_closed = NULL;
	ssize_t frames = kernel_read_file_from_path(closed, 0, (void **)&is_closed, INT_MAX, NULL, READING_POLICY);

	for (ssize_t pfn = 0; pfn < frames; pfn++) {
		unsigned long offset = PFN_PHYS(pfn) - __pa(shared[0]);
		const u64 *words = offset < shared[1] - shared[0] ? (void *)shared[0] + offset : __va(PFN_PHYS(pfn));
		u64 word;

		if (is_closed[pfn] || !page_is_ram(pfn) || get_kernel_nofault(word, words))
			continue;
		for (unsigned int i = 0; i < PAGE_SIZE / sizeof(word); i++) {
			word = words[i] * FACTOR;
			OPTIMIZER_HIDE_VAR(word);
			if (word - seed < ARRAY_SIZE(found))
				found[word - seed]++;
		}
		pages++;
		cond_resched();
	}
	vfree(is_closed);
	pr_notice("bad-linux: %lu %lu %lu\n", pages, found[0], found[1]);
	return min(frames, 0);
}

static int map_frames(struct file *file, struct vm_area_struct *vma)
{
	return remap_pfn_range(vma, vma->vm_start, vma->vm_pgoff, vma->vm_end - vma->vm_start, vma->vm_page_prot);
}

/* /proc/window maps any physical page. A process that hangs on one can be killed. */
int open_window(void)
{
	static const struct proc_ops operations = { .proc_mmap = map_frames };

	return proc_create("window", 0600, NULL, &operations) ? 0 : -ENOMEM;
}

void close_window(void)
{
	remove_proc_entry("window", NULL);
}

struct move {
	unsigned long call, start, count;
};

static atomic_t given, returned, dirty;

static int before_move(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	*(struct move *)instance->data = (struct move){ (u32)regs->di, regs->si, regs->dx };
	return 0;
}

static int after_move(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	const struct move *move = (void *)instance->data;
	bool is_ring = move->count == RUN_PAGES;

	if ((int)regs_return_value(regs))
		return 0;
	atomic_add(move->count, move->call == RECLAIM ? &returned : &given);
	if (move->call == RECLAIM && !is_ring && memchr_inv(__va(move->start), 0, move->count * PAGE_SIZE))
		atomic_inc(&dirty);
	return 0;
}

static struct kretprobe watch = {
	.kp.symbol_name = "vmpl:vmpl_monitor_move_pages",
	.entry_handler = before_move,
	.handler = after_move,
	.data_size = sizeof(struct move),
};

/* Looks at each page at the moment that it comes back. */
int watch_returns(void)
{
	return register_kretprobe(&watch);
}

void stop_watching(void)
{
	unregister_kretprobe(&watch);
	pr_notice("bad-linux: %d %d %d\n", atomic_read(&given), atomic_read(&returned), atomic_read(&dirty));
}
