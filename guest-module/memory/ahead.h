/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_AHEAD_H
#define VMPL_AHEAD_H

#include "memory/space.h"

/* These may sleep. */
void vmpl_map_new_space(struct vmpl_space *space);
void vmpl_map_new_code(struct vmpl_space *space, struct range range);

#endif
