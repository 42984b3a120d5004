/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_OFFER_H
#define VMPL_OFFER_H

#include "memory/space.h"
#include "sandbox/sandbox.h"

/* The module's own record of what the proxy was offered, since the proxy can change the run page. */
struct vmpl_offer {
	bool pool;
	/* In the hotcall ring, or -1. */
	int slot;
};

/* For the current task, with interrupts off. */
struct vmpl_offer vmpl_offer_make(struct vmpl_sandbox *sandbox, struct vmpl_space *space,
				  struct vmpl_setting *setting);
void vmpl_offer_end(struct vmpl_offer offer, struct vmpl_sandbox *sandbox,
		    struct vmpl_space *space, struct pt_regs *regs, struct vmpl_exit *exit);

#endif
