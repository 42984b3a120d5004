/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_POOL_H
#define VMPL_POOL_H

#include "memory/shadow.h"

/* One address space's pool. Only a task that is alone in that space uses it. */
struct vmpl_pool {
	/* Its pages are zero until it is made. */
	struct vmpl_pool_range range;
	/* The unmappings that Linux has served, which show whether a pool is worth its memory. */
	unsigned int unmappings;
	bool abandoned;
};

/* For the current task. These need interrupts off. */
bool vmpl_pool_needs_placing(const struct vmpl_pool *pool, const struct vmpl_shadow *shadow);
void vmpl_pool_offer(const struct vmpl_pool *pool, const struct vmpl_shadow *shadow,
		     struct vmpl_pool_range *range);

/* These may sleep. */
void vmpl_pool_prepare(struct vmpl_pool *pool, struct vmpl_shadow *shadow, unsigned int pages);
int vmpl_pool_sync(struct vmpl_pool *pool, struct vmpl_shadow *shadow);

#endif
