// SPDX-License-Identifier: GPL-2.0
/*
 * A level has a right on a page of Linux's exactly as long as some shadow entry needs it.
 *
 * A right that outlived its entries would let a proxy that has been taken over reach whatever Linux
 * next puts in the page. The RMP has one set of rights for each page and level, but many entries
 * may map a page. So each right is counted, and the monitor hears only when a count leaves or
 * reaches zero.
 */

#include <linux/mm.h>
#include <linux/vmalloc.h>

#include "levels/grants.h"
#include "levels/monitor.h"

struct vmpl_page_uses {
	u32 read, write, execute;
};

int vmpl_grants_init(struct vmpl_grants *grants, unsigned int vmpl)
{
	int node;

	raw_spin_lock_init(&grants->lock);
	for_each_online_node(node)
		grants->page_count = max(grants->page_count, node_end_pfn(node));

	grants->uses = vcalloc(grants->page_count, sizeof(*grants->uses));
	grants->list = (void *)get_zeroed_page(GFP_KERNEL);
	if (!grants->uses || !grants->list) {
		vfree(grants->uses);
		free_page((unsigned long)grants->list);
		return -ENOMEM;
	}
	grants->list->level = vmpl;
	return 0;
}

static void send_batch(struct vmpl_grants *grants)
{
	struct vmpl_rights_list *list = grants->list;

	lockdep_assert_held(&grants->lock);
	while ((list->count || list->flags) && vmpl_monitor_set_rights(list)) {
		/* Not an entry's fault, so rights that Linux needs gone may remain. */
		if (list->next >= list->count)
			panic("vmpl: the monitor refuses to change rights\n");

		/* The monitor refuses only pages on which the level has no rights of our giving. */
		grants->refused = true;
		if (++list->next == list->count)
			list->next = list->count = 0;
	}
	list->count = list->next = list->flags = 0;

	while (grants->retired_count)
		put_page(grants->retired[--grants->retired_count]);
}

static unsigned int rights_in_use(const struct vmpl_page_uses *uses)
{
	return (uses->read ? VMPL_RIGHT_READ : 0) | (uses->write ? VMPL_RIGHT_WRITE : 0) |
	       (uses->execute ? VMPL_RIGHT_EXECUTE : 0);
}

static void count(struct vmpl_grants *grants, unsigned long pfn, unsigned int rights, int step)
{
	struct vmpl_page_uses *uses = &grants->uses[pfn];
	struct vmpl_rights_list *list = grants->list;
	unsigned int before = rights_in_use(uses);

	if (rights & VMPL_RIGHT_READ)
		uses->read += step;
	if (rights & VMPL_RIGHT_WRITE)
		uses->write += step;
	if (rights & VMPL_RIGHT_EXECUTE)
		uses->execute += step;
	if (rights_in_use(uses) == before)
		return;

	if (list->count == VMPL_LIST_CAPACITY)
		send_batch(grants);
	list->entries[list->count++] = PFN_PHYS(pfn) | rights_in_use(uses);
}

/* Fails for a page outside RAM, and for one that is mapped too often to count. */
bool vmpl_grants_hold(struct vmpl_grants *grants, unsigned long pfn, unsigned int rights)
{
	const struct vmpl_page_uses *uses;

	lockdep_assert_held(&grants->lock);
	if (!rights)
		return true;
	if (pfn >= grants->page_count)
		return false;
	uses = &grants->uses[pfn];
	if (max3(uses->read, uses->write, uses->execute) == U32_MAX)
		return false;

	count(grants, pfn, rights, 1);
	return true;
}

void vmpl_grants_release(struct vmpl_grants *grants, unsigned long pfn, unsigned int rights)
{
	lockdep_assert_held(&grants->lock);
	/* A count that wrapped would give the right back. */
	if (!rights || WARN_ON_ONCE(pfn >= grants->page_count ||
				    rights & ~rights_in_use(&grants->uses[pfn])))
		return;
	count(grants, pfn, rights, -1);
}

/* Drops a reference to @page, but not before the rights released so far are gone. */
void vmpl_grants_retire(struct vmpl_grants *grants, struct page *page)
{
	lockdep_assert_held(&grants->lock);
	if (grants->retired_count == ARRAY_SIZE(grants->retired))
		send_batch(grants);
	grants->retired[grants->retired_count++] = page;
}

void vmpl_grants_flush_tlbs(struct vmpl_grants *grants)
{
	lockdep_assert_held(&grants->lock);
	grants->list->flags |= VMPL_LIST_FLUSH;
}

/* Returns false if the monitor has refused a page since the last commit. */
bool vmpl_grants_commit(struct vmpl_grants *grants)
{
	bool accepted;

	send_batch(grants);
	accepted = !grants->refused;
	grants->refused = false;
	return accepted;
}
