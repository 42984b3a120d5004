/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_RECHECK_H
#define VMPL_RECHECK_H

#include <asm/ptrace.h>

int vmpl_recheck_init(void);
void vmpl_recheck_exit(void);
void vmpl_recheck_expect(const struct pt_regs *regs);

#endif
