// SPDX-License-Identifier: GPL-2.0
/*
 * Counts a sandbox's processor time and the bytes that it writes to files, and ends it at a limit.
 *
 * That is done here because the program can stop its supervisor, and because a cgroup, which not
 * every user has, counts nothing that is written to a share or to memory.
 */

#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "sandbox/sandbox.h"
#include "task/mark.h"

/* How often the time is checked at most, and so about how far each processor can overrun it. */
#define CHECK_NS (10 * NSEC_PER_MSEC)

/* Needs RCU, or interrupts off. */
void vmpl_usage_charge(u32 id, u64 ns)
{
	struct vmpl_sandbox *sandbox = id ? vmpl_sandbox_find(id) : NULL;

	if (sandbox)
		atomic64_add(ns, &sandbox->usage->cpu_ns);
}

/* The scheduler is charging @task, and holds the lock of its run queue. */
static void on_runtime(void *unused, struct task_struct *task, u64 ns)
{
	vmpl_usage_charge(vmpl_sandbox_id(task), ns);
}

static void enforce(struct work_struct *work)
{
	struct vmpl_usage *usage = container_of(work, struct vmpl_usage, enforcer.work);
	u64 used = atomic64_read(&usage->cpu_ns);

	if (usage->cpu_limit && used >= usage->cpu_limit)
		cmpxchg(&usage->reached, 0, VMPL_STATUS_OVER_CPU);
	if (READ_ONCE(usage->reached)) {
		vmpl_sandbox_close(usage->sandbox);
	} else if (usage->cpu_limit) {
		/* All processors together cannot use the rest sooner. */
		u64 wait = max((usage->cpu_limit - used) / num_possible_cpus(), CHECK_NS);

		queue_delayed_work(system_highpri_wq, &usage->enforcer,
				   nsecs_to_jiffies(min(wait, NSEC_PER_SEC)));
	}
}

/* The current task is about to write so much to @inode, or in it if it is a directory. */
int vmpl_usage_write(struct vmpl_usage *usage, const struct inode *inode, u64 bytes)
{
	/* A pipe, a socket or a memfd. */
	if (!usage->disk_limit || inode->i_sb->s_flags & SB_NOUSER)
		return 0;
	/* The count cannot wrap: no task adds more than this, and none adds again once it is over. */
	if (bytes <= usage->disk_limit && !READ_ONCE(usage->reached) &&
	    (u64)atomic64_add_return(bytes, &usage->written) <= usage->disk_limit)
		return 0;
	cmpxchg(&usage->reached, 0, VMPL_STATUS_OVER_DISK);
	mod_delayed_work(system_highpri_wq, &usage->enforcer, 0);
	send_sig(SIGKILL, current, 1);
	return -EDQUOT;
}

struct vmpl_usage *vmpl_usage_create(struct vmpl_sandbox *sandbox, const struct vmpl_create *request)
{
	struct vmpl_usage *usage = kzalloc(sizeof(*usage), GFP_KERNEL_ACCOUNT);

	if (!usage)
		return NULL;
	usage->sandbox = sandbox;
	usage->cpu_limit = request->cpu_limit_ns;
	usage->disk_limit = request->disk_limit;
	INIT_DELAYED_WORK(&usage->enforcer, enforce);
	return usage;
}

/* The sandbox has its id. */
void vmpl_usage_start(struct vmpl_usage *usage)
{
	if (usage->cpu_limit)
		queue_delayed_work(system_highpri_wq, &usage->enforcer, 0);
}

void vmpl_usage_stop(struct vmpl_usage *usage)
{
	disable_delayed_work_sync(&usage->enforcer);
}

const struct vmpl_tracepoint vmpl_usage_tracepoints[] = {
	{ "sched_stat_runtime", on_runtime },
	{}
};
