// SPDX-License-Identifier: GPL-2.0
/*
 * The queue to the supervisor.
 *
 * A program must not hide a refused call in a flood of others, nor hang itself or the guest by
 * stopping its supervisor. Recording never sleeps. A task that is to wait while the supervisor
 * looks at it gets a mark, and waits before it next runs or enters a syscall. Every task waits
 * there while the queue is backed up, so that a flood slows the sandbox and loses nothing.
 */

#include <linux/pid_namespace.h>
#include <linux/sched/signal.h>
#include <linux/timekeeping.h>

#include "observe/events.h"
#include "task/mark.h"

/* Waiting costs a switch for each call, so outside a trace the proxy's events are rate-limited. */
#define INSPECTION_COST (10 * NSEC_PER_MSEC)
#define INSPECTION_BURST 256
/* The rest of the queue is for the tasks that are already running. */
#define BACKLOG 128
/* Seldom, or a crowd of waiting tasks would starve the supervisor that they wait for. */
#define STOP_CHECK_INTERVAL HZ
/* The supervisor may be writing to a pipe that only a waiting task would read. */
#define STALL_CHECKS 15

void vmpl_events_init(struct vmpl_events *events, u32 create_flags, wait_queue_head_t *wakeup)
{
	events->inspect = create_flags & (VMPL_CREATE_INSPECT | VMPL_CREATE_TRACE);
	events->trace = create_flags & VMPL_CREATE_TRACE;
	events->supervisor = get_task_pid(current, PIDTYPE_PID);
	events->supervisor_ns = get_pid_ns(task_active_pid_ns(current));
	events->wakeup = wakeup;
	init_waitqueue_head(&events->releases);
	spin_lock_init(&events->lock);
	INIT_KFIFO(events->queue);
}

void vmpl_events_free(struct vmpl_events *events)
{
	put_pid(events->supervisor);
	put_pid_ns(events->supervisor_ns);
}

static u64 taken(const struct vmpl_events *events)
{
	lockdep_assert_held(&events->lock);
	return events->queued - kfifo_len(&events->queue);
}

/* The supervisor stops when its program does. Other tasks must go on: one may be about to wake it. */
static bool supervisor_is_away(const struct vmpl_events *events)
{
	struct task_struct *supervisor;

	guard(rcu)();
	supervisor = pid_task(events->supervisor, PIDTYPE_PID);
	return !events->trace &&
	       (!supervisor || task_is_stopped(supervisor) || READ_ONCE(events->stalled));
}

bool vmpl_events_are_backed_up(const struct vmpl_events *events)
{
	return data_race(kfifo_len(&events->queue)) >= BACKLOG && !supervisor_is_away(events);
}

u32 vmpl_events_mode(const struct vmpl_events *events)
{
	u64 until = READ_ONCE(events->inspected_until);
	bool may_wait;

	if (events->trace)
		return VMPL_MODE_TRACE | VMPL_MODE_INSPECT;
	may_wait = !until || until < ktime_get_coarse_ns() + INSPECTION_BURST * INSPECTION_COST;
	if (events->inspect)
		return may_wait ? VMPL_MODE_INSPECT : 0;
	return VMPL_MODE_TALLY | (may_wait ? VMPL_MODE_INSPECT_SOCKET : 0);
}

/* Counts one wait against the rate limit. */
void vmpl_events_charge(struct vmpl_events *events)
{
	lockdep_assert_irqs_disabled();
	guard(spinlock)(&events->lock);
	events->charged_at = ktime_get_coarse_ns();
	WRITE_ONCE(events->inspected_until,
		   max(events->inspected_until, events->charged_at) + INSPECTION_COST);
}

void vmpl_events_record(struct vmpl_events *events, struct vmpl_event *event, bool wait)
{
	unsigned int kept_for_kill = event->action != VMPL_ACTION_KILL;

	lockdep_assert_irqs_disabled();
	event->tid = task_pid_nr_ns(current, events->supervisor_ns);
	event->count = max(event->count, 1);
	event->flags = wait ? VMPL_EVENT_WAITING : 0;
	if (wait)
		set_bit(VMPL_MARK_WAITING, vmpl_mark(current));

	scoped_guard(spinlock, &events->lock) {
		if (kfifo_avail(&events->queue) > kept_for_kill)
			events->queued += kfifo_put(&events->queue, *event);
		else
			events->dropped += event->count;
	}
	wake_up_interruptible(events->wakeup);
}

/*
 * Leaves the events to a supervisor that is away, unless it has read them and may still be looking
 * at the task. It must not take memory that has changed since for the call's.
 */
static bool abandon(struct vmpl_events *events, u64 last)
{
	if (!supervisor_is_away(events))
		return false;
	guard(spinlock_irq)(&events->lock);
	if (taken(events) >= last && !events->stalled)
		return false;
	events->abandoned = max(events->abandoned, last);
	return true;
}

/* Of signals, only a fatal one ends the wait, so that the program sees no EINTR. */
void vmpl_events_wait(struct vmpl_events *events)
{
	u64 ours = READ_ONCE(events->queued), start = ktime_get_coarse_ns();
	u64 released = READ_ONCE(events->released);
	unsigned int checks = 0;

	might_sleep();
	clear_bit(VMPL_MARK_WAITING, vmpl_mark(current));
	while (!abandon(events, ours) &&
	       !wait_event_killable_timeout(events->releases, READ_ONCE(events->released) >= ours,
					    STOP_CHECK_INTERVAL)) {
		guard(spinlock_irq)(&events->lock);
		checks = released == events->released ? checks + 1 : 0;
		released = events->released;
		if (checks >= STALL_CHECKS)
			WRITE_ONCE(events->stalled, true);
	}

	/*
	 * The time since the event earns nothing, or a slow supervisor would be waited for every time.
	 * It may have taken this CPU before the task got here.
	 */
	guard(spinlock_irq)(&events->lock);
	start = events->charged_at ?: start;
	events->charged_at = 0;
	if (events->inspected_until > start)
		WRITE_ONCE(events->inspected_until,
			   events->inspected_until + ktime_get_coarse_ns() - start);
}

bool vmpl_events_take(struct vmpl_events *events, struct vmpl_event *event)
{
	guard(spinlock_irq)(&events->lock);
	if (!kfifo_get(&events->queue, event))
		return false;
	if (taken(events) <= events->abandoned)
		event->flags &= ~VMPL_EVENT_WAITING;
	return true;
}

void vmpl_events_release(struct vmpl_events *events)
{
	scoped_guard(spinlock_irq, &events->lock) {
		WRITE_ONCE(events->released, taken(events));
		WRITE_ONCE(events->stalled, false);
	}
	wake_up_all(&events->releases);
}
