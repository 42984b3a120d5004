// SPDX-License-Identifier: GPL-2.0
/*
 * A sandbox: a compiled policy on a level, and the tasks that bear its id.
 *
 * It lasts only as long as its supervisor's descriptor, and no task outlives it. A task joins with
 * a ticket that cannot be guessed, and never while an unconfined thread shares its memory unasked,
 * since it could take that thread over.
 */

#include <linux/idr.h>
#include <linux/mm.h>
#include <linux/random.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "observe/trace.h"
#include "sandbox/sandbox.h"
#include "task/mark.h"

#define MAX_SANDBOXES 4096
#define CREATE_FLAGS \
	(VMPL_CREATE_EXECUTE_ONLY | VMPL_CREATE_INSPECT | VMPL_CREATE_TRACE | VMPL_CREATE_HOTCALLS)
#define ENTER_FLAGS (VMPL_ENTER_ON_EXEC | VMPL_ENTER_SHARED_MEMORY | VMPL_ENTER_CHECKED)

static DEFINE_XARRAY_ALLOC1(sandboxes);
static DEFINE_IDA(filter_slots);
static DEFINE_MUTEX(levels_lock);

/* The result stays valid while interrupts are off, or under rcu_read_lock(). */
struct vmpl_sandbox *vmpl_sandbox_find(u32 id)
{
	RCU_LOCKDEP_WARN(!rcu_read_lock_any_held(), "the sandbox could be freed");
	return xa_load(&sandboxes, id);
}

static unsigned long filter_offset(const struct vmpl_sandbox *sandbox)
{
	return (unsigned long)sandbox->filter_slot * VMPL_MAX_FILTER_SIZE;
}

u64 vmpl_sandbox_filter_address(const struct vmpl_sandbox *sandbox)
{
	return VMPL_WINDOW_BASE + filter_offset(sandbox);
}

static int load_filter(struct vmpl_sandbox *sandbox, const u8 __user *source)
{
	/* The pages of the CPUs have the place of slot 0. */
	sandbox->filter_slot = ida_alloc_range(&filter_slots, 1, MAX_SANDBOXES, GFP_KERNEL);
	if (sandbox->filter_slot < 0)
		return sandbox->filter_slot;
	sandbox->filter_pages = kcalloc(PFN_UP(sandbox->filter_size), sizeof(struct page *),
					GFP_KERNEL_ACCOUNT);
	if (!sandbox->filter_pages)
		return -ENOMEM;

	for (size_t at = 0; at < sandbox->filter_size; at += PAGE_SIZE) {
		struct page *page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO);
		int err;

		if (!page)
			return -ENOMEM;
		sandbox->filter_pages[PFN_DOWN(at)] = page;
		if (copy_from_user(page_address(page), source + at,
				   min(PAGE_SIZE, sandbox->filter_size - at)))
			return -EFAULT;
		err = vmpl_level_map_window(sandbox->level, filter_offset(sandbox) + at, page,
					    VMPL_RIGHT_READ);
		if (err)
			return err;
	}
	return 0;
}

static void free_sandbox(struct kref *users)
{
	struct vmpl_sandbox *sandbox = container_of(users, struct vmpl_sandbox, users);

	vmpl_code_maps_free(&sandbox->code_maps);
	vmpl_rules_free(&sandbox->rules);
	vmpl_probes_free(&sandbox->probes);
	vmpl_events_free(&sandbox->events);
	kfree(sandbox->usage);
	kvfree(sandbox);
}

void vmpl_sandbox_put(struct vmpl_sandbox *sandbox)
{
	might_sleep();
	kref_put(&sandbox->users, free_sandbox);
}

/* No proxy may be using the sandbox, and no task be able to find it. */
static void dismantle(struct vmpl_sandbox *sandbox)
{
	if (sandbox->filter_pages) {
		vmpl_shadow_unmap(&sandbox->level->window, filter_offset(sandbox),
				  filter_offset(sandbox) + VMPL_MAX_FILTER_SIZE);
		for (size_t i = 0; i < PFN_UP(sandbox->filter_size) && sandbox->filter_pages[i]; i++)
			__free_page(sandbox->filter_pages[i]);
		kfree(sandbox->filter_pages);
	}
	if (sandbox->filter_slot > 0)
		ida_free(&filter_slots, sandbox->filter_slot);
	atomic_dec(&sandbox->level->sandboxes);
	vmpl_trace_stop(&sandbox->events);
	vmpl_sandbox_put(sandbox);
}

/* Counts a sandbox on the level asked for or, for zero, on the first with the fewest. */
static struct vmpl_level *claim_level(u32 vmpl)
{
	struct vmpl_level *chosen = NULL;

	guard(mutex)(&levels_lock);
	for_each_level(level) {
		if (vmpl && vmpl != level->vmpl)
			continue;
		if (!chosen || atomic_read(&level->sandboxes) < atomic_read(&chosen->sandboxes))
			chosen = level;
	}
	atomic_inc(&chosen->sandboxes);
	return chosen;
}

/* Fills in the results in @request. */
struct vmpl_sandbox *vmpl_sandbox_create(struct vmpl_create *request)
{
	static u32 next_id;
	struct vmpl_sandbox *sandbox;
	int err;

	if (request->flags & ~CREATE_FLAGS || !request->filter_size ||
	    request->filter_size > VMPL_MAX_FILTER_SIZE || request->reserved ||
	    request->pool_pages > VMPL_MAX_POOL_PAGES ||
	    (request->level && request->level - VMPL_FIRST_LEVEL >= VMPL_LEVEL_COUNT))
		return ERR_PTR(-EINVAL);
	if (vmpl_has_enclaves && request->level == VMPL_FIRST_LEVEL)
		return ERR_PTR(-EADDRINUSE);

	sandbox = kvzalloc(sizeof(*sandbox), GFP_KERNEL_ACCOUNT);
	if (!sandbox)
		return ERR_PTR(-ENOMEM);
	kref_init(&sandbox->users);
	init_waitqueue_head(&sandbox->wakeup);
	vmpl_code_maps_init(&sandbox->code_maps, &sandbox->wakeup);
	vmpl_events_init(&sandbox->events, request->flags, &sandbox->wakeup);
	sandbox->usage = vmpl_usage_create(sandbox, request);
	err = sandbox->usage ? vmpl_trace_start(&sandbox->events) : -ENOMEM;
	if (err) {
		vmpl_sandbox_put(sandbox);
		return ERR_PTR(err);
	}

	sandbox->level = claim_level(request->level);
	sandbox->secret = get_random_u64();
	sandbox->execute_only = request->flags & VMPL_CREATE_EXECUTE_ONLY;
	sandbox->filter_size = request->filter_size;
	sandbox->hotcalls = request->flags & VMPL_CREATE_HOTCALLS;
	sandbox->pool_pages = request->pool_pages;

	err = load_filter(sandbox, u64_to_user_ptr(request->filter));
	/* Ids go round, so that a dying task of an old sandbox finds no new one under its id. */
	err = err ?: xa_alloc_cyclic(&sandboxes, &sandbox->id, sandbox, xa_limit_32b, &next_id,
				     GFP_KERNEL);
	if (err < 0) {
		dismantle(sandbox);
		return ERR_PTR(err);
	}

	vmpl_usage_start(sandbox->usage);
	request->ticket = (struct vmpl_ticket){ sandbox->id, sandbox->secret };
	request->level = sandbox->level->vmpl;
	if (!sandbox->execute_only)
		request->protection = VMPL_PROTECTION_OFF;
	else
		request->protection = vmpl_rmp_execute_only ? VMPL_PROTECTION_RMP :
							      VMPL_PROTECTION_KEYS;
	return sandbox;
}

/* A task that this misses dies on its next way to user mode, where it finds the sandbox gone. */
static void kill_tasks(const struct vmpl_sandbox *sandbox, const struct signal_struct *spared)
{
	struct task_struct *process, *thread;

	guard(rcu)();
	for_each_process_thread(process, thread) {
		if (vmpl_sandbox_id(thread) == sandbox->id && thread->signal != spared)
			send_sig(SIGKILL, thread, 1);
	}
}

/* Once this returns, no task of the sandbox runs again. It may be repeated. */
void vmpl_sandbox_close(struct vmpl_sandbox *sandbox)
{
	might_sleep();
	if (xa_cmpxchg(&sandboxes, sandbox->id, sandbox, NULL, 0) != sandbox)
		return;
	/* Waits for every proxy that is running one of its tasks, and for every entry under way. */
	synchronize_rcu_expedited();
	kill_tasks(sandbox, NULL);
}

void vmpl_sandbox_destroy(struct vmpl_sandbox *sandbox)
{
	/* It may be closing the sandbox right now, and then we must wait until it has. */
	vmpl_usage_stop(sandbox->usage);
	vmpl_sandbox_close(sandbox);
	dismantle(sandbox);
}

/* Ends the sandbox because of the current task, whose own process is left to die of SIGSYS. */
void vmpl_sandbox_end(struct vmpl_sandbox *sandbox)
{
	if (!cmpxchg(&sandbox->offender, NULL, current->signal))
		kill_tasks(sandbox, current->signal);
}

unsigned int vmpl_sandbox_count_tasks(const struct vmpl_sandbox *sandbox)
{
	struct task_struct *process, *thread;
	unsigned int count = 0;

	guard(rcu)();
	for_each_process_thread(process, thread)
		count += vmpl_sandbox_id(thread) == sandbox->id && !(thread->flags & PF_EXITING);
	return count;
}

static bool memory_is_shared_outside(u32 id)
{
	struct task_struct *process, *thread;

	lockdep_assert_in_rcu_read_lock();
	for_each_process_thread(process, thread) {
		if (thread != current && READ_ONCE(thread->mm) == current->mm &&
		    !(thread->flags & (PF_EXITING | PF_KTHREAD)) &&
		    vmpl_confining_id(thread) != id)
			return true;
	}
	return false;
}

int vmpl_sandbox_enter(const struct vmpl_enter *request)
{
	const u32 flags = request->flags;
	struct vmpl_sandbox *sandbox;
	unsigned long mark;

	if (flags & ~ENTER_FLAGS || request->reserved ||
	    (flags & VMPL_ENTER_CHECKED && !(flags & VMPL_ENTER_ON_EXEC)))
		return -EINVAL;

	guard(rcu)();
	sandbox = xa_load(&sandboxes, request->ticket.sandbox);
	if (!sandbox || sandbox->secret != request->ticket.secret || READ_ONCE(sandbox->offender))
		return -ESRCH;
	if (flags & VMPL_ENTER_SHARED_MEMORY && sandbox->execute_only)
		return -EINVAL;
	if (!flags && memory_is_shared_outside(sandbox->id))
		return -EBUSY;

	mark = (unsigned long)sandbox->id << VMPL_MARK_SANDBOX_SHIFT;
	if (flags & VMPL_ENTER_ON_EXEC) {
		/* Only a successful exec clears this flag. */
		current->flags |= PF_FORKNOEXEC;
		mark |= BIT(VMPL_MARK_ON_EXEC);
	}
	if (flags & VMPL_ENTER_CHECKED)
		mark |= BIT(VMPL_MARK_CHECKED);
	task_set_no_new_privs(current);
	set_mask_bits(vmpl_mark(current), VMPL_MARK_MASK, mark);
	return 0;
}
