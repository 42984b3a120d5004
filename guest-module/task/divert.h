/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_DIVERT_H
#define VMPL_DIVERT_H

#include <linux/ptrace.h>
#include <linux/sched/task_stack.h>
#include <asm/desc_defs.h>

/* The ring-0 IRETQ frame with which vmpl_resume enters Linux. */
struct vmpl_reentry {
	unsigned long ip, cs, flags, sp, ss;
};

/* Where the entry code's call to the outermost C handler keeps its return address. */
static inline unsigned long *vmpl_return_slot(void)
{
	return (unsigned long *)current_pt_regs() - 1;
}

const gate_desc *vmpl_linux_gate(unsigned int vector);
void vmpl_divert_init(void);
void vmpl_divert_start_cpu(void);
void vmpl_divert_stop_cpu(void);

void vmpl_resume(void);
void vmpl_diverted(struct pt_regs *regs, struct vmpl_reentry *reentry);

#endif
