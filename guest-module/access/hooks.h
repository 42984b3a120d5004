/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_HOOKS_H
#define VMPL_HOOKS_H

#include "sandbox/sandbox.h"

struct vmpl_hook {
	/* A function of Linux that can return an error, and only ever runs for the current task. */
	const char *function;
	/*
	 * Gets its arguments, under rcu_read_lock(). Returns 0 to let it run, or the error that it
	 * is to return instead.
	 */
	int (*check)(const struct vmpl_sandbox *sandbox, void *const *args);
};

int vmpl_hooks_init(void);
void vmpl_hooks_exit(void);

#endif
