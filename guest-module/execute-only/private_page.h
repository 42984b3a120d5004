/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_COPIES_H
#define VMPL_COPIES_H

#include <linux/fs.h>

int vmpl_copies_init(void);
void vmpl_copies_exit(void);

/* Returns a reference to a copy of one page of @file. May sleep. */
struct page *vmpl_copy_from_file(struct file *file, pgoff_t index);
void vmpl_copy_get(struct page *page);
void vmpl_copy_put(struct page *page);

#endif
