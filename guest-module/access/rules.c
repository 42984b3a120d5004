// SPDX-License-Identifier: GPL-2.0
/*
 * A sandbox's rules about files. Like Landlock's, they hang on inodes, so it does not matter by
 * which path, link, mount or descriptor a task gets there. checks.c applies them.
 */

#include <linux/file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "access/rules.h"
#include "sandbox/sandbox.h"

#define ALL_KINDS \
	(VMPL_RULE_WRITABLE | VMPL_RULE_IMAGE_WRITABLE | VMPL_RULE_READ_ONLY | VMPL_RULE_PINNED | \
	 VMPL_RULE_ANY_DEPTH | VMPL_RULE_ENCLOSED)
#define ALL_RESTRICTIONS \
	(VMPL_RESTRICT_ATTRIBUTES | VMPL_RESTRICT_IMAGE_ATTRIBUTES | VMPL_RESTRICT_UDP | \
	 VMPL_RESTRICT_ROUTING | VMPL_RESTRICT_UNBOUND_LISTEN | VMPL_RESTRICT_NAMED_SOCKETS | \
	 VMPL_RESTRICT_ANY_PEERS)

struct rule {
	struct hlist_node node;
	/* Held, with its file system. Holding the mount instead would make umount fail. */
	struct inode *inode;
	u32 kinds;
	/* Empty for the inode itself, and otherwise an entry of that directory. */
	char name[];
};

static DEFINE_MUTEX(rules_lock);

#define for_each_rule_of(rules, rule, wanted) \
	hash_for_each_possible_rcu((rules)->table, rule, node, (unsigned long)(wanted), \
				   lockdep_is_held(&rules_lock)) \
		if (rule->inode == (wanted))

static int add(struct vmpl_rules *rules, struct inode *inode, const char *name, u32 kinds)
{
	size_t name_size = strlen(name) + 1;
	struct rule *rule;

	guard(mutex)(&rules_lock);
	WRITE_ONCE(rules->kinds, rules->kinds | kinds);
	/* Each task that enters brings the same rules. */
	for_each_rule_of(rules, rule, inode) {
		if (!strcmp(rule->name, name)) {
			WRITE_ONCE(rule->kinds, rule->kinds | kinds);
			return 0;
		}
	}
	rule = kmalloc(struct_size(rule, name, name_size), GFP_KERNEL_ACCOUNT);
	if (!rule)
		return -ENOMEM;
	/* The caller's open file keeps both counts above zero. */
	atomic_inc(&inode->i_sb->s_active);
	ihold(inode);
	rule->inode = inode;
	rule->kinds = kinds;
	memcpy(rule->name, name, name_size);
	hash_add_rcu(rules->table, &rule->node, (unsigned long)inode);
	return 0;
}

static int add_rule(struct vmpl_rules *rules, const struct vmpl_rule *request)
{
	struct file *file __free(fput) = fget_raw(request->fd);
	char name[NAME_MAX + 1] = "";
	long length = 0;

	if (!file)
		return -EBADF;
	if (request->kinds & ~ALL_KINDS)
		return -EINVAL;
	if (request->name)
		length = strncpy_from_user(name, u64_to_user_ptr(request->name), sizeof(name));
	if (length < 0)
		return length;
	if (length == sizeof(name))
		return -ENAMETOOLONG;
	return add(rules, d_inode(file->f_path.dentry), name, request->kinds);
}

static int restrict_sandbox(struct vmpl_rules *rules, const struct vmpl_restrict *request)
{
	if (request->flags & ~ALL_RESTRICTIONS || request->reserved)
		return -EINVAL;
	guard(mutex)(&rules_lock);
	WRITE_ONCE(rules->restricted, rules->restricted | request->flags);
	return 0;
}

static int add_peer_rule(struct vmpl_rules *rules, const struct vmpl_peer_rule *request)
{
	guard(mutex)(&rules_lock);
	return vmpl_peers_add(&rules->peers, request);
}

/* @command is one of ours, so the size in it is that of its request. */
long vmpl_rules_ioctl(unsigned int command, const void __user *argument)
{
	union {
		struct vmpl_ticket ticket;
		struct vmpl_rule rule;
		struct vmpl_peer_rule peer_rule;
		struct vmpl_restrict restriction;
	} request;
	struct vmpl_sandbox *sandbox;
	int err;

	if (copy_from_user(&request, argument, _IOC_SIZE(command)))
		return -EFAULT;
	scoped_guard(rcu) {
		sandbox = vmpl_sandbox_find(request.ticket.sandbox);
		if (!sandbox || sandbox->secret != request.ticket.secret)
			return -ESRCH;
		kref_get(&sandbox->users);
	}
	if (command == VMPL_IOC_ADD_RULE)
		err = add_rule(&sandbox->rules, &request.rule);
	else if (command == VMPL_IOC_ADD_PEER_RULE)
		err = add_peer_rule(&sandbox->rules, &request.peer_rule);
	else
		err = restrict_sandbox(&sandbox->rules, &request.restriction);
	vmpl_sandbox_put(sandbox);
	return err;
}

/* No task may be able to find the sandbox. */
void vmpl_rules_free(struct vmpl_rules *rules)
{
	struct hlist_node *next;
	struct rule *rule;
	unsigned int bucket;

	might_sleep();
	vmpl_peers_free(&rules->peers);
	hash_for_each_safe(rules->table, bucket, next, rule, node) {
		struct super_block *sb = rule->inode->i_sb;

		iput(rule->inode);
		deactivate_super(sb);
		kfree(rule);
	}
}

u32 vmpl_rules_on(const struct vmpl_rules *rules, const struct inode *inode)
{
	const struct rule *rule;

	lockdep_assert_in_rcu_read_lock();
	for_each_rule_of(rules, rule, inode) {
		if (!rule->name[0])
			return READ_ONCE(rule->kinds);
	}
	return 0;
}

/* Whether @name is that of @lowest, of @highest, or of a directory between them. */
static bool is_on_the_way(const char *name, struct dentry *lowest, const struct dentry *highest)
{
	for (struct dentry *at = lowest;; at = READ_ONCE(at->d_parent)) {
		guard(spinlock)(&at->d_lock);
		if (!strcmp(name, at->d_name.name))
			return true;
		/* After a rename, the way may miss @highest. */
		if (at == highest || IS_ROOT(at))
			return false;
	}
}

/* @entry is in @directory, and on the way from there to @target. */
static u32 on_names(const struct vmpl_rules *rules, const struct inode *directory,
		    struct dentry *entry, struct dentry *target)
{
	const struct rule *rule;
	u32 found = 0;

	for_each_rule_of(rules, rule, directory) {
		u32 kinds = READ_ONCE(rule->kinds);

		if (rule->name[0] &&
		    is_on_the_way(rule->name, kinds & VMPL_RULE_ANY_DEPTH ? target : entry, entry))
			found |= kinds;
	}
	return found;
}

/* Those on @dentry, which may be negative, and on the directories above it in its file system. */
u32 vmpl_rules_covering(const struct vmpl_rules *rules, struct dentry *dentry)
{
	int sequence = 0;
	u32 kinds;

	lockdep_assert_in_rcu_read_lock();
	/*
	 * A walk that raced with a rename may have seen a chain of parents that never existed. The
	 * second holds the lock, or a task that keeps renaming could keep us here for good.
	 */
	for (;; sequence = 1) {
		struct dentry *at = dentry, *parent;

		read_seqbegin_or_lock(&rename_lock, &sequence);
		kinds = vmpl_rules_on(rules, d_inode_rcu(at));
		for (; (parent = READ_ONCE(at->d_parent)) != at; at = parent) {
			const struct inode *directory = d_inode_rcu(parent);

			kinds |= vmpl_rules_on(rules, directory);
			kinds |= on_names(rules, directory, at, dentry);
		}
		if (!need_seqretry(&rename_lock, sequence))
			break;
	}
	done_seqretry(&rename_lock, sequence);
	return kinds;
}
