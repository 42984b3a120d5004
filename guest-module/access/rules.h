/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_RULES_H
#define VMPL_RULES_H

#include <linux/fs.h>
#include <linux/hashtable.h>

#include "abi.h"
#include "access/peers.h"

/* What a sandbox may not do, beyond its filter and Landlock. All zero restricts nothing. */
struct vmpl_rules {
	/* VMPL_RESTRICT_* bits. */
	u32 restricted;
	/* Every VMPL_RULE_* bit that some rule has. */
	u32 kinds;
	/* By inode. Rules are only added, and read under RCU. */
	DECLARE_HASHTABLE(table, 8);
	struct vmpl_peers peers;
};

/* These may sleep. */
long vmpl_rules_ioctl(unsigned int command, const void __user *argument);
void vmpl_rules_free(struct vmpl_rules *rules);

/* The VMPL_RULE_* bits of the rules around a dentry, within its file system. */
struct vmpl_place {
	/* On its inode. */
	u32 inode;
	/* On its name, and on the directories above it or their names. */
	u32 above;
	/* On a name to which it is on the way. */
	u32 beneath;
};

/* It needs rcu_read_lock(), and @dentry may be negative. */
struct vmpl_place vmpl_rules_at(const struct vmpl_rules *rules, struct dentry *dentry);

#endif
