/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_KEPT_H
#define VMPL_KEPT_H

#include <linux/xarray.h>

int vmpl_kept_init(void);
void vmpl_kept_exit(void);

/* @kept is a code map's. These may sleep. */
void vmpl_kept_add(struct xarray *kept, pgoff_t index, struct page *copy);
struct page *vmpl_kept_get(struct xarray *kept, pgoff_t index);
void vmpl_kept_drop_all(struct xarray *kept);

#endif
