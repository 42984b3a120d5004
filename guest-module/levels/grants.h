/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_GRANTS_H
#define VMPL_GRANTS_H

#include <linux/mm_types.h>
#include <linux/spinlock.h>

#include "abi.h"

/* One level's rights on Linux's pages. */
struct vmpl_grants {
	/*
	 * Guards all below and every shadow table of the level. Taken with interrupts off, and never
	 * held while a lower level runs.
	 */
	raw_spinlock_t lock;
	struct vmpl_page_uses *uses;
	unsigned long page_count;

	/* The batch that the next commit sends. */
	struct vmpl_rights_list *list;
	struct page *retired[VMPL_LIST_CAPACITY];
	unsigned int retired_count;
	bool refused;

	/* Shadow entries that wait for the batch. There are none while the lock is free. */
	struct vmpl_staged_entry {
		struct shadow_table *table;
		u64 entry;
		unsigned int slot;
		bool links_table;
	} staged[2 * VMPL_LIST_CAPACITY];
	unsigned int staged_count;
};

int vmpl_grants_init(struct vmpl_grants *grants, unsigned int vmpl);

/* These need the lock, and only a commit makes them take effect. None sleeps or allocates. */
bool vmpl_grants_hold(struct vmpl_grants *grants, unsigned long pfn, unsigned int rights);
void vmpl_grants_release(struct vmpl_grants *grants, unsigned long pfn, unsigned int rights);
void vmpl_grants_retire(struct vmpl_grants *grants, struct page *page);
void vmpl_grants_flush_tlbs(struct vmpl_grants *grants);
bool vmpl_grants_commit(struct vmpl_grants *grants);

#endif
