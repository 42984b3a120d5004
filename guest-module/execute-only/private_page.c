// SPDX-License-Identifier: GPL-2.0
/*
 * RMP rights belong to a physical page, and anyone may map the page cache readable. So protected
 * code runs from private copies, which only shadow tables map.
 *
 * As with the page cache, all who run the same code share one page. It goes with its last user, which may
 * be a sandbox that keeps it for its next process.
 */

#include <linux/hashtable.h>
#include <linux/mm.h>
#include <linux/slab.h>

#include "execute-only/private_page.h"

/* Shared by all that map the same bytes of the same file. */
struct code_copy {
	struct hlist_node link;
	/* Only compared: the contents decide whether a copy is still good. */
	const struct inode *inode;
	pgoff_t index;
	struct page *page;
	unsigned int users;
};

static DEFINE_HASHTABLE(copies, 12);
static DEFINE_RAW_SPINLOCK(copies_lock);

static struct code_copy *to_copy(struct page *page)
{
	return (struct code_copy *)page_private(page);
}

void vmpl_private_page_get(struct page *page)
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

void vmpl_private_page_put(struct page *page)
{
	struct code_copy *copy = to_copy(page);

	guard(raw_spinlock_irqsave)(&copies_lock);
	if (WARN_ON_ONCE(!copy->users) || --copy->users)
		return;
	hash_del(&copy->link);
	free_copy(copy);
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
			copy->users++;
			free_copy(fresh);
			return copy->page;
		}
		/* The file has changed. Its old contents stay with those who have them. */
		hash_del(&copy->link);
		break;
	}
	hash_add(copies, &fresh->link, key);
	return fresh->page;
}

static struct code_copy *alloc_copy(struct file *file, pgoff_t index, gfp_t gfp)
{
	struct code_copy *copy = kzalloc(sizeof(*copy), gfp);

	if (!copy)
		return NULL;
	copy->page = alloc_page(gfp);
	if (!copy->page) {
		kfree(copy);
		return NULL;
	}
	copy->inode = file_inode(file);
	copy->index = index;
	copy->users = 1;
	set_page_private(copy->page, (unsigned long)copy);
	return copy;
}

struct page *vmpl_private_page_copy(struct file *file, pgoff_t index, void *contents)
{
	struct code_copy *copy = alloc_copy(file, index, VMPL_GFP_OPTIONAL);

	if (!copy)
		return NULL;
	copy_page(page_address(copy->page), contents);
	return share_copy(copy);
}

struct page *vmpl_private_page_read(struct file *file, pgoff_t index)
{
	struct code_copy *copy = alloc_copy(file, index, GFP_KERNEL_ACCOUNT | __GFP_ZERO);
	loff_t position = PFN_PHYS(index);
	ssize_t length;

	if (!copy)
		return ERR_PTR(-ENOMEM);
	length = kernel_read(file, page_address(copy->page), PAGE_SIZE, &position);
	if (length > 0)
		return share_copy(copy);
	free_copy(copy);
	return ERR_PTR(length ?: -ENXIO);
}
