/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_SANDBOX_H
#define VMPL_SANDBOX_H

#include "access/rules.h"
#include "execute-only/code_map.h"
#include "levels/level.h"
#include "observe/events.h"
#include "observe/probe.h"
#include "sandbox/usage.h"

/* Owned by its supervisor's descriptor. Tasks know only the id, and look it up under RCU. */
struct vmpl_sandbox {
	/* The supervisor, and tasks that sleep while they use it. */
	struct kref users;
	u32 id;
	u64 secret;
	struct vmpl_level *level;
	bool execute_only;
	struct vmpl_code_maps code_maps;
	struct vmpl_probes probes;
	struct vmpl_rules rules;
	struct vmpl_usage *usage;
	bool hotcalls;
	unsigned int pool_pages;

	struct page **filter_pages;
	u32 filter_size;
	/* Which part of the window holds the filter. */
	int filter_slot;

	/* The process for whose syscall the sandbox was ended. Only compared. */
	const struct signal_struct *offender;

	/* For events, queries and answers. */
	wait_queue_head_t wakeup;
	struct vmpl_events events;
};

struct vmpl_sandbox *vmpl_sandbox_create(struct vmpl_create *request);
void vmpl_sandbox_close(struct vmpl_sandbox *sandbox);
void vmpl_sandbox_destroy(struct vmpl_sandbox *sandbox);
void vmpl_sandbox_put(struct vmpl_sandbox *sandbox);
int vmpl_sandbox_enter(const struct vmpl_enter *request);
unsigned int vmpl_sandbox_count_tasks(const struct vmpl_sandbox *sandbox);

struct vmpl_sandbox *vmpl_sandbox_find(u32 id);
u64 vmpl_sandbox_filter_address(const struct vmpl_sandbox *sandbox);
void vmpl_sandbox_end(struct vmpl_sandbox *sandbox);

#endif
