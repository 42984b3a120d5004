/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_LEVEL_H
#define VMPL_LEVEL_H

#include "memory/shadow.h"

#define VMPL_FIRST_LEVEL 2
#define VMPL_LEVEL_COUNT 2

struct vmpl_level {
	unsigned int vmpl;
	struct vmpl_grants grants;
	/* Maps the run pages and the compiled policies for the proxy. */
	struct vmpl_shadow window;
	phys_addr_t proxy_table;
	/* By the monitor's slot numbers, and by Linux's CPU numbers. */
	struct vmpl_run *run_by_slot[VMPL_MAX_VCPUS];
	struct vmpl_run *run_by_cpu[VMPL_MAX_VCPUS];
	atomic_t sandboxes;
};

extern struct vmpl_level vmpl_levels[VMPL_LEVEL_COUNT];
/* Whether the RMP can give execute without read. */
extern bool vmpl_rmp_execute_only;
/* Whether VMPL2 runs the enclave kernel, which leaves only VMPL3 to sandboxes. */
extern bool vmpl_has_enclaves;

/* Each that runs a proxy. */
#define for_each_level(level) \
	for (struct vmpl_level *level = vmpl_levels + vmpl_has_enclaves; \
	     level < vmpl_levels + VMPL_LEVEL_COUNT; level++)

int vmpl_levels_init(void);
int vmpl_levels_start_cpu(void);
int vmpl_level_map_window(struct vmpl_level *level, unsigned long offset, struct page *page,
			  unsigned int rights);
struct vmpl_run *vmpl_level_add_run_page(struct vmpl_level *level, unsigned int number);
int vmpl_level_init_shadow(struct vmpl_level *level, struct vmpl_shadow *shadow);

#endif
