/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_STATE_H
#define VMPL_STATE_H

#include <asm/ptrace.h>

#include "abi.h"

/* Interrupts stay off from the first of these to the end of the last. */
void vmpl_state_describe_cpu(struct vmpl_setting *setting);
void vmpl_state_save(struct vmpl_run *run, const struct pt_regs *regs);
bool vmpl_state_restore(const struct vmpl_run *run, struct pt_regs *regs);

bool vmpl_state_can_run(const struct pt_regs *regs, u32 *error_code);

#endif
