/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_PRIVATE_PAGE_H
#define VMPL_PRIVATE_PAGE_H

#include <linux/fs.h>

/* For memory that only saves time, and is not worth killing for. */
#define VMPL_GFP_OPTIONAL (GFP_KERNEL_ACCOUNT | __GFP_NORETRY | __GFP_NOWARN)

/* Returns a reference to a copy of one page of @file. May sleep. */
struct page *vmpl_private_page_read(struct file *file, pgoff_t index);
/* The same from @contents, which is that page in the page cache. NULL if memory is short. */
struct page *vmpl_private_page_copy(struct file *file, pgoff_t index, void *contents);
void vmpl_private_page_get(struct page *page);
void vmpl_private_page_put(struct page *page);

#endif
