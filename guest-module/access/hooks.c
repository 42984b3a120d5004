// SPDX-License-Identifier: GPL-2.0
/*
 * Asks checks.c before a confined task runs certain functions of Linux. Most are the entry points
 * of the security modules, which Linux calls once it has found the object of a syscall. A loadable
 * module cannot register there, so we attach with ftrace, as a live patch does.
 */

#include <linux/ftrace.h>
#include <linux/kprobes.h>
#include <linux/slab.h>

#include "access/checks.h"
#include "task/mark.h"

#if defined(CONFIG_LTO) || !defined(CONFIG_DYNAMIC_FTRACE_WITH_ARGS)
#error "the hooks need ftrace, and a kernel that inlines no function into another file"
#endif

/* Where each of vmpl_access_hooks calls ftrace. */
static unsigned long sites[VMPL_ACCESS_HOOKS] __ro_after_init;

/* Runs in place of the function. */
static long notrace refuse(long error)
{
	return error;
}

static int check(unsigned long site, const struct pt_regs *regs)
{
	void *const args[] = {
		(void *)regs->di, (void *)regs->si, (void *)regs->dx, (void *)regs->cx,
		(void *)regs->r8,
	};
	const struct vmpl_sandbox *sandbox;

	guard(rcu)();
	sandbox = vmpl_sandbox_find(vmpl_sandbox_id(current));
	/* Without one, the task is about to die in a call that it began earlier. */
	for (unsigned int i = 0; sandbox && i < ARRAY_SIZE(sites); i++) {
		if (sites[i] == site)
			return vmpl_access_hooks[i].check(sandbox, args);
	}
	return -EACCES;
}

static void notrace on_call(unsigned long site, unsigned long caller, struct ftrace_ops *ops,
			    struct ftrace_regs *saved)
{
	/* That is what they are on x86. The field's name differs between releases of 6.12. */
	struct pt_regs *regs = (struct pt_regs *)saved;
	long error;

	if (likely(!vmpl_confining_id(current) && !test_bit(VMPL_MARK_CHECKED, vmpl_mark(current))))
		return;
	error = check(site, regs);
	if (error) {
		regs->di = error;
		ftrace_regs_set_instruction_pointer(saved, (unsigned long)refuse);
	}
}

/* With PERMANENT, the sysctl ftrace_enabled cannot switch it off. */
static struct ftrace_ops tracer = {
	.func = on_call,
	.flags = FTRACE_OPS_FL_IPMODIFY | FTRACE_OPS_FL_PERMANENT,
};

/* A kprobe is a module's way to look a name up quickly. These are never armed. */
static int __init find_sites(void)
{
	struct kprobe *probes __free(kfree) = kcalloc(ARRAY_SIZE(sites), sizeof(*probes), GFP_KERNEL);
	struct kprobe *list[ARRAY_SIZE(sites)];
	int err;

	if (!probes)
		return -ENOMEM;
	for (unsigned int i = 0; i < ARRAY_SIZE(sites); i++) {
		probes[i].symbol_name = vmpl_access_hooks[i].function;
		probes[i].flags = KPROBE_FLAG_DISABLED;
		list[i] = &probes[i];
	}
	err = register_kprobes(list, ARRAY_SIZE(list));
	if (err)
		return err;
	for (unsigned int i = 0; i < ARRAY_SIZE(sites); i++)
		sites[i] = (unsigned long)probes[i].addr;
	unregister_kprobes(list, ARRAY_SIZE(list));
	return 0;
}

int __init vmpl_hooks_init(void)
{
	int err = find_sites() ?: ftrace_set_filter_ips(&tracer, sites, ARRAY_SIZE(sites), 0, 0);

	err = err ?: register_ftrace_function(&tracer);
	if (err) {
		ftrace_free_filter(&tracer);
		pr_err("not loading: cannot hook Linux's access checks with ftrace (%pe)\n",
		       ERR_PTR(err));
	}
	return err;
}

void __init vmpl_hooks_exit(void)
{
	unregister_ftrace_function(&tracer);
	ftrace_free_filter(&tracer);
}
