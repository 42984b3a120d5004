/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_OFFER_H
#define VMPL_OFFER_H

#include "memory/space.h"
#include "sandbox/sandbox.h"

/* For the current task, with interrupts off. @setting is the module's own copy. */
void vmpl_offer_make(const struct vmpl_sandbox *sandbox, struct vmpl_space *space,
		     struct vmpl_setting *setting);
void vmpl_offer_end(const struct vmpl_sandbox *sandbox, struct vmpl_space *space,
		    const struct vmpl_setting *setting, const struct pt_regs *regs,
		    const struct vmpl_exit *exit);

#endif
