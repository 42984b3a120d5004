// SPDX-License-Identifier: GPL-2.0
/*
 * Handles an exception that a task took in its level, or turns it into one for Linux.
 *
 * The proxy names the vector, and may lie. Linux would believe a forged machine check or #VC, and
 * halt or act on it, so only the vectors that a program can cause are passed on.
 */

#include <linux/mm.h>
#include <linux/sched/signal.h>
#include <asm/debugreg.h>
#include <asm/svm.h>
#include <asm/trap_pf.h>
#include <asm/trapnr.h>

#include "execute-only/code.h"
#include "execute-only/unwinder.h"
#include "memory/prefault.h"
#include "task/cpuid.h"
#include "task/exception.h"

#define DR6_CAUSES (DR_TRAP_BITS | DR_STEP)

/* The last fault that this CPU gave to Linux. Mapping its page on the way back saves a second one. */
static DEFINE_PER_CPU(struct {
	const struct task_struct *task;
	unsigned long address;
	u32 error_code;
}, last_fault);

static void raise_sigbus(unsigned long address)
{
	/* Linux exports no call that both forces a signal and gives it an address. */
	if (sigismember(&current->blocked, SIGBUS) ||
	    current->sighand->action[SIGBUS - 1].sa.sa_handler <= SIG_IGN)
		force_sig(SIGBUS);
	else
		vmpl_send_fault(SIGBUS, BUS_ADRERR, address);
}

static bool is_protected_code(struct vmpl_space *space, unsigned long address)
{
	guard(raw_spinlock)(&space->shadow.grants->lock);
	return vmpl_shadow_entry(&space->shadow, address) & SHADOW_CODE;
}

static struct vmpl_trap handle_page_fault(struct vmpl_space *space, const struct vmpl_exit *exit)
{
	u32 access = X86_PF_USER | (exit->error_code & (X86_PF_WRITE | X86_PF_INSTR));
	enum vmpl_fill fill;

	/* For Linux, protected code is absent. It then asks code_fault(), which reports the read. */
	if (exit->error_code & X86_PF_PK && exit->address < TASK_SIZE_MAX &&
	    !is_protected_code(space, exit->address))
		return vmpl_trap(X86_TRAP_PF, access | X86_PF_PROT | X86_PF_PK, exit->address);

	fill = vmpl_fill(space, exit->address, access, (struct range){});
	if (fill == VMPL_FILL_ABSENT && access & X86_PF_INSTR && space->code_key)
		fill = with_interrupts(vmpl_code_fill(space, exit->address));
	else if (fill == VMPL_FILL_ABSENT && !(access & X86_PF_INSTR))
		fill = vmpl_prefault(space, exit->address, access);
	if (fill == VMPL_FILL_ABSENT && access == X86_PF_USER && space->code_key &&
	    vmpl_answer_unwinder(space, exit->address))
		return NO_TRAP;

	switch (fill) {
	case VMPL_FILL_RETRY:
		return NO_TRAP;
	case VMPL_FILL_NO_TABLE:
		return vmpl_after_set_up(with_interrupts(vmpl_shadow_add_spare(&space->shadow)));
	case VMPL_FILL_REFUSED:
		raise_sigbus(exit->address);
		return NO_TRAP;
	case VMPL_FILL_FORBIDDEN:
		access |= X86_PF_PROT;
		break;
	case VMPL_FILL_ABSENT:
		break;
	}
	this_cpu_write(last_fault.task, current);
	this_cpu_write(last_fault.address, exit->address);
	this_cpu_write(last_fault.error_code, access);
	return vmpl_trap(X86_TRAP_PF, access, exit->address);
}

void vmpl_map_last_fault(struct vmpl_space *space)
{
	lockdep_assert_irqs_disabled();
	if (this_cpu_read(last_fault.task) != current)
		return;
	this_cpu_write(last_fault.task, NULL);
	vmpl_fill(space, this_cpu_read(last_fault.address), this_cpu_read(last_fault.error_code),
		  (struct range){});
}

/* Without the flag, Linux would take it for a split lock. */
static struct vmpl_trap alignment_fault(const struct pt_regs *regs, const struct vmpl_exit *exit)
{
	if (!(regs->flags & X86_EFLAGS_AC))
		return vmpl_kill_for_bad_exit(exit);
	return vmpl_trap(X86_TRAP_AC, 0, 0);
}

/* Passes on only what a program can cause: no NMI, machine check, double fault or interrupt. */
struct vmpl_trap vmpl_handle_exception(struct vmpl_space *space, struct pt_regs *regs,
				       const struct vmpl_exit *exit)
{
	lockdep_assert_irqs_disabled();
	switch (exit->vector) {
	case X86_TRAP_PF:
		return handle_page_fault(space, exit);
	case X86_TRAP_DB:
		return vmpl_trap(X86_TRAP_DB, 0, DR6_RESERVED | (exit->address & DR6_CAUSES));
	case X86_TRAP_VC:
		if (exit->error_code == SVM_EXIT_CPUID)
			return vmpl_emulate_cpuid(space, regs);
		/* KVM always intercepts this one. */
		if (exit->error_code == SVM_EXIT_EXCP_BASE + X86_TRAP_AC)
			return alignment_fault(regs, exit);
		/* The program gets no hypercall, and nothing else that needs the host. */
		return vmpl_trap(X86_TRAP_UD, 0, 0);
	case X86_TRAP_AC:
		return alignment_fault(regs, exit);
	case X86_TRAP_DE:
	case X86_TRAP_BP:
	case X86_TRAP_OF:
	case X86_TRAP_UD:
	case X86_TRAP_NP:
	case X86_TRAP_SS:
	case X86_TRAP_GP:
	case X86_TRAP_MF:
	case X86_TRAP_XF:
		return vmpl_trap(exit->vector, (u16)exit->error_code, 0);
	}
	return vmpl_kill_for_bad_exit(exit);
}
