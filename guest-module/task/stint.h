/* SPDX-License-Identifier: GPL-2.0 */
/* A task's time on a CPU between two context switches: how long that CPU may cache facts about it. */
#ifndef VMPL_STINT_H
#define VMPL_STINT_H

#include <linux/sched.h>

/* A task's address and its pid each come round, but not its pid with its time of birth. */
struct vmpl_stint {
	u64 born;
	unsigned long switches;
	pid_t pid;
};

static inline struct vmpl_stint vmpl_stint_now(void)
{
	return (struct vmpl_stint){ current->start_time, current->nvcsw + current->nivcsw, current->pid };
}

static inline bool vmpl_stint_goes_on(const struct vmpl_stint *stint)
{
	struct vmpl_stint now = vmpl_stint_now();

	return stint->pid == now.pid && stint->switches == now.switches && stint->born == now.born;
}

#endif
