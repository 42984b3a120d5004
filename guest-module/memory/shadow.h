/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_SHADOW_H
#define VMPL_SHADOW_H

#include <linux/pgtable.h>

#include "levels/grants.h"

/* An entry is an x86 PTE whose software bits say which RMP rights it holds. */
#define SHADOW_RIGHTS_SHIFT 9
#define SHADOW_RIGHTS(rights) ((u64)(rights) << SHADOW_RIGHTS_SHIFT)
/* The page is a copy of protected code, and the entry holds a reference to it. */
#define SHADOW_CODE BIT_ULL(58)
/* The page is the memory pool's, and the entry holds a reference to it. Linux cannot unmap it. */
#define SHADOW_POOL BIT_ULL(57)
/* The page is Linux's anonymous memory. */
#define SHADOW_ANONYMOUS BIT_ULL(55)

/* A tree of page tables that a lower level walks. */
struct vmpl_shadow {
	struct vmpl_grants *grants;
	struct shadow_table *root;
	/* The address bits above this one index the root. */
	unsigned int root_shift;
	/* For when an allocation that may not sleep has failed. */
	struct shadow_table *spare;
	/* The vCPUs that may have translations cached. The proxy drops them whenever it yields. */
	atomic_t users;
	/* Counts the copies of code and the pool, so that the OOM killer knows whose they are. */
	struct percpu_counter *resident_pages;
	unsigned int pool_pages;
};

struct vmpl_pool_entry {
	u64 own;
	/* Whatever the proxy likes. */
	u64 walked;
};

/* These may sleep. */
int vmpl_shadow_init(struct vmpl_shadow *shadow, struct vmpl_grants *grants,
		     unsigned int root_shift);
int vmpl_shadow_add_spare(struct vmpl_shadow *shadow);
int vmpl_shadow_install(struct vmpl_shadow *shadow, unsigned long start, const u64 *entries,
			unsigned int count);

/* These take the lock, and never sleep or allocate. */
void vmpl_shadow_unmap(struct vmpl_shadow *shadow, unsigned long start, unsigned long end);
void vmpl_shadow_write_protect(struct vmpl_shadow *shadow, unsigned long start, unsigned long end,
			       u64 readable);
void vmpl_shadow_write_protect_anonymous(struct vmpl_shadow *shadow);
void vmpl_shadow_unmap_pool(struct vmpl_shadow *shadow, unsigned long start, unsigned long end);
struct vmpl_pool_entry vmpl_shadow_pool_entry(struct vmpl_shadow *shadow, unsigned long address);
bool vmpl_shadow_accessed(struct vmpl_shadow *shadow, unsigned long start, unsigned long end,
			  bool clear);
int vmpl_shadow_open(struct vmpl_shadow *shadow);
void vmpl_shadow_empty(struct vmpl_shadow *shadow);
void vmpl_shadow_close(struct vmpl_shadow *shadow);

/* These need the lock. */
int vmpl_shadow_stage(struct vmpl_shadow *shadow, unsigned long address, u64 entry);
int vmpl_shadow_publish(struct vmpl_shadow *shadow);
u64 vmpl_shadow_entry(struct vmpl_shadow *shadow, unsigned long address);
bool vmpl_shadow_is_written(struct vmpl_shadow *shadow, unsigned long address);

void vmpl_shadow_free(struct vmpl_shadow *shadow);
phys_addr_t vmpl_shadow_root(const struct vmpl_shadow *shadow);
void vmpl_shadow_link(struct vmpl_shadow *shadow, unsigned int slot, phys_addr_t table);

#endif
