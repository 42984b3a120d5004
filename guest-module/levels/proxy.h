/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_PROXY_H
#define VMPL_PROXY_H

#include "memory/space.h"
#include "sandbox/sandbox.h"

u32 vmpl_slice_ns(void);

extern u64 vmpl_shortest_round_trip;

/* The shortest time in which any task has gone to its level and come back, or zero. */
static inline u64 vmpl_round_trip_cycles(void)
{
	return READ_ONCE(vmpl_shortest_round_trip);
}

/* Both need interrupts off. They pass on the policy's events, and end the sandbox if it says so. */
bool vmpl_proxy_run(struct vmpl_sandbox *sandbox, struct vmpl_space *space, struct pt_regs *regs,
		    struct vmpl_exit *exit);
long vmpl_proxy_judge(struct vmpl_sandbox *sandbox, const struct pt_regs *regs);

/* These need interrupts off too, and concern no task. */
void vmpl_proxy_serve(struct vmpl_level *level, struct vmpl_run *polled, unsigned int page,
		      u32 tsc_aux);
void vmpl_proxy_interrupt(struct vmpl_level *level, unsigned int cpu);

#endif
