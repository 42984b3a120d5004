// SPDX-License-Identifier: GPL-2.0
/*
 * The memory pool: pages granted ahead, at addresses where Linux has nothing.
 *
 * What the proxy maps and unmaps between two entries to Linux costs nothing. What is still mapped
 * at an entry is synced first: Linux maps it at the same address and gets its contents, and the
 * pool moves up past it. So Linux never serves the task while their views differ.
 *
 * The proxy says which pages are in use. A lie changes only the task's own memory.
 */

#include <linux/mem_encrypt.h>
#include <linux/mm.h>
#include <linux/mman.h>
#include <linux/personality.h>
#include <linux/sched/signal.h>
#include <linux/sizes.h>

#include "fast-paths/pool.h"

/* More than a loader makes. */
#define UNMAPPINGS_FOR_A_POOL 8
/* Where the pool starts, below the mappings that Linux places. It is as random as they are. */
#define DISTANCE SZ_64G
/* Half of Linux's default limit, which a sync must not run into. */
#define MAX_MAPPINGS (DEFAULT_MAX_MAP_COUNT / 2)
#define BATCH 32

static unsigned long end_of(const struct vmpl_pool_range *range)
{
	return range->base + PFN_PHYS(range->pages);
}

/* Whether a plain anonymous mapping would succeed, and only the current task could see it. */
static bool task_suits(void)
{
	struct mm_struct *mm = current->mm;

	return atomic_read(&mm->mm_users) == 1 && !(mm->def_flags & VM_LOCKED_MASK) &&
	       mm->map_count < MAX_MAPPINGS && mm->mmap_base > 2 * DISTANCE &&
	       !(current->personality & READ_IMPLIES_EXEC) && rlimit(RLIMIT_AS) == RLIM_INFINITY &&
	       rlimit(RLIMIT_DATA) == RLIM_INFINITY;
}

/* Returns the end of Linux's first mapping in the range, or zero. */
static unsigned long obstacle_in(unsigned long start, unsigned long end)
{
	return mt_find(&current->mm->mm_mt, &start, end - 1) ? start : 0;
}

/* The program may have had Linux map something there, and a fault may then have replaced an entry. */
static bool is_whole(const struct vmpl_pool *pool, const struct vmpl_shadow *shadow)
{
	return pool->range.pages && shadow->pool_pages == pool->range.pages &&
	       !obstacle_in(pool->range.base, end_of(&pool->range));
}

bool vmpl_pool_needs_placing(const struct vmpl_pool *pool, const struct vmpl_shadow *shadow)
{
	return pool->unmappings >= UNMAPPINGS_FOR_A_POOL && !pool->abandoned && !pool->range.top &&
	       task_suits() && !is_whole(pool, shadow);
}

void vmpl_pool_offer(const struct vmpl_pool *pool, const struct vmpl_shadow *shadow,
		     struct vmpl_pool_range *range)
{
	lockdep_assert_irqs_disabled();
	if (pool->range.pages && task_suits() && is_whole(pool, shadow))
		*range = pool->range;
}

static struct page *page_of(u64 entry)
{
	return pfn_to_page(PHYS_PFN(entry & PTE_PFN_MASK));
}

static int grant_pages(struct vmpl_shadow *shadow, unsigned long start, unsigned int count)
{
	u64 entries[BATCH];
	unsigned int made;
	int err;

	for (made = 0; made < count; made++) {
		struct page *page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NORETRY |
					       __GFP_NOWARN);

		if (!page)
			break;
		entries[made] = PFN_PHYS(page_to_pfn(page)) | _PAGE_ENC | _PAGE_USER | _PAGE_NX |
				SHADOW_POOL | SHADOW_RIGHTS(VMPL_RIGHT_READ | VMPL_RIGHT_WRITE);
	}
	err = made < count ? -ENOMEM : vmpl_shadow_install(shadow, start, entries, count);
	while (made--)
		put_page(page_of(entries[made]));
	return err;
}

static void drop_pages(struct vmpl_pool *pool, struct vmpl_shadow *shadow)
{
	vmpl_shadow_unmap_pool(shadow, pool->range.base, end_of(&pool->range));
	pool->range = (struct vmpl_pool_range){};
}

/* Moves the free pool up. A page keeps its rights, since it is at its new place before it leaves. */
static int move_to(struct vmpl_pool *pool, struct vmpl_shadow *shadow, unsigned long base)
{
	struct vmpl_pool_range *range = &pool->range;
	unsigned long left = min(base, end_of(range)), to = max(base, end_of(range));
	int err = 0;

	for (unsigned long from = range->base; !err && from < left; from += PAGE_SIZE) {
		u64 entry = vmpl_shadow_pool_entry(shadow, from).own;

		err = vmpl_shadow_install(shadow, to + from - range->base, &entry, 1);
	}
	vmpl_shadow_unmap_pool(shadow, range->base, left);
	range->base = base;
	return err;
}

/* Returns the first place from @base with room for @pages, or zero. */
static unsigned long find_room(unsigned long base, unsigned int pages)
{
	while (base + PFN_PHYS(pages) <= current->mm->mmap_base) {
		unsigned long obstacle = obstacle_in(base, base + PFN_PHYS(pages));

		if (!obstacle)
			return base;
		base = obstacle;
	}
	return 0;
}

static int make(struct vmpl_pool *pool, struct vmpl_shadow *shadow, unsigned int pages)
{
	unsigned long base = find_room(current->mm->mmap_base - DISTANCE, pages);
	int err = base ? 0 : -ENOSPC;

	drop_pages(pool, shadow);
	vmpl_shadow_link(shadow, VMPL_SELF_SLOT, vmpl_shadow_root(shadow));
	pool->range = (struct vmpl_pool_range){ base, base ? pages : 0 };
	while (!err && base < end_of(&pool->range)) {
		unsigned long next = min(ALIGN(base + 1, BATCH * PAGE_SIZE), end_of(&pool->range));

		err = grant_pages(shadow, base, PHYS_PFN(next - base));
		base = next;
		cond_resched();
	}
	return err;
}

/* Puts the free pool at @lowest or above, or else makes a new one. If that fails, we go without. */
static void place(struct vmpl_pool *pool, struct vmpl_shadow *shadow, unsigned int pages,
		  unsigned long lowest)
{
	unsigned long base = shadow->pool_pages == pages ? find_room(lowest, pages) : 0;

	pool->abandoned = base ? move_to(pool, shadow, base) : make(pool, shadow, pages);
	if (pool->abandoned)
		drop_pages(pool, shadow);
}

/* Makes the pool, or moves it out of Linux's way. */
void vmpl_pool_prepare(struct vmpl_pool *pool, struct vmpl_shadow *shadow, unsigned int pages)
{
	might_sleep();
	place(pool, shadow, pages, pool->range.base);
}

static u64 use_of(struct vmpl_shadow *shadow, unsigned long address)
{
	return vmpl_shadow_pool_entry(shadow, address).walked &
	       (VMPL_POOL_IN_USE | _PAGE_PRESENT | _PAGE_RW);
}

static int hand_over(struct vmpl_shadow *shadow, unsigned long start, unsigned long end, u64 use)
{
	unsigned long protection = !(use & _PAGE_PRESENT) ? PROT_NONE :
				   use & _PAGE_RW ? PROT_READ | PROT_WRITE : PROT_READ;
	unsigned long mapped = vm_mmap(NULL, start, end - start, protection,
				       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, 0);

	if (mapped != start)
		return mapped;
	for (unsigned long address = start; address < end; address += PAGE_SIZE) {
		struct vmpl_pool_entry entry = vmpl_shadow_pool_entry(shadow, address);
		void *contents;

		if (!(entry.walked & _PAGE_DIRTY))
			continue;
		contents = page_address(page_of(entry.own));
		/* The program may have taken its own write access away since. */
		if (access_process_vm(current, address, contents, PAGE_SIZE,
				      FOLL_FORCE | FOLL_WRITE) != PAGE_SIZE)
			return -EFAULT;
		clear_page(contents);
	}
	return 0;
}

/* Gives Linux the mappings that the proxy has made. After an error the task's memory is not whole. */
int vmpl_pool_sync(struct vmpl_pool *pool, struct vmpl_shadow *shadow)
{
	unsigned long start = pool->range.base, top = start + PFN_PHYS(pool->range.top);
	int err = 0;

	might_sleep();
	pool->range.top = 0;
	while (!err && start < top) {
		u64 use = use_of(shadow, start);
		unsigned long end = start + PAGE_SIZE;

		while (end < top && use_of(shadow, end) == use)
			end += PAGE_SIZE;
		if (use & VMPL_POOL_IN_USE)
			err = hand_over(shadow, start, end, use);
		start = end;
	}
	/* With a gap: Linux works downwards, so programs expect a new mapping to have none below it. */
	if (err)
		drop_pages(pool, shadow);
	else
		place(pool, shadow, pool->range.pages, top + PAGE_SIZE);
	return err;
}
