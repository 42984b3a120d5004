// SPDX-License-Identifier: GPL-2.0
/* What the proxy cannot see: results and signals. We listen only while a supervisor wants them. */

#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/tracepoint.h>
#include <linux/uaccess.h>

#include "mark.h"
#include "sandbox.h"
#include "trace.h"

static DEFINE_MUTEX(traces_lock);
/* The sandboxes that need the hooks, and those of them that want every result. */
static unsigned int listeners, traced;

struct search {
	const char *name;
	struct tracepoint *found;
};

static void consider(struct tracepoint *candidate, void *data)
{
	struct search *search = data;

	if (!strcmp(candidate->name, search->name))
		search->found = candidate;
}

struct tracepoint *vmpl_find_tracepoint(const char *name)
{
	struct search search = { name };

	for_each_kernel_tracepoint(consider, &search);
	return search.found;
}

static bool is_watched(const struct vmpl_failures *watched, const struct vmpl_event *event)
{
	u64 errno = -event->result;

	return event->action == VMPL_ACTION_RETURN && errno < BITS_PER_TYPE(watched->errnos) &&
	       READ_ONCE(watched->errnos) & BIT(errno) && event->number < BITS_PER_TYPE(watched->calls) &&
	       test_bit(event->number, (const unsigned long *)watched->calls);
}

void vmpl_trace(struct vmpl_event *event)
{
	struct vmpl_sandbox *sandbox;

	if (!vmpl_confining_id(current))
		return;
	guard(irqsave)();
	sandbox = vmpl_sandbox_find(vmpl_sandbox_id(current));
	if (sandbox && (sandbox->events.trace || is_watched(&sandbox->events.watched, event))) {
		event->ip = task_pt_regs(current)->ip;
		vmpl_events_record(&sandbox->events, event, true);
	}
}

static void on_return(struct pt_regs *regs, long result)
{
	vmpl_trace(&(struct vmpl_event){
		.action = VMPL_ACTION_RETURN,
		.number = regs->orig_ax,
		.args = { regs->di, regs->si, regs->dx, regs->r10, regs->r8, regs->r9 },
		.result = result,
	});
}

/* Runs after every syscall of the guest, so one that succeeds must cost next to nothing. */
static void on_sys_exit(void *unused, struct pt_regs *regs, long result)
{
	if (unlikely(IS_ERR_VALUE(result) || READ_ONCE(traced)))
		on_return(regs, result);
}

static void on_signal(void *unused, int signal, struct kernel_siginfo *info,
		      struct k_sigaction *action)
{
	bool has_info = info > SEND_SIG_PRIV;

	vmpl_trace(&(struct vmpl_event){
		.action = VMPL_ACTION_SIGNAL,
		.number = signal,
		.args = { has_info ? info->si_code : SI_KERNEL, has_info ? (u64)info->si_addr : 0,
			  (u64)action->sa.sa_handler },
	});
}

static const struct {
	const char *name;
	void *handler;
} hooks[] = {
	{ "sys_exit", on_sys_exit },
	{ "signal_deliver", on_signal },
};

static void unhook(unsigned int count)
{
	while (count--)
		tracepoint_probe_unregister(vmpl_find_tracepoint(hooks[count].name),
					    hooks[count].handler, NULL);
}

static int add_listener(void)
{
	lockdep_assert_held(&traces_lock);
	for (unsigned int i = 0; !listeners && i < ARRAY_SIZE(hooks); i++) {
		struct tracepoint *point = vmpl_find_tracepoint(hooks[i].name);
		int err = point ? tracepoint_probe_register(point, hooks[i].handler, NULL) : -ENOENT;

		if (err) {
			unhook(i);
			return err;
		}
	}
	listeners++;
	return 0;
}

static bool listens(const struct vmpl_events *events)
{
	return events->trace || events->watched.errnos;
}

int vmpl_trace_start(const struct vmpl_events *events)
{
	int err;

	guard(mutex)(&traces_lock);
	err = events->trace ? add_listener() : 0;
	if (!err)
		WRITE_ONCE(traced, traced + events->trace);
	return err;
}

int vmpl_trace_watch(struct vmpl_events *events, const struct vmpl_failures __user *argument)
{
	struct vmpl_failures more, *watched = &events->watched;
	int err;

	if (copy_from_user(&more, argument, sizeof(more)))
		return -EFAULT;
	if (!more.errnos)
		return -EINVAL;

	guard(mutex)(&traces_lock);
	err = listens(events) ? 0 : add_listener();
	if (err)
		return err;
	for (unsigned int i = 0; i < ARRAY_SIZE(more.calls); i++)
		WRITE_ONCE(watched->calls[i], watched->calls[i] | more.calls[i]);
	WRITE_ONCE(watched->errnos, watched->errnos | more.errnos);
	return 0;
}

void vmpl_trace_stop(const struct vmpl_events *events)
{
	guard(mutex)(&traces_lock);
	WRITE_ONCE(traced, traced - events->trace);
	if (listens(events) && !--listeners)
		unhook(ARRAY_SIZE(hooks));
}
