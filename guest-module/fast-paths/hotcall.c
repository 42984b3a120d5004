// SPDX-License-Identifier: GPL-2.0
/*
 * The hotcall worker: a kernel thread, so the program has no thread that it did not make.
 *
 * It acts with a task's memory and credentials, so it may do that only while the task is in its
 * level and owns a slot. That rests on our private record of the owners and not on the ring, in
 * which a broken proxy can write anything at any time. Otherwise the worker could be made to act
 * for a task that has exited or has become another.
 */

#include <linux/kthread.h>
#include <linux/mm.h>
#include <linux/sched/clock.h>
#include <linux/sched/signal.h>
#include <linux/sched/stat.h>

#include "fast-paths/hotcall.h"

/* Waking costs more than a call saves, so it takes this many to wake the worker. */
#define MISSES_TO_WAKE 16
#define IDLE_NS (2 * NSEC_PER_MSEC)

/* Returns whether it served a call. */
static bool poll_slot(struct vmpl_hotcalls *hot, unsigned int number)
{
	struct vmpl_hot_slot *slot = &hot->ring->slots[number];
	struct vmpl_hot_owner *owner = &hot->owners[number];
	long result = VMPL_DECLINED;
	struct task_struct *caller;

	if (READ_ONCE(slot->state) != VMPL_HOT_POSTED)
		return false;
	caller = xchg(&owner->caller, NULL);
	if (!caller)
		return false;

	if (cmpxchg(&slot->state, VMPL_HOT_POSTED, VMPL_HOT_TAKEN) == VMPL_HOT_POSTED) {
		struct vmpl_hot_slot call = *slot;

		barrier();
		result = vmpl_hot_io(caller, &call);
		WRITE_ONCE(owner->result, result);
		WRITE_ONCE(slot->result, result);
		smp_store_release(&slot->state,
				  result == VMPL_DECLINED ? VMPL_HOT_DECLINED : VMPL_HOT_DONE);
	}
	scoped_guard(spinlock, &hot->kill_lock) {
		smp_store_release(&owner->caller, caller);
		if (signal_pending(current))
			flush_signals(current);
	}
	if (wq_has_sleeper(&hot->served))
		wake_up_all(&hot->served);
	return result != VMPL_DECLINED;
}

/* Lets any other task run first. Most soon sleep again, and waking the worker takes many calls. */
static bool has_cpu_to_itself(struct vmpl_hotcalls *hot)
{
	if (single_task_running() && !need_resched())
		return true;
	WRITE_ONCE(hot->ring->polling, false);
	yield();
	return single_task_running();
}

/* Until calls stop coming, or another task keeps wanting this CPU. */
static void poll_ring(struct vmpl_hotcalls *hot)
{
	u64 last_call = local_clock();

	while (has_cpu_to_itself(hot) && !kthread_should_stop() &&
	       local_clock() - last_call < IDLE_NS) {
		unsigned long in_use = READ_ONCE(hot->in_use);
		unsigned int number;

		if (!READ_ONCE(hot->ring->polling))
			WRITE_ONCE(hot->ring->polling, true);
		for_each_set_bit(number, &in_use, VMPL_HOT_SLOTS) {
			if (poll_slot(hot, number))
				last_call = local_clock();
		}
		/* A worker that is never idle must not hold up RCU. */
		cond_resched();
		cpu_relax();
	}
	WRITE_ONCE(hot->ring->polling, false);
}

static int work(void *data)
{
	allow_kernel_signal(SIGKILL);
	for (;;) {
		set_current_state(TASK_IDLE);
		if (kthread_should_stop())
			break;
		schedule();
		poll_ring(data);
	}
	__set_current_state(TASK_RUNNING);
	return 0;
}

/* Maps the ring at @offset in the window, from where the caller unmaps it. */
int vmpl_hotcalls_start(struct vmpl_hotcalls *hot, struct vmpl_level *level, unsigned long offset)
{
	struct task_struct *worker;
	int err;

	init_waitqueue_head(&hot->served);
	spin_lock_init(&hot->kill_lock);
	hot->ring_address = VMPL_WINDOW_BASE + offset;
	hot->ring = (void *)get_zeroed_page(GFP_KERNEL_ACCOUNT);
	if (!hot->ring)
		return -ENOMEM;
	err = vmpl_level_map_window(level, offset, virt_to_page(hot->ring),
				    VMPL_RIGHT_READ | VMPL_RIGHT_WRITE);
	if (err)
		return err;
	worker = kthread_run(work, hot, "vmpl-hotcalls");
	if (!IS_ERR(worker))
		hot->worker = worker;
	return PTR_ERR_OR_ZERO(worker);
}

/* The ring must be out of the window. */
void vmpl_hotcalls_free(struct vmpl_hotcalls *hot)
{
	might_sleep();
	WARN_ON_ONCE(hot->in_use);
	if (hot->worker)
		kthread_stop(hot->worker);
	free_page((unsigned long)hot->ring);
}

/* Returns the slot's number, or -1 if there is none. */
int vmpl_hotcalls_get_slot(struct vmpl_hotcalls *hot)
{
	lockdep_assert_irqs_disabled();
	for (unsigned int number = 0; hot->worker && number < VMPL_HOT_SLOTS; number++) {
		if (test_and_set_bit_lock(number, &hot->in_use))
			continue;
		WRITE_ONCE(hot->ring->slots[number].state, VMPL_HOT_IDLE);
		hot->owners[number].result = VMPL_DECLINED;
		smp_store_release(&hot->owners[number].caller, current);
		return number;
	}
	return -1;
}

/* Frees the slot, and gives the result of its last call. Fails while the worker is using it. */
bool vmpl_hotcalls_put_slot(struct vmpl_hotcalls *hot, unsigned int slot, long *result)
{
	if (!xchg(&hot->owners[slot].caller, NULL))
		return false;
	*result = hot->owners[slot].result;
	clear_bit_unlock(slot, &hot->in_use);
	return true;
}

/* As vmpl_hotcalls_put_slot(), but waits. The worker uses the task's memory, so even a kill must. */
long vmpl_hotcalls_wait(struct vmpl_hotcalls *hot, unsigned int slot)
{
	long result;

	might_sleep();
	if (wait_event_killable(hot->served, vmpl_hotcalls_put_slot(hot, slot, &result))) {
		scoped_guard(spinlock, &hot->kill_lock) {
			if (!READ_ONCE(hot->owners[slot].caller))
				send_sig(SIGKILL, hot->worker, 1);
		}
		wait_event(hot->served, vmpl_hotcalls_put_slot(hot, slot, &result));
	}
	return result;
}

/* The current task makes a call that the worker might have served. */
void vmpl_hotcalls_miss(struct vmpl_hotcalls *hot)
{
	if (!hot->worker || READ_ONCE(hot->ring->polling) || num_online_cpus() == 1)
		return;
	if (data_race(++hot->missed) % MISSES_TO_WAKE == 0)
		wake_up_process(hot->worker);
}
