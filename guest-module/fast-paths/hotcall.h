/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_HOTCALL_H
#define VMPL_HOTCALL_H

#include "memory/space.h"
#include "tracepoints.h"

extern const struct vmpl_tracepoint vmpl_hotcall_tracepoints[];

int vmpl_hotcalls_init(void);

/* For the current task, with interrupts off. */
struct vmpl_run *vmpl_hotcall_run(struct vmpl_level *level, struct vmpl_space *space,
				  const struct vmpl_setting *setting, const struct pt_regs *regs);
void vmpl_hotcall_return(struct vmpl_run *run, struct pt_regs *regs, const struct vmpl_exit *exit);
void vmpl_hotcall_missed(struct vmpl_level *level, const struct vmpl_space *space);
bool vmpl_hotcall_settle(void);

#endif
