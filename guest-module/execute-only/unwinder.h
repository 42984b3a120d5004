/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_UNWINDER_H
#define VMPL_UNWINDER_H

#include "memory/space.h"

/* Called, and returns, with interrupts off. It may sleep. */
bool vmpl_answer_unwinder(struct vmpl_space *space, unsigned long address);

#endif
