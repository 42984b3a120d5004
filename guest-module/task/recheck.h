/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_RECHECK_H
#define VMPL_RECHECK_H

#include <asm/ptrace.h>

#include "tracepoints.h"

extern const struct vmpl_tracepoint vmpl_recheck_tracepoints[];

void vmpl_recheck_expect(const struct pt_regs *regs);

#endif
