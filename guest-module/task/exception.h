/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_EXCEPTION_H
#define VMPL_EXCEPTION_H

#include "memory/space.h"
#include "task/trap.h"

struct vmpl_trap vmpl_handle_exception(struct vmpl_space *space, struct pt_regs *regs,
				       const struct vmpl_exit *exit);
void vmpl_map_last_fault(struct vmpl_space *space);

#endif
