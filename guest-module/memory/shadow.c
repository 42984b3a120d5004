// SPDX-License-Identifier: GPL-2.0
/*
 * Shadow page tables, as in KVM: the level runs on these, and never sees Linux's.
 *
 * They keep apart the sandboxes that share a level. An entry holds its RMP rights for as long as it
 * exists: they are granted before it is written and revoked when it is cleared.
 *
 * The CPU needs write access to the tables that it walks, so the proxy can change them. Each table
 * therefore has a private copy, and we believe only that. Otherwise a forged entry would have us
 * revoke the wrong page, or follow a pointer of the proxy's choosing.
 */

#include <linux/mem_encrypt.h>
#include <linux/mm.h>
#include <linux/slab.h>

#include "execute-only/private_page.h"
#include "memory/shadow.h"

#define LEVEL_BITS 9
#define TABLE_LEVELS 4
#define TABLE_RIGHTS (VMPL_RIGHT_READ | VMPL_RIGHT_WRITE)
#define OWN_PAGE (SHADOW_CODE | SHADOW_POOL)
/* Pages visited under one hold of the lock, which bounds the time with interrupts off. */
#define UNMAP_BUDGET 2048

struct shadow_table {
	/* The table that the CPU walks, and our copy of it. */
	u64 *walked;
	union {
		u64 *entries;
		struct shadow_table **children;
	};
	unsigned int used;
};

static unsigned int slot_of(unsigned long address, unsigned int shift)
{
	return (address >> shift) % PTRS_PER_PTE;
}

static unsigned long entry_pfn(u64 entry)
{
	return PHYS_PFN(entry & PTE_PFN_MASK);
}

static unsigned int entry_rights(u64 entry)
{
	return (entry >> SHADOW_RIGHTS_SHIFT) & (TABLE_RIGHTS | VMPL_RIGHT_EXECUTE);
}

static void free_table(struct shadow_table *table)
{
	if (!table)
		return;
	free_page((unsigned long)table->walked);
	free_page((unsigned long)table->entries);
	kfree(table);
}

static struct shadow_table *alloc_table(gfp_t gfp)
{
	struct shadow_table *table = kzalloc(sizeof(*table), gfp);

	if (!table)
		return NULL;
	table->walked = (u64 *)get_zeroed_page(gfp);
	table->entries = (u64 *)get_zeroed_page(gfp);
	if (table->walked && table->entries)
		return table;
	free_table(table);
	return NULL;
}

static void retire_table(struct vmpl_grants *grants, struct shadow_table *table)
{
	struct page *walked = virt_to_page(table->walked);

	vmpl_grants_release(grants, page_to_pfn(walked), TABLE_RIGHTS);
	vmpl_grants_retire(grants, walked);
	table->walked = NULL;
	free_table(table);
}

static bool hold_table(struct vmpl_grants *grants, struct shadow_table *table)
{
	return vmpl_grants_hold(grants, PHYS_PFN(__pa(table->walked)), TABLE_RIGHTS);
}

int vmpl_shadow_init(struct vmpl_shadow *shadow, struct vmpl_grants *grants,
		     unsigned int root_shift)
{
	*shadow = (struct vmpl_shadow){
		.grants = grants,
		.root = alloc_table(GFP_KERNEL_ACCOUNT),
		.root_shift = root_shift,
	};
	return shadow->root ? 0 : -ENOMEM;
}

/* Lets the level walk the root, once something has been published. */
int vmpl_shadow_open(struct vmpl_shadow *shadow)
{
	lockdep_assert_irqs_enabled();
	guard(raw_spinlock_irq)(&shadow->grants->lock);
	return hold_table(shadow->grants, shadow->root) ? 0 : -EFAULT;
}

int vmpl_shadow_add_spare(struct vmpl_shadow *shadow)
{
	struct shadow_table *table = alloc_table(GFP_KERNEL_ACCOUNT);

	might_sleep();
	if (!table)
		return -ENOMEM;
	free_table(xchg(&shadow->spare, table));
	return 0;
}

phys_addr_t vmpl_shadow_root(const struct vmpl_shadow *shadow)
{
	return __pa(shadow->root->walked);
}

/* Puts a table into the root, for CPL0 only. It gets no private copy. */
void vmpl_shadow_link(struct vmpl_shadow *shadow, unsigned int slot, phys_addr_t table)
{
	shadow->root->walked[slot] = table | _KERNPG_TABLE;
}

static int add_child(struct vmpl_shadow *shadow, struct shadow_table *parent, unsigned int slot)
{
	struct vmpl_grants *grants = shadow->grants;
	struct shadow_table *child;

	child = xchg(&shadow->spare, NULL) ?: alloc_table(GFP_NOWAIT | __GFP_ACCOUNT);
	if (!child)
		return -ENOMEM;
	if (!hold_table(grants, child)) {
		free_table(child);
		return -EFAULT;
	}

	parent->children[slot] = child;
	parent->used++;
	grants->staged[grants->staged_count++] =
		(struct vmpl_staged_entry){ parent, __pa(child->walked) | _PAGE_TABLE, slot, true };
	return 0;
}

static struct shadow_table *find_leaf(struct vmpl_shadow *shadow, unsigned long address)
{
	struct shadow_table *table = shadow->root;

	lockdep_assert_held(&shadow->grants->lock);
	for (unsigned int shift = shadow->root_shift; table && shift > PAGE_SHIFT;
	     shift -= LEVEL_BITS)
		table = table->children[slot_of(address, shift)];
	return table;
}

static struct shadow_table *make_leaf(struct vmpl_shadow *shadow, unsigned long address)
{
	struct shadow_table *table = shadow->root;

	lockdep_assert_held(&shadow->grants->lock);
	for (unsigned int shift = shadow->root_shift; shift > PAGE_SHIFT; shift -= LEVEL_BITS) {
		unsigned int slot = slot_of(address, shift);
		int err = table->children[slot] ? 0 : add_child(shadow, table, slot);

		if (err)
			return ERR_PTR(err);
		table = table->children[slot];
	}
	return table;
}

static void release_entry(struct vmpl_shadow *shadow, u64 entry)
{
	struct vmpl_grants *grants = shadow->grants;

	lockdep_assert_held(&shadow->grants->lock);
	vmpl_grants_release(grants, entry_pfn(entry), entry_rights(entry));
	if (entry & OWN_PAGE) {
		struct page *page = pfn_to_page(entry_pfn(entry));

		if (entry & SHADOW_CODE) {
			get_page(page);
			vmpl_private_page_put(page);
		} else {
			shadow->pool_pages--;
		}
		percpu_counter_dec(shadow->resident_pages);
		vmpl_grants_retire(grants, page);
	}
}

static void hold_own_page(struct vmpl_shadow *shadow, u64 entry)
{
	struct page *page = pfn_to_page(entry_pfn(entry));

	if (entry & SHADOW_CODE) {
		vmpl_private_page_get(page);
	} else {
		get_page(page);
		shadow->pool_pages++;
	}
	percpu_counter_inc(shadow->resident_pages);
}

static void write_entry(struct vmpl_shadow *shadow, const struct vmpl_staged_entry *staged)
{
	struct shadow_table *leaf = staged->table;
	u64 old = leaf->entries[staged->slot];

	if (staged->entry & OWN_PAGE)
		hold_own_page(shadow, staged->entry);
	leaf->entries[staged->slot] = staged->entry;
	/* The processor sets that bit, and so tells which pages the task has written. */
	WRITE_ONCE(leaf->walked[staged->slot], staged->entry & ~_PAGE_DIRTY);
	if (old)
		release_entry(shadow, old);
	else
		leaf->used++;
}

/*
 * Has the monitor grant what the staged entries and their tables need, and then writes them. If it
 * refuses a page, none is mapped and the result is -EFAULT.
 */
int vmpl_shadow_publish(struct vmpl_shadow *shadow)
{
	struct vmpl_grants *grants = shadow->grants;
	bool granted = vmpl_grants_commit(grants);

	for (unsigned int i = 0; i < grants->staged_count; i++) {
		const struct vmpl_staged_entry *staged = &grants->staged[i];

		/* A table comes from Linux's allocator, so it is not what was refused. */
		if (staged->links_table)
			WRITE_ONCE(staged->table->walked[staged->slot], staged->entry);
		else if (granted)
			write_entry(shadow, staged);
		else
			vmpl_grants_release(grants, entry_pfn(staged->entry),
					    entry_rights(staged->entry));
	}
	grants->staged_count = 0;
	vmpl_grants_commit(grants);
	return granted ? 0 : -EFAULT;
}

/*
 * Prepares an entry, so that many can share one call of the monitor. It may replace one for the same
 * page that has no more rights, or a free page of the pool. Whatever the result, the caller must
 * publish before it drops the lock.
 *
 * Returns -ENOMEM when it needs a spare table, and -EFAULT when a page cannot be granted.
 */
int vmpl_shadow_stage(struct vmpl_shadow *shadow, unsigned long address, u64 entry)
{
	struct vmpl_grants *grants = shadow->grants;
	struct shadow_table *leaf;

	if (grants->staged_count + TABLE_LEVELS > ARRAY_SIZE(grants->staged) &&
	    vmpl_shadow_publish(shadow))
		return -EFAULT;
	leaf = make_leaf(shadow, address);
	if (IS_ERR(leaf))
		return PTR_ERR(leaf);
	if (!vmpl_grants_hold(grants, entry_pfn(entry), entry_rights(entry)))
		return -EFAULT;
	grants->staged[grants->staged_count++] =
		(struct vmpl_staged_entry){ leaf, entry, slot_of(address, PAGE_SHIFT) };
	return 0;
}

static int map(struct vmpl_shadow *shadow, unsigned long start, const u64 *entries,
	       unsigned int count)
{
	int err = 0;

	guard(raw_spinlock_irq)(&shadow->grants->lock);
	for (unsigned int i = 0; !err && i < count; i++) {
		if (entries[i])
			err = vmpl_shadow_stage(shadow, start + PFN_PHYS(i), entries[i]);
	}
	return vmpl_shadow_publish(shadow) ?: err;
}

/* Maps consecutive pages within one leaf table, but for entries that are zero. Waits for memory. */
int vmpl_shadow_install(struct vmpl_shadow *shadow, unsigned long start, const u64 *entries,
			unsigned int count)
{
	int err;

	might_sleep();
	do {
		err = map(shadow, start, entries, count);
	} while (err == -ENOMEM && !vmpl_shadow_add_spare(shadow));
	return err;
}

/* Zero where nothing is mapped, or only the pool. */
u64 vmpl_shadow_entry(struct vmpl_shadow *shadow, unsigned long address)
{
	struct shadow_table *leaf = find_leaf(shadow, address);
	u64 entry = leaf ? leaf->entries[slot_of(address, PAGE_SHIFT)] : 0;

	return entry & SHADOW_POOL ? 0 : entry;
}

/* Whether the task can write the page, and has done so. The proxy can forge the second. */
bool vmpl_shadow_is_written(struct vmpl_shadow *shadow, unsigned long address)
{
	return vmpl_shadow_entry(shadow, address) & _PAGE_RW &&
	       READ_ONCE(find_leaf(shadow, address)->walked[slot_of(address, PAGE_SHIFT)]) &
		       _PAGE_DIRTY;
}

/* Both are zero unless the page is the pool's. */
struct vmpl_pool_entry vmpl_shadow_pool_entry(struct vmpl_shadow *shadow, unsigned long address)
{
	unsigned int slot = slot_of(address, PAGE_SHIFT);
	struct shadow_table *leaf;

	guard(raw_spinlock_irqsave)(&shadow->grants->lock);
	leaf = find_leaf(shadow, address);
	if (!leaf || !(leaf->entries[slot] & SHADOW_POOL))
		return (struct vmpl_pool_entry){};
	return (struct vmpl_pool_entry){ leaf->entries[slot], READ_ONCE(leaf->walked[slot]) };
}

struct unmapping {
	struct vmpl_shadow *shadow;
	unsigned long at, end;
	/* Under this hold of the lock: the entries seen, and those changed. */
	unsigned int visited, pages;
	/* Leaves the entries that have one of these bits, or lack one of those. */
	u64 kept, required;
	/* Of the rest, an entry that has all of these bits loses only write. Zero means that none does. */
	u64 readable;
};

static void clear_slot(struct shadow_table *table, unsigned int slot)
{
	WRITE_ONCE(table->walked[slot], 0);
	table->entries[slot] = 0;
	table->used--;
}

static void take_write(struct vmpl_shadow *shadow, struct shadow_table *leaf, unsigned int slot)
{
	u64 write = _PAGE_RW | _PAGE_DIRTY | SHADOW_RIGHTS(VMPL_RIGHT_WRITE);

	leaf->entries[slot] &= ~write;
	/* The processor may be setting the accessed or the dirty bit. */
	atomic64_andnot(write, (atomic64_t *)&leaf->walked[slot]);
	vmpl_grants_release(shadow->grants, entry_pfn(leaf->entries[slot]), VMPL_RIGHT_WRITE);
}

static void unmap_page(struct unmapping *work, struct shadow_table *leaf, unsigned int slot)
{
	u64 entry = leaf->entries[slot];

	work->visited++;
	if (entry & work->kept || ~entry & work->required)
		return;
	if (!work->readable || ~entry & work->readable) {
		clear_slot(leaf, slot);
		release_entry(work->shadow, entry);
		work->pages++;
	} else if (entry & _PAGE_RW) {
		take_write(work->shadow, leaf, slot);
		work->pages++;
	}
}

/* Goes on to the end of the range, of the table or of the budget. */
static void unmap_in_table(struct unmapping *work, struct shadow_table *table, unsigned int shift)
{
	do {
		unsigned int slot = slot_of(work->at, shift);
		u64 entry = table->entries[slot];

		if (entry && shift > PAGE_SHIFT) {
			struct shadow_table *child = table->children[slot];

			unmap_in_table(work, child, shift - LEVEL_BITS);
			if (!child->used) {
				clear_slot(table, slot);
				retire_table(work->shadow->grants, child);
			}
			continue;
		}
		if (entry)
			unmap_page(work, table, slot);
		work->at = ALIGN(work->at + 1, BIT(shift));
	} while (work->at < work->end && work->visited < UNMAP_BUDGET && slot_of(work->at, shift));
}

/* When this returns, no vCPU reaches the pages through the shadow. */
static void unmap(struct unmapping work)
{
	struct vmpl_shadow *shadow = work.shadow;

	while (work.at < work.end) {
		guard(raw_spinlock_irqsave)(&shadow->grants->lock);

		work.visited = work.pages = 0;
		unmap_in_table(&work, shadow->root, shadow->root_shift);

		/*
		 * A page that other entries map keeps its rights, so the monitor would see no reason
		 * to flush. The barrier pairs with the increment of users before a task runs.
		 */
		smp_mb();
		if (work.pages && atomic_read(&shadow->users))
			vmpl_grants_flush_tlbs(shadow->grants);
		vmpl_grants_commit(shadow->grants);
	}
}

void vmpl_shadow_unmap(struct vmpl_shadow *shadow, unsigned long start, unsigned long end)
{
	unmap((struct unmapping){ shadow, start, end, .kept = SHADOW_POOL });
}

/* Entries that have all of the bits in @readable lose only write. The others go. */
void vmpl_shadow_write_protect(struct vmpl_shadow *shadow, unsigned long start, unsigned long end,
			       u64 readable)
{
	unmap((struct unmapping){ shadow, start, end, .kept = SHADOW_POOL, .readable = readable });
}

/* Takes write from every anonymous page, and changes nothing else. */
void vmpl_shadow_write_protect_anonymous(struct vmpl_shadow *shadow)
{
	unmap((struct unmapping){ shadow, 0, TASK_SIZE_MAX, .required = SHADOW_ANONYMOUS,
				  .readable = SHADOW_ANONYMOUS });
}

void vmpl_shadow_unmap_pool(struct vmpl_shadow *shadow, unsigned long start, unsigned long end)
{
	unmap((struct unmapping){ shadow, start, end, .required = SHADOW_POOL });
}

/* The proxy can forge the answer, which only makes reclaim choose worse. */
bool vmpl_shadow_accessed(struct vmpl_shadow *shadow, unsigned long start, unsigned long end,
			  bool clear)
{
	bool accessed = false;

	guard(raw_spinlock_irqsave)(&shadow->grants->lock);
	for (unsigned long address = start; address < end; address += PAGE_SIZE) {
		struct shadow_table *leaf = find_leaf(shadow, address);
		unsigned long *walked;

		if (!leaf)
			continue;
		walked = (unsigned long *)&leaf->walked[slot_of(address, PAGE_SHIFT)];
		accessed |= clear ? test_and_clear_bit(_PAGE_BIT_ACCESSED, walked) :
				    test_bit(_PAGE_BIT_ACCESSED, walked);
	}
	return accessed;
}

/* Takes back every right but that on the root. Nothing may be mapped afterwards. */
void vmpl_shadow_empty(struct vmpl_shadow *shadow)
{
	unmap((struct unmapping){ shadow, 0, BIT(shadow->root_shift + LEVEL_BITS) });
}

/* Takes back every right. No vCPU may have the root loaded: that one would hang. */
void vmpl_shadow_close(struct vmpl_shadow *shadow)
{
	scoped_guard(raw_spinlock_irqsave, &shadow->grants->lock)
		vmpl_grants_release(shadow->grants, PHYS_PFN(vmpl_shadow_root(shadow)), TABLE_RIGHTS);
	vmpl_shadow_empty(shadow);
}

/* The shadow must not be open. */
void vmpl_shadow_free(struct vmpl_shadow *shadow)
{
	WARN_ON_ONCE(shadow->root->used || atomic_read(&shadow->users));
	free_table(shadow->spare);
	free_table(shadow->root);
}
