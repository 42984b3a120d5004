// SPDX-License-Identifier: GPL-2.0
/*
 * A sandbox's rules about files. Like Landlock's, they hang on inodes, so it does not matter by
 * which path, link, mount or descriptor a task gets there. files.c applies them.
 */

#include <linux/file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "access/rules.h"
#include "sandbox/sandbox.h"

#define ALL_KINDS \
	(VMPL_RULE_WRITABLE | VMPL_RULE_IMAGE_WRITABLE | VMPL_RULE_READ_ONLY | VMPL_RULE_PINNED | \
	 VMPL_RULE_ANY_DEPTH | VMPL_RULE_ENCLOSED | VMPL_RULE_READABLE | VMPL_RULE_IMAGE_READABLE | \
	 VMPL_RULE_EXECUTABLE | VMPL_RULE_IMAGE_EXECUTABLE | VMPL_RULE_DENIED | VMPL_RULE_ANY_ENDING)
#define ALL_RESTRICTIONS \
	(VMPL_RESTRICT_ATTRIBUTES | VMPL_RESTRICT_IMAGE_ATTRIBUTES | VMPL_RESTRICT_UDP | \
	 VMPL_RESTRICT_ROUTING | VMPL_RESTRICT_UNBOUND_LISTEN | VMPL_RESTRICT_NAMED_SOCKETS | \
	 VMPL_RESTRICT_ANY_PEERS | VMPL_RESTRICT_FILES | VMPL_RESTRICT_IMAGE_FILES)

struct rule {
	struct hlist_node node;
	/* Held, with its file system. Holding the mount instead would make umount fail. */
	struct inode *inode;
	u32 kinds;
	/* Empty for the inode itself, and otherwise a path beneath that directory. */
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
	char *name __free(kfree) = NULL;
	struct dentry *dentry;

	if (!file)
		return -EBADF;
	if (request->kinds & ~ALL_KINDS)
		return -EINVAL;
	dentry = file->f_path.dentry;
	if (request->name) {
		name = strndup_user(u64_to_user_ptr(request->name), PATH_MAX);
		return PTR_ERR_OR_ZERO(name) ?: add(rules, d_inode(dentry), name, request->kinds);
	}
	/*
	 * overlayfs gives each hard link of a lower file its own inode. To read or to copy any of them,
	 * it opens the real one.
	 */
	if (request->kinds & VMPL_RULE_DENIED) {
		int err = add(rules, d_real_inode(dentry), "", VMPL_RULE_DENIED);

		if (err)
			return err;
	}
	return add(rules, d_inode(dentry), "", request->kinds);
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

static u32 on_inode(const struct vmpl_rules *rules, const struct inode *inode)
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

/*
 * Compares @path with the way that leads to @target in @depth steps, as far as the shorter goes.
 * Returns what is left of @path then, or NULL if they part.
 */
static const char *follow(const char *path, bool any_ending, struct dentry *target,
			  unsigned int depth)
{
	const char *rest = strchrnul(path, '/'), *end;
	unsigned int count = 1;

	for (; count < depth && *rest; count++)
		rest = strchrnul(rest + 1, '/');
	for (; depth > count; depth--)
		target = READ_ONCE(target->d_parent);
	for (end = rest;; target = READ_ONCE(target->d_parent)) {
		const char *start = end;
		bool is_open;
		size_t size;

		while (start > path && start[-1] != '/')
			start--;
		is_open = any_ending && !*end && end > start;
		size = end - start - is_open;
		guard(spinlock)(&target->d_lock);
		if (target->d_name.len < size || (target->d_name.len > size && !is_open) ||
		    memcmp(start, target->d_name.name, size))
			return NULL;
		if (start == path)
			return rest;
		end = start - 1;
	}
}

/* @entry is in @directory, and on the way from there to @target, which has @depth steps. */
static void on_names(const struct vmpl_rules *rules, const struct inode *directory,
		     struct dentry *entry, struct dentry *target, unsigned int depth,
		     struct vmpl_place *place)
{
	const struct rule *rule;

	for_each_rule_of(rules, rule, directory) {
		u32 kinds = READ_ONCE(rule->kinds);
		const char *rest;

		if (!rule->name[0])
			continue;
		rest = follow(rule->name, kinds & VMPL_RULE_ANY_ENDING, target, depth);
		if (rest && *rest)
			place->beneath |= kinds;
		else if (rest)
			place->above |= kinds;
		/* The name may also have a rule of `create` or `deny`, which is for one depth. */
		else if (kinds & VMPL_RULE_ANY_DEPTH && is_on_the_way(rule->name, target, entry))
			place->above |= kinds & VMPL_RULE_READ_ONLY;
	}
}

struct vmpl_place vmpl_rules_at(const struct vmpl_rules *rules, struct dentry *dentry)
{
	struct vmpl_place place;
	int sequence = 0;

	lockdep_assert_in_rcu_read_lock();
	/*
	 * A walk that raced with a rename may have seen a chain of parents that never existed. The
	 * second holds the lock, or a task that keeps renaming could keep us here for good.
	 */
	for (;; sequence = 1) {
		struct dentry *at = dentry, *parent;
		unsigned int depth = 0;

		read_seqbegin_or_lock(&rename_lock, &sequence);
		place = (struct vmpl_place){ .inode = on_inode(rules, d_inode_rcu(at)) };
		for (; (parent = READ_ONCE(at->d_parent)) != at; at = parent) {
			const struct inode *directory = d_inode_rcu(parent);

			place.above |= on_inode(rules, directory);
			on_names(rules, directory, at, dentry, ++depth, &place);
		}
		if (!need_seqretry(&rename_lock, sequence))
			break;
	}
	done_seqretry(&rename_lock, sequence);
	return place;
}
