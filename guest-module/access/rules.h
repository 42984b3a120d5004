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

/* These return VMPL_RULE_* bits, and need rcu_read_lock(). */
u32 vmpl_rules_on(const struct vmpl_rules *rules, const struct inode *inode);
u32 vmpl_rules_covering(const struct vmpl_rules *rules, struct dentry *dentry);

#endif
