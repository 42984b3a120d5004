/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_CODE_H
#define VMPL_CODE_H

#include "execute-only/code_map.h"
#include "memory/fault.h"

struct vmpl_code_map *vmpl_code_map_of(const struct vm_area_struct *vma);

/* These may sleep. */
int vmpl_code_protect(struct vmpl_code_maps *maps, struct range range);
bool vmpl_code_is_protected(unsigned long address);
void vmpl_code_read(void *buffer, unsigned long address, size_t size);
enum vmpl_fill vmpl_code_fill(struct vmpl_space *space, unsigned long address);

#endif
