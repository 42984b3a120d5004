// SPDX-License-Identifier: GPL-2.0
/*
 * Gives memory to an enclave, and takes it back.
 *
 * An access to a page that the RMP has closed is retried for ever, so one stray read would hang a
 * CPU. Donated pages are kernel memory, which compaction never moves. They are marked offline,
 * which keeps /proc/kcore, hibernation and crash dumps away. And the first page of each run stays
 * ours and unused, for load_unaligned_zeropad() at the end of the page before it.
 */

#include <linux/io.h>
#include <linux/mm.h>
#include <linux/sched/mm.h>

#include "enclave/donation.h"
#include "levels/monitor.h"

#define RUN_ORDER const_ilog2(VMPL_RUN_PAGES)
/* An enclave that can get no more ends itself, so nobody else need be killed for it. */
#define RUN_GFP (GFP_KERNEL_ACCOUNT | __GFP_RETRY_MAYFAIL | __GFP_NOWARN)
/* What is left for the rest of the guest. */
#define RESERVE_PAGES (SZ_16M >> PAGE_SHIFT)

void vmpl_donations_init(struct vmpl_donations *donations)
{
	xa_init_flags(&donations->runs, XA_FLAGS_ACCOUNT);
	donations->mm = current->mm;
	mmgrab(donations->mm);
}

static int move_pages(unsigned int call, struct page *first, unsigned long count)
{
	guard(irq)();
	return vmpl_monitor_move_pages(call, page_to_phys(first), count);
}

static void set_offline(struct page *run, bool offline)
{
	page_offline_begin();
	for (struct page *page = run + 1; page < run + VMPL_RUN_PAGES; page++) {
		if (offline)
			__SetPageOffline(page);
		else
			__ClearPageOffline(page);
	}
	page_offline_end();
}

static void count_resident(struct vmpl_donations *donations, long runs)
{
	percpu_counter_add(&donations->mm->rss_stat[MM_SHMEMPAGES], runs * (long)VMPL_RUN_PAGES);
}

static void free_run(struct page *run)
{
	set_offline(run, false);
	__free_pages(run, RUN_ORDER);
}

/* Returns its address, or zero if there is no memory to spare. */
phys_addr_t vmpl_donate_run(struct vmpl_donations *donations)
{
	struct page *run = si_mem_available() > RESERVE_PAGES ? alloc_pages(RUN_GFP, RUN_ORDER) : NULL;

	if (!run)
		return 0;
	set_offline(run, true);
	if (xa_insert(&donations->runs, page_to_pfn(run) >> RUN_ORDER, run, RUN_GFP) ||
	    move_pages(VMPL_CALL_DONATE, run + 1, VMPL_RUN_PAGES - 1)) {
		xa_erase(&donations->runs, page_to_pfn(run) >> RUN_ORDER);
		free_run(run);
		return 0;
	}
	count_resident(donations, 1);
	return page_to_phys(run);
}

/* The monitor refuses a run that the enclave kernel still has. That one is lost, and never freed. */
void vmpl_reclaim_run(struct vmpl_donations *donations, phys_addr_t address)
{
	struct page *run = xa_erase(&donations->runs, address / VMPL_RUN_SIZE);

	if (!run)
		return;
	count_resident(donations, -1);
	if (!move_pages(VMPL_CALL_RECLAIM, run + 1, VMPL_RUN_PAGES - 1))
		free_run(run);
}

static void put_ring(struct page *ring)
{
	for (unsigned int i = 0; i < VMPL_RUN_PAGES; i++)
		put_page(ring + i);
}

int vmpl_lend_rings(struct vmpl_donations *donations)
{
	for (unsigned int i = 0; i < VMPL_RINGS; i++) {
		struct page *ring = alloc_pages(RUN_GFP | __GFP_ZERO, RUN_ORDER);

		if (!ring)
			return -ENOMEM;
		/* The server maps them, and does I/O straight to them. */
		split_page(ring, RUN_ORDER);
		if (move_pages(VMPL_CALL_LEND, ring, VMPL_RUN_PAGES)) {
			put_ring(ring);
			return -EIO;
		}
		donations->rings[i] = ring;
	}
	return 0;
}

/* Call it once the enclave is destroyed. */
void vmpl_donations_free(struct vmpl_donations *donations)
{
	unsigned long index;
	struct page *run;

	/* These were offered, and never accepted. */
	xa_for_each(&donations->runs, index, run)
		vmpl_reclaim_run(donations, page_to_phys(run));
	xa_destroy(&donations->runs);
	for (unsigned int i = 0; i < VMPL_RINGS && donations->rings[i]; i++) {
		if (!move_pages(VMPL_CALL_RECLAIM, donations->rings[i], VMPL_RUN_PAGES))
			put_ring(donations->rings[i]);
	}
	mmdrop(donations->mm);
}
