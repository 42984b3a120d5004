/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_AHEAD_H
#define VMPL_AHEAD_H

#include "memory/space.h"

/* The size of the largest mapping that is mapped whole. */
#define VMPL_SMALL_MAPPING (16 * PAGE_SIZE)

/* These may sleep. */
void vmpl_map_new_space(struct vmpl_space *space);
void vmpl_map_new_code(struct vmpl_space *space, struct range range);
void vmpl_map_after_syscall(struct vmpl_space *space, const struct pt_regs *regs);

#endif
