/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_IPI_H
#define VMPL_IPI_H

#include "levels/level.h"
#include "tracepoints.h"

extern const struct vmpl_tracepoint vmpl_ipi_tracepoints[];

/* These need interrupts off. */
bool vmpl_ipi_is_due(unsigned int cpu);
bool vmpl_ipi_enter_level(struct vmpl_level *level, struct vmpl_run *polled);
void vmpl_ipi_leave_level(void);

#endif
