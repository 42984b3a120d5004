// SPDX-License-Identifier: GPL-2.0
/*
 * What the proxy cannot see: results and signals.
 *
 * They are only for the supervisor to show, so a mistake here misleads the user and frees no
 * program.
 */

#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/uaccess.h>

#include "observe/trace.h"
#include "sandbox/sandbox.h"
#include "task/mark.h"
#include "tracepoints.h"

static DEFINE_MUTEX(traces_lock);
/* The sandboxes that want every result and every signal. */
static unsigned int traced;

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

void vmpl_trace_return(const struct pt_regs *regs, long result)
{
	/* A call that succeeds must cost next to nothing. */
	if (likely(!IS_ERR_VALUE(result) && !READ_ONCE(traced)))
		return;
	vmpl_trace(&(struct vmpl_event){
		.action = VMPL_ACTION_RETURN,
		.number = regs->orig_ax,
		.args = { regs->di, regs->si, regs->dx, regs->r10, regs->r8, regs->r9 },
		.result = result,
	});
}

/* Linux holds the siglock. */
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

static const struct vmpl_tracepoint signals[] = {
	{ "signal_deliver", on_signal },
	{}
};

int vmpl_trace_start(const struct vmpl_events *events)
{
	int err = 0;

	if (!events->trace)
		return 0;
	guard(mutex)(&traces_lock);
	if (!traced)
		err = vmpl_tracepoints_attach(signals);
	if (!err)
		WRITE_ONCE(traced, traced + 1);
	return err;
}

int vmpl_trace_watch(struct vmpl_events *events, const struct vmpl_failures __user *argument)
{
	struct vmpl_failures more, *watched = &events->watched;

	if (copy_from_user(&more, argument, sizeof(more)))
		return -EFAULT;
	if (!more.errnos)
		return -EINVAL;

	guard(mutex)(&traces_lock);
	for (unsigned int i = 0; i < ARRAY_SIZE(more.calls); i++)
		WRITE_ONCE(watched->calls[i], watched->calls[i] | more.calls[i]);
	WRITE_ONCE(watched->errnos, watched->errnos | more.errnos);
	return 0;
}

void vmpl_trace_stop(const struct vmpl_events *events)
{
	guard(mutex)(&traces_lock);
	if (!events->trace || WARN_ON_ONCE(!traced))
		return;
	WRITE_ONCE(traced, traced - 1);
	if (!traced)
		vmpl_tracepoints_detach(signals);
}
