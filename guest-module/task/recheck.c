// SPDX-License-Identifier: GPL-2.0
/*
 * Linux runs exactly the syscall that the proxy judged.
 *
 * A tracer can rewrite a call after we have forwarded it, and a program may trace its own child. So
 * we look again at the sys_enter tracepoint, which comes after ptrace and seccomp, and have the
 * proxy judge any call that has changed. The same two hooks tell us when a task may have mapped new
 * code, and give the hints for mapping ahead.
 */

#include <linux/mman.h>
#include <asm/unistd.h>

#include "levels/proxy.h"
#include "memory/ahead.h"
#include "observe/trace.h"
#include "task/mark.h"
#include "task/recheck.h"

struct call {
	u64 sandbox, number, args[6];
};

/*
 * The call that this CPU forwarded last. A task that has slept since may find another's here, which
 * only costs it a second verdict.
 */
static DEFINE_PER_CPU(struct call, allowed);

static struct call call_in(const struct pt_regs *regs, u64 number)
{
	return (struct call){
		vmpl_sandbox_id(current), number,
		{ regs->di, regs->si, regs->dx, regs->r10, regs->r8, regs->r9 },
	};
}

/* @regs are as the SYSCALL instruction left them. */
void vmpl_recheck_expect(const struct pt_regs *regs)
{
	lockdep_assert_irqs_disabled();
	*this_cpu_ptr(&allowed) = call_in(regs, regs->ax);
}

static bool may_change_code(const struct vmpl_sandbox *sandbox, const struct call *call)
{
	bool probed = READ_ONCE(sandbox->probes.count);
	bool executable = (sandbox->execute_only || probed) && call->args[2] & PROT_EXEC;

	switch ((u32)call->number) {
	case __NR_mmap:
		return executable && !(call->args[3] & MAP_ANONYMOUS);
	case __NR_mprotect:
	case __NR_pkey_mprotect:
		return executable;
	case __NR_mremap:
		/* It may move another thread's new code out of the range that is searched for it. */
		return sandbox->execute_only || probed;
	case __NR_munmap:
		return probed;
	}
	return false;
}

/* clone3() has its flags in memory, and libc makes only threads and vforks with it. */
static bool is_fork(u32 number, u64 flags)
{
	return number == __NR_fork || (number == __NR_clone && !(flags & CLONE_VM));
}

static void note_fork(const struct call *call)
{
	struct vmpl_space *space;

	if (!is_fork(call->number, call->args[0]))
		return;
	space = vmpl_space_find(call->sandbox);
	if (space)
		WRITE_ONCE(space->forking, true);
}

static void on_sys_enter(void *unused, struct pt_regs *regs, long number)
{
	struct vmpl_sandbox *sandbox;
	struct call call;
	long refusal = 0;

	/* -1 is how a tracer asks for no call at all. */
	if (likely(!vmpl_confining_id(current)) || number == -1)
		return;

	guard(irqsave)();
	call = call_in(regs, regs->orig_ax);
	sandbox = vmpl_sandbox_find(call.sandbox);
	if (!sandbox)
		refusal = -ENOSYS;
	else if (memcmp(&call, this_cpu_ptr(&allowed), sizeof(call)))
		refusal = vmpl_proxy_judge(sandbox, regs);

	if (refusal) {
		regs->orig_ax = -1;
		regs->ax = refusal;
	} else if (may_change_code(sandbox, &call)) {
		set_bit(VMPL_MARK_NEW_CODE, vmpl_mark(current));
	} else {
		note_fork(&call);
	}
}

/* Notes where the new code is. A tracer gets to change the registers only after this. */
static void note_new_code(const struct pt_regs *regs, long result)
{
	struct vmpl_space *space = vmpl_space_find(vmpl_sandbox_id(current));
	u32 number = regs->orig_ax;

	if (!space)
		return;
	if ((number == __NR_mmap || number == __NR_mremap) && !IS_ERR_VALUE(result))
		vmpl_space_note_new_code(space, result, number == __NR_mmap ? regs->si : regs->dx);
	else
		/* Even a call that fails may have changed a part of its range. */
		vmpl_space_note_new_code(space, regs->di, regs->si);
}

static void note_new_memory(const struct pt_regs *regs, long result)
{
	struct vmpl_space *space;

	if (regs->orig_ax != __NR_mmap || !(regs->r10 & MAP_ANONYMOUS) || IS_ERR_VALUE(result))
		return;
	space = vmpl_space_find(vmpl_sandbox_id(current));
	if (space) {
		WRITE_ONCE(space->newest_start, result);
		WRITE_ONCE(space->newest_end, result + regs->si);
	}
}

/* A parent goes on to write its stack. A small file, or a library's data, is mapped to be used. */
static bool leaves_faults(const struct pt_regs *regs, long result)
{
	if (result <= 0)
		return false;
	if (regs->orig_ax != __NR_mmap)
		return is_fork(regs->orig_ax, regs->di);
	if (regs->si > VMPL_SMALL_MAPPING || regs->dx & PROT_EXEC)
		return false;
	if (regs->r10 & MAP_ANONYMOUS)
		return regs->r10 & MAP_FIXED;
	/* Only the loader passes this flag. Without MAP_FIXED, it reserves the place of a library. */
	if (regs->r10 & MAP_DENYWRITE)
		return regs->r10 & MAP_FIXED;
	/* Anyone else may yet make it code, and a page that we had copied would stay readable. */
	return !(regs->dx & PROT_WRITE);
}

static void on_sys_exit(void *unused, struct pt_regs *regs, long result)
{
	if (likely(!vmpl_sandbox_id(current)))
		return;
	if (test_bit(VMPL_MARK_NEW_CODE, vmpl_mark(current)))
		note_new_code(regs, result);
	else if (leaves_faults(regs, result))
		set_bit(VMPL_MARK_MAP_AHEAD, vmpl_mark(current));
	note_new_memory(regs, result);
	vmpl_trace_return(regs, result);
}

const struct vmpl_tracepoint vmpl_recheck_tracepoints[] = {
	{ "sys_enter", on_sys_enter },
	{ "sys_exit", on_sys_exit },
	{}
};
