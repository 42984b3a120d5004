// SPDX-License-Identifier: GPL-2.0
/*
 * What a confined task may not do to files, terminals, processes and sockets, where Landlock in
 * Linux 6.12 has no say. Each check sees the object that Linux is about to act on, and never the
 * task's memory, which another thread could change after the check.
 */

#include <linux/fdtable.h>
#include <linux/magic.h>
#include <linux/major.h>
#include <linux/rtnetlink.h>
#include <linux/sizes.h>
#include <linux/tty.h>
#include <net/af_unix.h>
#include <net/inet_sock.h>
#include <net/rtnetlink.h>
#include <uapi/linux/falloc.h>

#include "access/checks.h"
#include "access/files.h"
#include "access/udp.h"
#include "task/mark.h"

#define CONTROLLING_TERMINAL MKDEV(TTYAUX_MAJOR, 0)
/* What a new name counts towards the disk limit, so that empty files cannot fill a disk either. */
#define NAME_COST SZ_4K

static u32 restricted(const struct vmpl_sandbox *sandbox, u32 flags)
{
	return READ_ONCE(sandbox->rules.restricted) & flags;
}

/* For sockets and pseudo-terminals, whose file systems make no use of i_private. */
static void claim(const struct vmpl_sandbox *sandbox, struct inode *inode)
{
	WRITE_ONCE(inode->i_private, (void *)(unsigned long)sandbox->id);
}

static bool has_claimed(const struct vmpl_sandbox *sandbox, const struct inode *inode)
{
	return (unsigned long)READ_ONCE(inode->i_private) == sandbox->id;
}

/* Files */

static int charge(const struct vmpl_sandbox *sandbox, const struct inode *inode, u64 bytes)
{
	return vmpl_is_passed_on() ? 0 : vmpl_usage_write(sandbox->usage, inode, bytes);
}

/* A hole counts as written, since a mapping could fill it unseen. */
static u64 growth(const struct inode *inode, loff_t end)
{
	return max(end - i_size_read(inode), 0);
}

static int may(const struct vmpl_sandbox *sandbox, struct dentry *dentry, enum vmpl_file_use use)
{
	return vmpl_files_judge(&sandbox->rules, dentry, use);
}

static int on_create(const struct vmpl_sandbox *sandbox, void *const *args)
{
	return may(sandbox, args[1], VMPL_USE_CREATE) ?: charge(sandbox, args[0], NAME_COST);
}

static int on_mkdir(const struct vmpl_sandbox *sandbox, void *const *args)
{
	return may(sandbox, args[1], VMPL_USE_MKDIR) ?: charge(sandbox, args[0], NAME_COST);
}

/* A second name for a file in a read-only directory would be a writable one. */
static int on_link(const struct vmpl_sandbox *sandbox, void *const *args)
{
	return may(sandbox, args[0], VMPL_USE_CREATE) ?: may(sandbox, args[2], VMPL_USE_CREATE) ?:
	       charge(sandbox, args[1], NAME_COST);
}

static int on_remove(const struct vmpl_sandbox *sandbox, void *const *args)
{
	return may(sandbox, args[1], VMPL_USE_REMOVE);
}

static bool is_enclosed(const struct vmpl_rules *rules, struct dentry *dentry)
{
	struct vmpl_place at = vmpl_rules_at(rules, dentry);

	return (at.inode | at.above) & VMPL_RULE_ENCLOSED;
}

/* A directory would take its entries past the rules about names. */
static int may_cross(const struct vmpl_rules *rules, struct dentry *from, struct dentry *to)
{
	if (!(READ_ONCE(rules->kinds) & VMPL_RULE_ENCLOSED) || (!d_is_dir(from) && !d_is_dir(to)))
		return 0;
	return is_enclosed(rules, from) != is_enclosed(rules, to) ? -EXDEV : 0;
}

static int on_rename(const struct vmpl_sandbox *sandbox, void *const *args)
{
	struct dentry *from = args[1], *to = args[3];
	bool leaves_name = (unsigned long)args[4] & RENAME_WHITEOUT;

	return may(sandbox, from, VMPL_USE_REMOVE) ?: may(sandbox, to, VMPL_USE_REMOVE) ?:
	       may_cross(&sandbox->rules, from, to) ?:
	       charge(sandbox, args[0], leaves_name ? NAME_COST : 0);
}

static int on_open(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct file *file = args[0];
	enum vmpl_file_use use = file->f_flags & __FMODE_EXEC ? VMPL_USE_EXECUTE : VMPL_USE_READ;

	if (file->f_mode & FMODE_WRITE || file->f_flags & O_TRUNC)
		use = VMPL_USE_WRITE;
	return may(sandbox, file->f_path.dentry, use);
}

static int on_setattr(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct inode *inode = d_inode(args[1]);
	const struct iattr *change = args[2];
	u64 added = change->ia_valid & ATTR_SIZE ? growth(inode, change->ia_size) : 0;
	enum vmpl_file_use use = VMPL_USE_ATTRIBUTES;

	if (change->ia_valid & ATTR_SIZE)
		use = change->ia_valid & ATTR_FILE ? VMPL_USE_DESCRIPTOR : VMPL_USE_WRITE;
	/* Linux clears a set-id bit for a write. */
	else if (change->ia_valid & ATTR_FORCE)
		use = VMPL_USE_DESCRIPTOR;
	return may(sandbox, args[1], use) ?: added ? charge(sandbox, inode, added) : 0;
}

static int on_xattr(const struct vmpl_sandbox *sandbox, void *const *args)
{
	return may(sandbox, args[1], VMPL_USE_ATTRIBUTES);
}

static int on_set_xattr(const struct vmpl_sandbox *sandbox, void *const *args)
{
	return on_xattr(sandbox, args) ?:
	       charge(sandbox, d_inode(args[1]), (size_t)args[4] + strlen(args[2]));
}

/* Only the file system that stores the bytes asks this, so not overlayfs. */
static int on_write(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct kiocb *request = args[0];
	const struct inode *inode = file_inode(request->ki_filp);
	u64 size = iov_iter_count(args[1]);

	if (size && !(request->ki_flags & IOCB_APPEND))
		size += growth(inode, request->ki_pos);
	return vmpl_usage_write(sandbox->usage, inode, size);
}

static int on_allocate(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct inode *inode = file_inode(args[0]);
	loff_t offset = (loff_t)args[2], size = (loff_t)args[3];
	int mode = (unsigned long)args[1];

	if (offset < 0 || size <= 0 || mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_COLLAPSE_RANGE))
		return 0;
	return charge(sandbox, inode, size + growth(inode, offset));
}

/* Every ioctl that changes a file asks this, whichever file system has invented it. */
static int on_change_by_descriptor(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct file *file = args[0];

	return may(sandbox, file->f_path.dentry, VMPL_USE_ATTRIBUTES);
}

/* Terminals */

static int is_open_on(const void *inode, struct file *file, unsigned int fd)
{
	return file_inode(file) == inode && !(file->f_mode & FMODE_PATH);
}

static bool is_controlling_terminal(const struct file *file)
{
	const struct inode *inode = file_inode(file);
	struct tty_struct *tty = get_current_tty();
	bool same = tty && tty_devnum(tty) == inode->i_rdev;

	/* Each mount of devpts counts from 0. */
	if (same && imajor(inode) == UNIX98_PTY_SLAVE_MAJOR)
		same = READ_ONCE(file->f_path.dentry->d_fsdata) == tty;
	tty_kref_put(tty);
	return same;
}

/* On another's terminal, a program could read a password or forge a prompt. */
static int on_terminal_open(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct file *file = args[1];
	const struct inode *inode = args[0];

	if (inode->i_rdev == CONTROLLING_TERMINAL || is_controlling_terminal(file) ||
	    (inode->i_sb->s_magic == DEVPTS_SUPER_MAGIC && has_claimed(sandbox, inode)) ||
	    iterate_fd(current->files, 0, is_open_on, inode))
		return 0;
	return -EACCES;
}

static int on_terminal_ioctl(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct file *file = args[0];
	const struct tty_struct *tty = ((struct tty_file_private *)file->private_data)->tty;

	/* The shell would run what was typed. This is the errno of a Linux that has it off. */
	if ((u32)(unsigned long)args[1] == TIOCSTI)
		return -EIO;
	/* Whoever has the master has the slave, and needs an ioctl to unlock or to find it. */
	if (tty->driver->major == UNIX98_PTY_MASTER_MAJOR)
		claim(sandbox, d_inode(tty->link->driver_data));
	return 0;
}

/* Processes */

/* A low limit kills as surely as a signal does, and could cut the supervisor's log short. */
static int on_task_change(const struct vmpl_sandbox *sandbox, void *const *args)
{
	struct task_struct *task = args[0];

	return vmpl_sandbox_id(task) == sandbox->id || same_thread_group(task, current) ? 0 : -EPERM;
}

/* Sockets */

static int on_new_socket(const struct vmpl_sandbox *sandbox, void *const *args)
{
	struct socket *socket = args[0];
	bool is_for_linux = (int)(unsigned long)args[4];

	if (is_for_linux || !socket->sk)
		return 0;
	claim(sandbox, SOCK_INODE(socket));
	if (sk_is_udp(socket->sk) && restricted(sandbox, VMPL_RESTRICT_UDP))
		vmpl_udp_mute(socket);
	else if (sk_is_udp(socket->sk) && restricted(sandbox, VMPL_RESTRICT_ANY_PEERS))
		vmpl_udp_judge(socket);
	return 0;
}

static int on_connect(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct socket *socket = args[0];
	int size = (unsigned long)args[2];

	if (!restricted(sandbox, VMPL_RESTRICT_ANY_PEERS) || !sk_is_tcp(socket->sk) ||
	    vmpl_is_disconnect(args[1], size))
		return 0;
	return vmpl_peers_reach(&sandbox->rules, socket->sk, args[1], size);
}

static bool picks_interface(int level, int name)
{
	return (level == SOL_SOCKET && (name == SO_BINDTODEVICE || name == SO_BINDTOIFINDEX)) ||
	       (level == SOL_IP && name == IP_UNICAST_IF) ||
	       (level == SOL_IPV6 && (name == IPV6_UNICAST_IF || name == IPV6_PKTINFO));
}

/*
 * A source route sends packets to another address first. IPV6_ADDRFORM would undo udp.c, and with a
 * free bind a server could write to itself in the name of a peer that it may then answer.
 */
static int on_set_option(const struct vmpl_sandbox *sandbox, void *const *args)
{
	int level = (unsigned long)args[1], name = (unsigned long)args[2];
	const struct socket *socket = args[0];

	if (!restricted(sandbox, VMPL_RESTRICT_ANY_PEERS))
		return 0;
	/* Linux would send even a datagram for loopback out through that interface. */
	if (sk_is_udp(socket->sk) && picks_interface(level, name))
		return -EPERM;
	if (level == SOL_IPV6 && (name == IPV6_RTHDR || name == IPV6_2292PKTOPTIONS ||
				  name == IPV6_FLOWLABEL_MGR || name == IPV6_ADDRFORM ||
				  name == IPV6_FREEBIND))
		return -EPERM;
	return level == SOL_IP && (name == IP_OPTIONS || name == IP_FREEBIND) ? -EPERM : 0;
}

/* Landlock judges the port in bind, which a program can leave out. The socket is locked. */
static int on_listen(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct sock *sk = args[0];

	return restricted(sandbox, VMPL_RESTRICT_UNBOUND_LISTEN) && !sk->sk_num ? -EACCES : 0;
}

/* Lacking CAP_NET_ADMIN is not enough: a task has it again in namespaces of its own. */
static int on_netlink_send(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct sock *sk = args[0];
	const struct sk_buff *batch = args[1];
	struct nlmsghdr *message;
	int left;

	if (sk->sk_protocol != NETLINK_ROUTE || !restricted(sandbox, VMPL_RESTRICT_ROUTING))
		return 0;
	nlmsg_for_each_msg(message, nlmsg_hdr(batch), batch->len, left) {
		if (message->nlmsg_type >= RTM_BASE &&
		    rtnl_msgtype_kind(message->nlmsg_type) != RTNL_KIND_GET)
			return -EPERM;
	}
	return 0;
}

/* Landlock does the same for abstract names. @to is locked and alive, so it has its socket. */
static int may_reach(const struct vmpl_sandbox *sandbox, const struct sock *from,
		     const struct sock *to)
{
	struct dentry *name = unix_sk(to)->path.dentry;

	if (!name || unix_peer(from) == to)
		return 0;
	if (restricted(sandbox, VMPL_RESTRICT_NAMED_SOCKETS) &&
	    !has_claimed(sandbox, SOCK_INODE(to->sk_socket)))
		return -EACCES;
	return may(sandbox, name, VMPL_USE_CONNECT);
}

static int on_unix_connect(const struct vmpl_sandbox *sandbox, void *const *args)
{
	return may_reach(sandbox, args[0], args[1]);
}

static int on_unix_send(const struct vmpl_sandbox *sandbox, void *const *args)
{
	const struct socket *from = args[0], *to = args[1];

	return may_reach(sandbox, from->sk, to->sk);
}

/* The most frequent come first. */
const struct vmpl_hook vmpl_access_hooks[] = {
	{ "generic_write_checks", on_write },
	{ "security_file_open", on_open },
	{ "security_inode_create", on_create },
	{ "security_inode_mkdir", on_mkdir },
	{ "security_inode_mknod", on_create },
	{ "security_inode_symlink", on_create },
	{ "security_inode_link", on_link },
	{ "security_inode_unlink", on_remove },
	{ "security_inode_rmdir", on_remove },
	{ "security_inode_rename", on_rename },
	{ "security_inode_setattr", on_setattr },
	{ "vfs_fallocate", on_allocate },
	{ "security_inode_setxattr", on_set_xattr },
	{ "security_inode_removexattr", on_xattr },
	{ "security_inode_set_acl", on_xattr },
	{ "security_inode_remove_acl", on_xattr },
	{ "mnt_want_write_file", on_change_by_descriptor },
	{ "tty_open", on_terminal_open },
	{ "tty_ioctl", on_terminal_ioctl },
	{ "security_task_setrlimit", on_task_change },
	{ "security_task_setnice", on_task_change },
	{ "security_task_setioprio", on_task_change },
	{ "security_task_setscheduler", on_task_change },
	{ "security_socket_post_create", on_new_socket },
	{ "security_socket_connect", on_connect },
	{ "security_socket_setsockopt", on_set_option },
	{ "inet_csk_listen_start", on_listen },
	{ "security_netlink_send", on_netlink_send },
	{ "security_unix_stream_connect", on_unix_connect },
	{ "security_unix_may_send", on_unix_send },
};
static_assert(ARRAY_SIZE(vmpl_access_hooks) == VMPL_ACCESS_HOOKS);
