/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_HOTCALL_H
#define VMPL_HOTCALL_H

#include "fast-paths/hot_io.h"
#include "levels/level.h"

/* A sandbox's ring and its worker. */
struct vmpl_hotcalls {
	struct task_struct *worker;
	/* The proxy can write all of this. */
	struct vmpl_hot_ring *ring;
	u64 ring_address;

	/* Bits for the slots that have an owner. */
	unsigned long in_use;
	struct vmpl_hot_owner {
		/* Whoever takes it from here may use it: the worker, or the task itself. */
		struct task_struct *caller;
		long result;
	} owners[VMPL_HOT_SLOTS];
	wait_queue_head_t served;
	/* Keeps a kill from reaching any call but the one that it is meant for. */
	spinlock_t kill_lock;

	/* Calls that went the ordinary way while the worker slept. */
	unsigned int missed;
};

/* These may sleep. */
int vmpl_hotcalls_start(struct vmpl_hotcalls *hot, struct vmpl_level *level, unsigned long offset);
void vmpl_hotcalls_free(struct vmpl_hotcalls *hot);
long vmpl_hotcalls_wait(struct vmpl_hotcalls *hot, unsigned int slot);

/* For the current task, with interrupts off. */
int vmpl_hotcalls_get_slot(struct vmpl_hotcalls *hot);
bool vmpl_hotcalls_put_slot(struct vmpl_hotcalls *hot, unsigned int slot, long *result);
void vmpl_hotcalls_miss(struct vmpl_hotcalls *hot);

#endif
