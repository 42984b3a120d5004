// SPDX-License-Identifier: GPL-2.0
/*
 * RMP rights belong to a physical page, and anyone may map the page cache readable. So protected
 * code runs from private copies, which only shadow tables map.
 *
 * A copy that falls out of use is kept as a spare, so that a program which starts again and again
 * finds its code on the same pages.
 */

#include <linux/hashtable.h>
#include <linux/memcontrol.h>
#include <linux/mm.h>
#include <linux/shrinker.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#include "copies.h"

#define MAX_SPARES (SZ_32M / PAGE_SIZE)

/* Shared by all that map the same bytes of the same file. */
struct code_copy {
	struct hlist_node link;
	/* Only compared: the contents decide whether a copy is still good. */
	const struct inode *inode;
	pgoff_t index;
	struct page *page;
	unsigned int users;
	/* In spares, while there is no user. */
	struct list_head age;
};

static DEFINE_HASHTABLE(copies, 12);
/* The oldest is first. */
static LIST_HEAD(spares);
static unsigned int spare_count;
static struct shrinker *shrinker;
/* Nests inside a level's lock. */
static DEFINE_RAW_SPINLOCK(copies_lock);

static struct code_copy *to_copy(struct page *page)
{
	return (struct code_copy *)page_private(page);
}

void vmpl_copy_get(struct page *page)
{
	guard(raw_spinlock_irqsave)(&copies_lock);
	to_copy(page)->users++;
}

static void free_copy(struct code_copy *copy)
{
	set_page_private(copy->page, 0);
	put_page(copy->page);
	kfree(copy);
}

static void end_spare(struct code_copy *copy)
{
	list_del(&copy->age);
	spare_count--;
}

static void free_spare(struct code_copy *copy)
{
	end_spare(copy);
	hash_del(&copy->link);
	free_copy(copy);
}

void vmpl_copy_put(struct page *page)
{
	struct code_copy *copy = to_copy(page);

	guard(raw_spinlock_irqsave)(&copies_lock);
	if (--copy->users)
		return;
	list_add_tail(&copy->age, &spares);
	spare_count++;
	/* A cgroup at its limit cannot reclaim spares, so none may be charged to one. */
	if (!hash_hashed(&copy->link) || PageMemcgKmem(copy->page))
		free_spare(copy);
	else if (spare_count > MAX_SPARES)
		free_spare(list_first_entry(&spares, struct code_copy, age));
}

/* Returns the page to use: @fresh's own, or that of an equal copy which replaces it. */
static struct page *share_copy(struct code_copy *fresh)
{
	unsigned long key = (unsigned long)fresh->inode + fresh->index;
	struct code_copy *copy;

	guard(raw_spinlock_irqsave)(&copies_lock);
	hash_for_each_possible(copies, copy, link, key) {
		if (copy->inode != fresh->inode || copy->index != fresh->index)
			continue;
		if (!memcmp(page_address(copy->page), page_address(fresh->page), PAGE_SIZE)) {
			if (!copy->users++)
				end_spare(copy);
			free_copy(fresh);
			return copy->page;
		}
		/* The file has changed. Its old contents stay with those who have them. */
		if (copy->users)
			hash_del(&copy->link);
		else
			free_spare(copy);
		break;
	}
	hash_add(copies, &fresh->link, key);
	return fresh->page;
}

struct page *vmpl_copy_from_file(struct file *file, pgoff_t index)
{
	struct code_copy *copy = kzalloc(sizeof(*copy), GFP_KERNEL_ACCOUNT);
	loff_t position = PFN_PHYS(index);
	ssize_t length;

	if (!copy)
		return ERR_PTR(-ENOMEM);
	copy->page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO);
	if (!copy->page) {
		kfree(copy);
		return ERR_PTR(-ENOMEM);
	}
	copy->inode = file_inode(file);
	copy->index = index;
	copy->users = 1;
	set_page_private(copy->page, (unsigned long)copy);

	length = kernel_read(file, page_address(copy->page), PAGE_SIZE, &position);
	if (length > 0)
		return share_copy(copy);
	free_copy(copy);
	return ERR_PTR(length ?: -ENXIO);
}

static unsigned long count_spares(struct shrinker *unused, struct shrink_control *control)
{
	return data_race(spare_count);
}

static unsigned long free_spares(struct shrinker *unused, struct shrink_control *control)
{
	unsigned long freed;

	guard(raw_spinlock_irqsave)(&copies_lock);
	for (freed = 0; freed < control->nr_to_scan && spare_count; freed++)
		free_spare(list_first_entry(&spares, struct code_copy, age));
	return freed;
}

int __init vmpl_copies_init(void)
{
	shrinker = shrinker_alloc(0, "vmpl-code");
	if (!shrinker)
		return -ENOMEM;
	shrinker->count_objects = count_spares;
	shrinker->scan_objects = free_spares;
	shrinker_register(shrinker);
	return 0;
}

void __init vmpl_copies_exit(void)
{
	shrinker_free(shrinker);
}
