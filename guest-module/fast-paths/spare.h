/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_SPARE_H
#define VMPL_SPARE_H

#include "memory/space.h"

/* How the tasks of one CPU, the home, reach a spare one in one level. */
struct vmpl_link {
	struct vmpl_level *level;
	/* The page that the spare polls, and its number in the window. The proxy can write all of it. */
	struct vmpl_run *run;
	unsigned int page;
	u32 tsc_aux;

	/* The space that the spare serves, or else a step on the way there: see spare.c. */
	struct vmpl_space *space;
	unsigned int cpu;
	/* The TSC when the spare last left Linux. */
	u64 entered_at;
	/* Taken by the spare to enter the level, and by the home to withdraw a request. */
	unsigned long gate;
	/* The home has no more use for this spare, or none until its task runs again. */
	bool dismissed, paused;

	/* The home writes this for each call, so it has a cache line to itself. */
	unsigned int calls ____cacheline_aligned;
};

int vmpl_spares_init(void);
void vmpl_spares_exit(void);

/* For the current task, on the link's home, with interrupts off. */
bool vmpl_spare_ask(struct vmpl_link *link);
bool vmpl_spare_serves(struct vmpl_link *link, struct vmpl_space *space);
bool vmpl_spare_withdraw(struct vmpl_link *link, u64 number);
void vmpl_spare_pause(struct vmpl_link *link);
void vmpl_spare_dismiss(struct vmpl_link *link);

#endif
