/* SPDX-License-Identifier: GPL-2.0 */
/*
 * All that we keep for a task is in bits of its syscall_work that Linux does not use. Fork copies
 * them and exec keeps them, so confinement is inherited with no hook and no allocation that could
 * fail. Nothing ever clears a sandbox's id.
 */
#ifndef VMPL_MARK_H
#define VMPL_MARK_H

#include <linux/sched.h>

/* The last syscall has left pages that the task will soon fault on. */
#define VMPL_MARK_MAP_AHEAD 26
/* The proxy returned an impossible state for the task, which must not run again. */
#define VMPL_MARK_STATE_LOST 27
/* The access checks apply even before the task is confined. */
#define VMPL_MARK_CHECKED 28
/* The task has an event that the supervisor has not released. */
#define VMPL_MARK_WAITING 29
/* The last syscall may have mapped code that is still to be protected or probed. */
#define VMPL_MARK_NEW_CODE 30
/* The task is confined once it has exec'd. */
#define VMPL_MARK_ON_EXEC 31
#define VMPL_MARK_SANDBOX_SHIFT 32
#define VMPL_MARK_MASK GENMASK(63, VMPL_MARK_MAP_AHEAD)

static inline unsigned long *vmpl_mark(struct task_struct *task)
{
	return &task_thread_info(task)->syscall_work;
}

/* Zero for a task that is in no sandbox. */
static inline u32 vmpl_sandbox_id(struct task_struct *task)
{
	return READ_ONCE(*vmpl_mark(task)) >> VMPL_MARK_SANDBOX_SHIFT;
}

/* The same, but also zero for a task that has yet to exec its way in. */
static inline u32 vmpl_confining_id(struct task_struct *task)
{
	return test_bit(VMPL_MARK_ON_EXEC, vmpl_mark(task)) ? 0 : vmpl_sandbox_id(task);
}

#endif
