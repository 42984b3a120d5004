// SPDX-License-Identifier: GPL-2.0
/*
 * Keeps a confined task from ever running in user mode at VMPL1, where it could reach all of
 * Linux's syscalls and read its own code.
 *
 * The module plays the CPU. Whenever Linux is about to return such a task to user mode, it returns
 * here instead. We run the task in its level, and enter Linux where the hardware would have: at
 * LSTAR or at an IDT gate, with a user-mode frame. Signals, clone, exec and ptrace need no code of
 * ours, since Linux cannot tell the difference.
 */

#include <linux/user-return-notifier.h>
#include <asm/debugreg.h>
#include <asm/desc.h>
#include <asm/msr.h>
#include <asm/trapnr.h>

#include "task/divert.h"
#include "task/mark.h"
#include "task/run.h"

#define VECTORS_WITH_ERROR_CODE \
	(BIT(X86_TRAP_NP) | BIT(X86_TRAP_SS) | BIT(X86_TRAP_GP) | BIT(X86_TRAP_PF) | BIT(X86_TRAP_AC))

static unsigned long syscall_entry __ro_after_init;
static unsigned long exception_entry[NUM_EXCEPTION_VECTORS] __ro_after_init;

static DEFINE_PER_CPU(unsigned short, task_cs);

const gate_desc *vmpl_linux_gate(unsigned int vector)
{
	struct desc_ptr idt;

	store_idt(&idt);
	return (const gate_desc *)idt.address + vector;
}

void __init vmpl_divert_init(void)
{
	syscall_entry = native_read_msr(MSR_LSTAR);
	for (unsigned int vector = 0; vector < NUM_EXCEPTION_VECTORS; vector++)
		exception_entry[vector] = gate_offset(vmpl_linux_gate(vector));
}

/* Runs with interrupts off, after all of Linux's exit work. */
static void notrace on_user_return(struct user_return_notifier *notifier)
{
	struct pt_regs *regs = current_pt_regs();

	if (likely(!vmpl_sandbox_id(current)))
		return;
	if (unlikely(test_bit(VMPL_MARK_ON_EXEC, vmpl_mark(current)))) {
		if (current->flags & PF_FORKNOEXEC)
			return;
		clear_bit(VMPL_MARK_ON_EXEC, vmpl_mark(current));
	}

	*vmpl_return_slot() = (unsigned long)vmpl_resume;
	/* Should Linux ever get past the slot, this null selector makes its IRET fault. */
	this_cpu_write(task_cs, regs->cs);
	regs->cs = USER_RPL;
}

static DEFINE_PER_CPU(struct user_return_notifier, user_return);

void vmpl_divert_start_cpu(void)
{
	struct user_return_notifier *notifier = this_cpu_ptr(&user_return);

	/* A CPU that comes back online: registering again sets the flag that Linux looks for. */
	vmpl_divert_stop_cpu();
	notifier->on_user_return = on_user_return;
	user_return_notifier_register(notifier);
}

void vmpl_divert_stop_cpu(void)
{
	struct user_return_notifier *notifier = this_cpu_ptr(&user_return);

	lockdep_assert_irqs_disabled();
	if (notifier->on_user_return)
		user_return_notifier_unregister(notifier);
	notifier->on_user_return = NULL;
}

static void enter_syscall(struct pt_regs *regs, struct vmpl_reentry *reentry)
{
	regs->cx = regs->ip;
	regs->r11 = regs->flags;
	reentry->ip = syscall_entry;
	reentry->sp = regs->sp;
}

/* The end of pt_regs is the very frame that the CPU would push, and in the place Linux moves it to. */
static void enter_exception(struct pt_regs *regs, struct vmpl_reentry *reentry,
			    const struct vmpl_trap *trap)
{
	if (trap->vector == X86_TRAP_PF)
		native_write_cr2(trap->address);
	if (trap->vector == X86_TRAP_DB)
		native_set_debugreg(6, trap->address);

	reentry->ip = exception_entry[trap->vector];
	reentry->sp = (unsigned long)&regs->ip;
	if (BIT(trap->vector) & VECTORS_WITH_ERROR_CODE) {
		regs->orig_ax = trap->error_code;
		reentry->sp = (unsigned long)&regs->orig_ax;
	}
}

void notrace vmpl_diverted(struct pt_regs *regs, struct vmpl_reentry *reentry)
{
	struct vmpl_trap trap;

	/* Linux has told lockdep that interrupts are on, as they would be in user mode. */
	trace_hardirqs_off();
	regs->cs = this_cpu_read(task_cs);
	trap = vmpl_run_task(regs);

	reentry->cs = __KERNEL_CS;
	reentry->ss = __KERNEL_DS;
	reentry->flags = X86_EFLAGS_FIXED;
	if (trap.vector == VMPL_SYSCALL_VECTOR)
		enter_syscall(regs, reentry);
	else
		enter_exception(regs, reentry, &trap);
}
