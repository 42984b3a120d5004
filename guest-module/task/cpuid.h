/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_CPUID_H
#define VMPL_CPUID_H

#include "memory/space.h"
#include "task/trap.h"

struct vmpl_trap vmpl_emulate_cpuid(struct vmpl_space *space, struct pt_regs *regs);

#endif
