// SPDX-License-Identifier: GPL-2.0
/* Asks the supervisor which code pages of a file hold data, so that no ELF is parsed in here. */

#include <linux/file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "plan.h"

/* Beyond this, the supervisor is asked again about the files that were not used for longest. */
#define REMEMBERED_PLANS 1024

void vmpl_plans_init(struct vmpl_plans *plans, wait_queue_head_t *changed)
{
	mutex_init(&plans->lock);
	hash_init(plans->by_version);
	INIT_LIST_HEAD(&plans->unanswered);
	INIT_LIST_HEAD(&plans->answered);
	plans->changed = changed;
}

static void free_plan(struct kref *users)
{
	struct vmpl_plan *plan = container_of(users, struct vmpl_plan, users);

	if (plan->state == PLAN_QUEUED)
		path_put(&plan->path);
	kvfree(plan->readable);
	kfree(plan);
}

void vmpl_plan_put(struct vmpl_plan *plan)
{
	kref_put(&plan->users, free_plan);
}

void vmpl_plans_free(struct vmpl_plans *plans)
{
	struct vmpl_plan *plan, *next;

	list_splice(&plans->unanswered, &plans->answered);
	list_for_each_entry_safe(plan, next, &plans->answered, link)
		vmpl_plan_put(plan);
}

static struct vmpl_file_version version_of(const struct inode *inode)
{
	return (struct vmpl_file_version){
		inode->i_sb->s_dev, inode->i_ino, i_size_read(inode),
		inode_get_ctime_sec(inode), inode_get_ctime_nsec(inode),
	};
}

static bool forget_oldest(struct vmpl_plans *plans)
{
	struct vmpl_plan *plan = list_first_entry_or_null(&plans->answered, struct vmpl_plan, link);

	if (!plan)
		return false;
	list_del(&plan->link);
	hash_del(&plan->by_version);
	plans->count--;
	vmpl_plan_put(plan);
	return true;
}

/* Returns a reference to the plan for @file, and queues a query if there was none. */
struct vmpl_plan *vmpl_plan_for(struct vmpl_plans *plans, struct file *file)
{
	struct vmpl_file_version version = version_of(file_inode(file));
	struct vmpl_plan *plan;

	guard(mutex)(&plans->lock);
	hash_for_each_possible(plans->by_version, plan, by_version, version.inode) {
		if (!memcmp(&plan->version, &version, sizeof(version))) {
			if (plan->state == PLAN_ANSWERED)
				list_move_tail(&plan->link, &plans->answered);
			kref_get(&plan->users);
			return plan;
		}
	}

	if (plans->last_id == U32_MAX || (plans->count == REMEMBERED_PLANS && !forget_oldest(plans)))
		return ERR_PTR(-ENFILE);
	plan = kzalloc(sizeof(*plan), GFP_KERNEL_ACCOUNT);
	if (!plan)
		return ERR_PTR(-ENOMEM);
	plan->id = ++plans->last_id;
	plan->version = version;
	plan->state = PLAN_QUEUED;
	plan->path = *file_user_path(file);
	path_get(&plan->path);
	/* One for the list and one for the caller. */
	kref_init(&plan->users);
	kref_get(&plan->users);

	list_add_tail(&plan->link, &plans->unanswered);
	hash_add(plans->by_version, &plan->by_version, version.inode);
	plans->count++;
	WRITE_ONCE(plans->queued, plans->queued + 1);
	wake_up_interruptible(plans->changed);
	return plan;
}

/* If the supervisor dies instead of answering, SIGKILL ends the wait. */
int vmpl_plan_wait(struct vmpl_plans *plans, struct vmpl_plan *plan)
{
	return wait_event_interruptible(*plans->changed, vmpl_plan_is_answered(plan)) ? -EINTR : 0;
}

/* Moves the path of the oldest queued plan to @path, and returns its id, or zero. */
static u32 dequeue(struct vmpl_plans *plans, struct path *path, struct vmpl_file_version *version)
{
	struct vmpl_plan *plan;

	guard(mutex)(&plans->lock);
	list_for_each_entry(plan, &plans->unanswered, link) {
		if (plan->state == PLAN_QUEUED) {
			plan->state = PLAN_TAKEN;
			WRITE_ONCE(plans->queued, plans->queued - 1);
			*path = plan->path;
			*version = plan->version;
			return plan->id;
		}
	}
	return 0;
}

/* With the supervisor's own rights: it must not get to read a program that it may only run. */
static struct file *open_for_supervisor(const struct path *path,
					const struct vmpl_file_version *version)
{
	const struct inode *inode = d_real_inode(path->dentry);
	int err = path_permission(path, MAY_READ);

	/* In an overlay, the path may by now lead to a copy that the program has changed. */
	if (inode->i_sb->s_dev != version->device || inode->i_ino != version->inode)
		return ERR_PTR(-ESTALE);
	return err ? ERR_PTR(err) :
		     dentry_open(path, O_RDONLY | O_LARGEFILE | O_NONBLOCK, current_cred());
}

int vmpl_plans_take_query(struct vmpl_plans *plans, struct vmpl_query __user *argument)
{
	struct file *file __free(fput) = NULL;
	struct vmpl_file_version version;
	struct vmpl_query query;
	struct path path;
	CLASS(get_unused_fd, fd)(O_CLOEXEC);

	if (fd < 0)
		return fd;
	query.file = dequeue(plans, &path, &version);
	if (!query.file)
		return -EAGAIN;
	file = open_for_supervisor(&path, &version);
	path_put(&path);

	query.fd = IS_ERR(file) ? VMPL_NO_FD : fd;
	if (copy_to_user(argument, &query, sizeof(query)))
		return -EFAULT;
	if (!IS_ERR(file))
		fd_install(take_fd(fd), no_free_ptr(file));
	return 0;
}

int vmpl_plans_answer(struct vmpl_plans *plans, const struct vmpl_answer *answer)
{
	size_t size = DIV_ROUND_UP((size_t)answer->pages, 8);
	u8 *readable __free(kvfree) = NULL;
	struct vmpl_plan *plan;

	if (answer->pages > VMPL_MAX_ANSWER_PAGES)
		return -EINVAL;
	readable = kvmalloc(size, GFP_KERNEL_ACCOUNT);
	if (!readable)
		return -ENOMEM;
	if (copy_from_user(readable, u64_to_user_ptr(answer->readable), size))
		return -EFAULT;

	guard(mutex)(&plans->lock);
	list_for_each_entry(plan, &plans->unanswered, link) {
		if (plan->id == answer->file && plan->state == PLAN_TAKEN) {
			plan->readable = no_free_ptr(readable);
			plan->pages = answer->pages;
			list_move_tail(&plan->link, &plans->answered);
			smp_store_release(&plan->state, PLAN_ANSWERED);
			wake_up_interruptible(plans->changed);
			return 0;
		}
	}
	return -ENOENT;
}
