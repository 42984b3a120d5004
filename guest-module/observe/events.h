/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_EVENTS_H
#define VMPL_EVENTS_H

#include <linux/kfifo.h>
#include <linux/wait.h>

#include "abi.h"

/* What a sandbox's tasks have to tell its supervisor. */
struct vmpl_events {
	bool inspect, trace;
	struct vmpl_failures watched;
	struct pid *supervisor;
	struct pid_namespace *supervisor_ns;
	/* The supervisor waits on the first, and tasks on the second. */
	wait_queue_head_t *wakeup, releases;

	/* Guards all below. */
	spinlock_t lock;
	u64 queued, released, dropped;
	/* The tasks of the events up to this one may have stopped waiting. */
	u64 abandoned;
	/* When the waits so far will have been paid for. */
	u64 inspected_until;
	/* When the last wait was charged for, or zero if it is over. */
	u64 charged_at;
	/* The supervisor has released nothing for a long time. */
	bool stalled;
	DECLARE_KFIFO(queue, struct vmpl_event, 512);
};

void vmpl_events_init(struct vmpl_events *events, u32 create_flags, wait_queue_head_t *wakeup);
void vmpl_events_free(struct vmpl_events *events);

/* For the current task. All but the last need interrupts off. */
u32 vmpl_events_mode(const struct vmpl_events *events);
void vmpl_events_charge(struct vmpl_events *events);
bool vmpl_events_are_backed_up(const struct vmpl_events *events);
void vmpl_events_record(struct vmpl_events *events, struct vmpl_event *event, bool wait);
void vmpl_events_wait(struct vmpl_events *events);

/* For the supervisor. */
bool vmpl_events_take(struct vmpl_events *events, struct vmpl_event *event);
void vmpl_events_release(struct vmpl_events *events);

#endif
