/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_SHORTCUTS_H
#define VMPL_SHORTCUTS_H

#include "sandbox.h"
#include "space.h"

/* The module's own record of what the proxy has been lent for one stay. */
struct vmpl_shortcuts {
	bool pool;
	/* In the hotcall ring, or -1. */
	int slot;
};

/* For the current task, with interrupts off. */
struct vmpl_shortcuts vmpl_shortcuts_offer(struct vmpl_sandbox *sandbox, struct vmpl_space *space,
					   struct vmpl_setting *setting);
void vmpl_shortcuts_end(struct vmpl_shortcuts lent, struct vmpl_sandbox *sandbox,
			struct vmpl_space *space, struct pt_regs *regs, struct vmpl_exit *exit);

#endif
