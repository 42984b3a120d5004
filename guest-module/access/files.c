// SPDX-License-Identifier: GPL-2.0
/*
 * The verdict of a sandbox's rules on one use of a file.
 *
 * Landlock can only allow, and only what exists. So `deny` is ours alone. For `create`, Landlock
 * has been given a whole directory, and nothing but this file keeps the rest of that closed.
 */

#include "access/files.h"

/* A set of policies: bit 0 is the sandbox's own, and bit 1 the image's. */
#define BOTH_LAYERS 3

/* So a set of layers, times the bit for the first, gives the bits for all of them. */
static_assert(VMPL_RULE_IMAGE_READABLE == VMPL_RULE_READABLE << 1);
static_assert(VMPL_RULE_IMAGE_WRITABLE == VMPL_RULE_WRITABLE << 1);
static_assert(VMPL_RULE_IMAGE_EXECUTABLE == VMPL_RULE_EXECUTABLE << 1);
static_assert(VMPL_RESTRICT_IMAGE_ATTRIBUTES == VMPL_RESTRICT_ATTRIBUTES << 1);
static_assert(VMPL_RESTRICT_IMAGE_FILES == VMPL_RESTRICT_FILES << 1);

/* The kinds of rule that must cover it. */
static u32 needed(const struct vmpl_rules *rules, struct dentry *dentry, enum vmpl_file_use use)
{
	u32 restricted = READ_ONCE(rules->restricted);
	u32 layers = restricted / VMPL_RESTRICT_FILES & BOTH_LAYERS;
	/* A pipe, a socket or a memfd. */
	bool pathless = dentry->d_sb->s_flags & SB_NOUSER;

	if (pathless || vmpl_is_passed_on())
		return 0;
	switch (use) {
	case VMPL_USE_CONNECT:
	case VMPL_USE_DESCRIPTOR:
		return 0;
	case VMPL_USE_READ:
		return layers * VMPL_RULE_READABLE;
	case VMPL_USE_EXECUTE:
		return layers * VMPL_RULE_EXECUTABLE;
	case VMPL_USE_ATTRIBUTES:
		return (restricted / VMPL_RESTRICT_ATTRIBUTES & BOTH_LAYERS) * VMPL_RULE_WRITABLE;
	default:
		return layers * VMPL_RULE_WRITABLE;
	}
}

static u32 granted(struct vmpl_place at, struct dentry *dentry, enum vmpl_file_use use)
{
	switch (use) {
	/* The directories on the way to a name can be made. `mkdir -p` also opens them. */
	case VMPL_USE_READ:
		return at.inode | at.above | (d_is_dir(dentry) ? at.beneath : 0);
	case VMPL_USE_MKDIR:
		return at.above | at.beneath;
	/* As in Landlock, a rule on a file gives no right to its name. */
	case VMPL_USE_CREATE:
	case VMPL_USE_REMOVE:
		return at.above;
	default:
		return at.inode | at.above;
	}
}

int vmpl_files_judge(const struct vmpl_rules *rules, struct dentry *dentry, enum vmpl_file_use use)
{
	u32 wanted = needed(rules, dentry, use), refusing = 0, covering;
	struct vmpl_place at;

	if (use != VMPL_USE_DESCRIPTOR)
		refusing |= VMPL_RULE_DENIED;
	if (use >= VMPL_USE_DESCRIPTOR)
		refusing |= VMPL_RULE_READ_ONLY;
	if (use == VMPL_USE_REMOVE)
		refusing |= VMPL_RULE_PINNED;
	if (!wanted && !(READ_ONCE(rules->kinds) & refusing))
		return 0;

	at = vmpl_rules_at(rules, dentry);
	covering = (at.inode | at.above) & refusing;
	if (covering & VMPL_RULE_DENIED || wanted & ~granted(at, dentry, use))
		return -EACCES;
	if (covering & VMPL_RULE_READ_ONLY)
		return -EROFS;
	/* A link or a renamed directory on the way would put something at a denied name. */
	if (use == VMPL_USE_CREATE && at.beneath & VMPL_RULE_DENIED)
		return -EACCES;
	if (use == VMPL_USE_REMOVE && (at.inode & VMPL_RULE_PINNED || at.beneath & VMPL_RULE_DENIED))
		return -EBUSY;
	return 0;
}
