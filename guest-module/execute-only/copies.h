/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_COPIES_H
#define VMPL_COPIES_H

#include "memory/space.h"

/* Copies of code, and the addresses at which the current task is to get them. */
struct vmpl_copies;

struct vmpl_copies *vmpl_copies_alloc(void);
void vmpl_copies_free(struct vmpl_copies *copies);
DEFINE_FREE(vmpl_copies, struct vmpl_copies *, if (_T) vmpl_copies_free(_T))

/* These may sleep. The mmap lock must be held from here until the copies are published. */
void vmpl_copies_gather_kept(struct vmpl_copies *copies, struct vmpl_space *space,
			     struct vm_area_struct *vma, unsigned long address);
void vmpl_copies_gather_around(struct vmpl_copies *copies, struct vmpl_space *space,
			       struct vm_area_struct *vma, unsigned long address);

/* These need the level's lock too. */
void vmpl_copies_stage(const struct vmpl_copies *copies, struct vmpl_space *space);
int vmpl_stage_copy(struct vmpl_space *space, unsigned long address, struct page *copy);

#endif
