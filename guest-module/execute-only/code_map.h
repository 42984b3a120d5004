/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_PLAN_H
#define VMPL_PLAN_H

#include <linux/fs.h>
#include <linux/hashtable.h>
#include <linux/kref.h>

#include "abi.h"

/* Which pages of one version of one file stay readable. Never changes once it is answered. */
struct vmpl_plan {
	struct kref users;
	struct list_head link;
	struct hlist_node by_version;
	u32 id;
	struct vmpl_file_version {
		u64 device, inode, size, changed_seconds, changed_nanoseconds;
	} version;

	enum { PLAN_QUEUED, PLAN_TAKEN, PLAN_ANSWERED } state;
	/* Held while queued. */
	struct path path;
	u8 *readable;
	u32 pages;

	/* The file system's own, for the readable pages. */
	const struct vm_operations_struct *file_ops;
};

/* The plans of one sandbox. */
struct vmpl_plans {
	struct mutex lock;
	DECLARE_HASHTABLE(by_version, 7);
	/* In the order of the queries, and of the last use. */
	struct list_head unanswered, answered;
	unsigned int count, queued;
	u32 last_id;
	/* Woken for each query and each answer. */
	wait_queue_head_t *changed;
};

/* These may sleep. */
void vmpl_plans_init(struct vmpl_plans *plans, wait_queue_head_t *changed);
void vmpl_plans_free(struct vmpl_plans *plans);
struct vmpl_plan *vmpl_plan_for(struct vmpl_plans *plans, struct file *file);
int vmpl_plan_wait(struct vmpl_plans *plans, struct vmpl_plan *plan);
void vmpl_plan_put(struct vmpl_plan *plan);
int vmpl_plans_take_query(struct vmpl_plans *plans, struct vmpl_query __user *argument);
int vmpl_plans_answer(struct vmpl_plans *plans, const struct vmpl_answer *answer);

static inline bool vmpl_plan_is_answered(const struct vmpl_plan *plan)
{
	return smp_load_acquire(&plan->state) == PLAN_ANSWERED;
}

static inline bool vmpl_plan_protects(const struct vmpl_plan *plan, pgoff_t page)
{
	return page >= plan->pages || !(plan->readable[page / 8] & BIT(page % 8));
}

#endif
