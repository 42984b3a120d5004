/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_RUN_H
#define VMPL_RUN_H

#include "task/trap.h"

struct vmpl_trap vmpl_run_task(struct pt_regs *regs);
void vmpl_take_interrupts(void);

#endif
