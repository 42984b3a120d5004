/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_PRIVATE_PAGE_H
#define VMPL_PRIVATE_PAGE_H

#include <linux/fs.h>

/* Returns a reference to a copy of one page of @file. May sleep. */
struct page *vmpl_private_page_read(struct file *file, pgoff_t index);
void vmpl_private_page_get(struct page *page);
void vmpl_private_page_put(struct page *page);

#endif
