/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_FAULT_H
#define VMPL_FAULT_H

#include "memory/space.h"

enum vmpl_fill {
	/* Mapped, or in flux: the task should try again. */
	VMPL_FILL_RETRY,
	/* Linux's tables do not map the page. */
	VMPL_FILL_ABSENT,
	/* They map it, but not for this access. */
	VMPL_FILL_FORBIDDEN,
	/* The shadow needs a spare table. */
	VMPL_FILL_NO_TABLE,
	/* The level cannot have this page. */
	VMPL_FILL_REFUSED,
};

enum vmpl_fill vmpl_fill(struct vmpl_space *space, unsigned long address, u64 error_code,
			 struct range more);
enum vmpl_fill vmpl_fill_outcome(int map_error);
bool vmpl_linux_maps_any(unsigned long start, unsigned long end);
unsigned long vmpl_window_after(unsigned long run);

/* These need the level's lock. */
void vmpl_stage_present(struct vmpl_space *space, unsigned long start, unsigned long end);
unsigned long vmpl_run_before(struct vmpl_space *space, unsigned long page);

#endif
