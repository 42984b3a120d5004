/* SPDX-License-Identifier: GPL-2.0 */
/* What a task has for Linux when it has left its level. */
#ifndef VMPL_TRAP_H
#define VMPL_TRAP_H

#include <linux/sched/signal.h>

#include "abi.h"

#define VMPL_SYSCALL_VECTOR 256
/* Linux's handler for this vector does nothing, so entering it only reruns the exit work. */
#define VMPL_IDLE_VECTOR 15

/* The event with which a task enters Linux. */
struct vmpl_trap {
	unsigned int vector;
	u32 error_code;
	/* CR2 or DR6. */
	unsigned long address;
};

static inline struct vmpl_trap vmpl_trap(unsigned int vector, u32 error_code, unsigned long address)
{
	return (struct vmpl_trap){ vector, error_code, address };
}

/* Nothing to tell Linux. If it has work of its own, it gets this as an empty exception. */
#define NO_TRAP vmpl_trap(VMPL_IDLE_VECTOR, 0, 0)

/* For work that may sleep. The task may be on another CPU afterwards, and its sandbox gone. */
#define with_interrupts(work) ({		\
	lockdep_assert_irqs_disabled();		\
	local_irq_enable();			\
	might_sleep();				\
	typeof(work) outcome = (work);		\
	local_irq_disable();			\
	outcome;				\
})

static inline void vmpl_send_fault(int signal, int code, unsigned long address)
{
	struct kernel_siginfo info;

	clear_siginfo(&info);
	info.si_signo = signal;
	info.si_code = code;
	info.si_addr = (void __user *)address;
	send_sig_info(signal, &info, current);
}

static inline struct vmpl_trap vmpl_kill_task(void)
{
	send_sig(SIGKILL, current, 1);
	return NO_TRAP;
}

static inline struct vmpl_trap vmpl_kill_for_bad_exit(const struct vmpl_exit *exit)
{
	pr_err_ratelimited("killing %s[%d]: the proxy returned nonsense (exit %u, vector %u)\n",
			   current->comm, task_pid_nr(current), exit->reason, exit->vector);
	return vmpl_kill_task();
}

/* A task that cannot be set up does not run. Lack of memory is the OOM killer's to settle. */
static inline struct vmpl_trap vmpl_after_set_up(int result)
{
	if (result >= 0 || result == -EINTR || result == -ENOMEM)
		return NO_TRAP;
	pr_err_ratelimited("killing %s[%d]: cannot confine its memory (%pe)\n", current->comm,
			   task_pid_nr(current), ERR_PTR(result));
	return vmpl_kill_task();
}

#endif
