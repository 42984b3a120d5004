/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_CPUID_H
#define VMPL_CPUID_H

#include "memory/space.h"
#include "task/trap.h"

int vmpl_cpuid_init(void);

/* For the current task, with interrupts off. */
struct vmpl_trap vmpl_emulate_cpuid(struct vmpl_space *space, struct pt_regs *regs);
u64 vmpl_cpuid_offer(void);
void vmpl_cpuid_forget_sites(void);

#endif
