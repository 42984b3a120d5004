/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_STATE_H
#define VMPL_STATE_H

#include <asm/ptrace.h>

#include "abi.h"

/* These need interrupts off. The extended state is the FPU's, the segments' and the keys. */
u32 vmpl_state_cpu_number(void);
void vmpl_state_describe_cpu(struct vmpl_setting *setting);
void vmpl_state_save_general(struct vmpl_run *run, const struct pt_regs *regs);
void vmpl_state_save_extended(struct vmpl_run *run);
void vmpl_state_restore_general(const struct vmpl_run *run, struct pt_regs *regs);
bool vmpl_state_restore_extended(const struct vmpl_run *run, bool with_keys);

bool vmpl_state_can_run(const struct pt_regs *regs, u32 *error_code);

#endif
