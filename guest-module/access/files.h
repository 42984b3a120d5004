/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_FILES_H
#define VMPL_FILES_H

#include <linux/cred.h>

#include "access/rules.h"

/* Those from VMPL_USE_DESCRIPTOR on change something. */
enum vmpl_file_use {
	VMPL_USE_CONNECT,
	VMPL_USE_READ,
	VMPL_USE_EXECUTE,
	/* A change that a descriptor's rights allow, which were judged when it was opened. */
	VMPL_USE_DESCRIPTOR,
	VMPL_USE_WRITE,
	VMPL_USE_ATTRIBUTES,
	VMPL_USE_MKDIR,
	/* Making anything else, or giving a file another name. */
	VMPL_USE_CREATE,
	/* Also either side of a rename. */
	VMPL_USE_REMOVE,
};

/*
 * overlayfs is passing a change that we have seen on to the layer beneath. A core dump runs under
 * other credentials too, and we have seen nothing of that.
 */
static inline bool vmpl_is_passed_on(void)
{
	return current_cred() != current_real_cred() && !(current->flags & PF_DUMPCORE);
}

/* Returns 0 or the error. It needs rcu_read_lock(), and @dentry may be negative. */
int vmpl_files_judge(const struct vmpl_rules *rules, struct dentry *dentry, enum vmpl_file_use use);

#endif
