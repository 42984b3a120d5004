// SPDX-License-Identifier: GPL-2.0
/*
 * Decides, for one entry to the level, which fast paths the proxy may use.
 *
 * Linux's syscall entry never sees a call that takes one. So none is offered while a seccomp
 * filter, a tracer or the audit system watches the task: it would be a way around them.
 */

#include <linux/cred.h>
#include <linux/seccomp.h>
#include <linux/smp.h>
#include <asm/unistd.h>

#include "fast-paths/offer.h"

#define WATCHERS									\
	(SYSCALL_WORK_SECCOMP | SYSCALL_WORK_SYSCALL_TRACE | SYSCALL_WORK_SYSCALL_EMU |	\
	 SYSCALL_WORK_SYSCALL_AUDIT | SYSCALL_WORK_SYSCALL_USER_DISPATCH)

/* A tracer has to stop the task before it sees any call, so none begins to watch unnoticed. */
static bool is_watched(const struct vmpl_sandbox *sandbox, const struct vmpl_space *space)
{
	return READ_ONCE(current_thread_info()->syscall_work) & WATCHERS || current->ptrace ||
	       sandbox->events.trace || READ_ONCE(space->filtered);
}

/* Fails while an id has no name in the task's namespace, since another task can give it one. */
static bool describe_ids(struct vmpl_ids *ids)
{
	const struct cred *cred = current_cred();

	ids->pid = task_tgid_vnr(current);
	ids->tid = task_pid_vnr(current);
	ids->uid = from_kuid(cred->user_ns, cred->uid);
	ids->euid = from_kuid(cred->user_ns, cred->euid);
	ids->gid = from_kgid(cred->user_ns, cred->gid);
	ids->egid = from_kgid(cred->user_ns, cred->egid);
	return max(max(ids->uid, ids->euid), max(ids->gid, ids->egid)) != U32_MAX;
}

struct vmpl_offer vmpl_offer_make(struct vmpl_sandbox *sandbox, struct vmpl_space *space,
				  struct vmpl_setting *setting)
{
	struct vmpl_offer offer = { .slot = -1 };
	struct vmpl_pool_range pool = {};

	lockdep_assert_irqs_disabled();
	if (!is_watched(sandbox, space)) {
		if (describe_ids(&setting->ids))
			setting->mode |= VMPL_MODE_ANSWER;
		vmpl_pool_offer(&space->pool, &space->shadow, &pool);
		/* The worker must not see memory that Linux has yet to catch up with. */
		if (pool.pages || !space->pool.range.top)
			offer.slot = vmpl_hotcalls_get_slot(&sandbox->hotcalls);
	}
	offer.pool = pool.pages;
	setting->pool = pool;
	setting->ring = offer.slot < 0 ? 0 : sandbox->hotcalls.ring_address;
	setting->ring_slot = offer.slot;
	return offer;
}

/* Afterwards @sandbox may be gone. */
static long put_slot(struct vmpl_sandbox *sandbox, unsigned int slot)
{
	long result;

	if (vmpl_hotcalls_put_slot(&sandbox->hotcalls, slot, &result))
		return result;
	kref_get(&sandbox->users);
	local_irq_enable();
	result = vmpl_hotcalls_wait(&sandbox->hotcalls, slot);
	vmpl_sandbox_put(sandbox);
	local_irq_disable();
	return result;
}

/*
 * Takes the offer back, and finishes a hotcall: @exit is then a yield or, if the worker has declined, a
 * syscall. It may sleep, and afterwards @sandbox may be gone.
 */
void vmpl_offer_end(struct vmpl_offer offer, struct vmpl_sandbox *sandbox,
		    struct vmpl_space *space, struct pt_regs *regs, struct vmpl_exit *exit)
{
	u32 number = exit->reason == VMPL_EXIT_SYSCALL ? regs->ax : U32_MAX;

	lockdep_assert_irqs_disabled();
	if (offer.pool)
		space->pool.range.top = min(exit->pool_top, space->pool.range.pages);
	if (number == __NR_munmap && sandbox->pool_pages)
		data_race(space->pool.unmappings++);

	if (offer.slot >= 0) {
		long result;

		if (number < BITS_PER_LONG && VMPL_HOT_CALLS & BIT(number))
			vmpl_hotcalls_miss(&sandbox->hotcalls);
		result = put_slot(sandbox, offer.slot);
		if (exit->reason == VMPL_EXIT_HOTCALL && result == VMPL_DECLINED) {
			exit->reason = VMPL_EXIT_SYSCALL;
		} else if (exit->reason == VMPL_EXIT_HOTCALL) {
			exit->reason = VMPL_EXIT_YIELD;
			regs->ax = result;
		}
	}

	/* The filter will bind threads that are in the level now. An IPI waits for them to leave. */
	if (number == __NR_seccomp && regs->si & SECCOMP_FILTER_FLAG_TSYNC) {
		WRITE_ONCE(space->filtered, true);
		local_irq_enable();
		kick_all_cpus_sync();
		local_irq_disable();
	}
}
