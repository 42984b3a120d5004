// SPDX-License-Identifier: GPL-2.0
/*
 * Runs one read, write or seek for a task that waits for it, with that task's descriptors, memory,
 * memory limit, keys and credentials as they are now. Whatever would depend on who calls, raise a
 * signal or wait for a peer is declined before it has had any effect.
 */

#include <linux/fdtable.h>
#include <linux/file.h>
#include <linux/kthread.h>
#include <linux/magic.h>
#include <linux/major.h>
#include <linux/memcontrol.h>
#include <linux/sched/mm.h>
#include <linux/sched/xacct.h>
#include <linux/sizes.h>
#include <linux/uio.h>
#include <linux/userfaultfd_k.h>
#include <net/sock.h>
#include <asm/pkru.h>
#include <asm/unistd.h>

#include "fast-paths/hot_io.h"
#include "sandbox/sandbox.h"
#include "task/mark.h"

/* Beyond this the switch is no part of the cost, and a signal should be able to cut the call short. */
#define MAX_TRANSFER SZ_256K
#define NULL_DEVICE MKDEV(MEM_MAJOR, 3)
#define ZERO_DEVICE MKDEV(MEM_MAJOR, 5)

enum kind { UNSUITED, STORED, DEVICE, PIPE, TCP };

static enum kind kind_of(struct file *file)
{
	const struct inode *inode = file_inode(file);
	const struct socket *socket = sock_from_file(file);
	unsigned long magic = inode->i_sb->s_magic;

	if (file->f_mode & FMODE_PATH || file->f_flags & O_DIRECT)
		return UNSUITED;
	/* Other sockets carry the sender's pid, or lose a message whose copy fails. */
	if (socket)
		return sk_is_tcp(socket->sk) ? TCP : UNSUITED;
	if (S_ISFIFO(inode->i_mode))
		return PIPE;
	if (S_ISCHR(inode->i_mode))
		return inode->i_rdev == NULL_DEVICE || inode->i_rdev == ZERO_DEVICE ? DEVICE : UNSUITED;
	/* The files of procfs and its like are regular too, and answer each task differently. */
	if (S_ISREG(inode->i_mode) && (magic == TMPFS_MAGIC || magic == EXT4_SUPER_MAGIC ||
				       magic == XFS_SUPER_MAGIC ||
				       !strcmp(inode->i_sb->s_type->name, "virtiofs")))
		return STORED;
	return UNSUITED;
}

/* Only a task's own writes are held to these. */
static bool has_write_limit(struct task_struct *caller)
{
	const struct vmpl_sandbox *sandbox;

	guard(rcu)();
	sandbox = vmpl_sandbox_find(vmpl_sandbox_id(caller));
	return !sandbox || sandbox->usage->disk_limit ||
	       task_rlimit(caller, RLIMIT_FSIZE) != RLIM_INFINITY;
}

/* Whether trying without blocking gives either what the real call would, or nothing. */
static bool is_all_or_nothing(struct task_struct *caller, struct file *file, enum kind kind,
			      bool write, size_t size)
{
	bool blocking = !(file->f_flags & O_NONBLOCK);

	switch (kind) {
	case STORED:
		return !write || !has_write_limit(caller);
	case PIPE:
		return !write || !blocking || size <= PIPE_BUF;
	case TCP:
		return !blocking || (!write && READ_ONCE(sock_from_file(file)->sk->sk_rcvlowat) <= 1);
	default:
		return true;
	}
}

/* A stack grows, and a userfaultfd reports, according to the task that faults. */
static bool is_plain_memory(const struct iov_iter *buffers)
{
	const struct iovec *each = iter_iov(buffers);
	unsigned long left = buffers->nr_segs;
	struct mm_struct *mm = current->mm;

	if (!mmap_read_trylock(mm))
		return false;
	for (; left; left--, each++) {
		unsigned long at = (unsigned long)each->iov_base, end = at + each->iov_len;
		struct vm_area_struct *vma;

		while (at < end && (vma = vma_lookup(mm, at)) && !userfaultfd_armed(vma))
			at = vma->vm_end;
		if (at < end)
			break;
	}
	mmap_read_unlock(mm);
	return !left;
}

static long transfer(struct task_struct *caller, struct file *file, enum kind kind, bool write,
		     struct iov_iter *buffers, loff_t *position)
{
	rwf_t flags = kind == PIPE || kind == TCP ? RWF_NOWAIT : 0;
	size_t size = iov_iter_count(buffers);
	long result;

	if (!size || size > MAX_TRANSFER || !is_all_or_nothing(caller, file, kind, write, size) ||
	    !is_plain_memory(buffers))
		return VMPL_DECLINED;
	result = write ? vfs_iter_write(file, buffers, position, flags) :
			 vfs_iter_read(file, buffers, position, flags);

	switch (result) {
	case -EAGAIN:
		if (file->f_flags & O_NONBLOCK)
			break;
		fallthrough;
	/* These come again, and with their signal or their line in the log. */
	case -EPIPE:
	case -EFAULT:
	case -EFBIG:
	case -EINTR:
	case -ERESTARTSYS:
	case -EOPNOTSUPP:
		return VMPL_DECLINED;
	}
	if (write) {
		add_wchar(caller, max(result, 0));
		inc_syscw(caller);
	} else {
		add_rchar(caller, max(result, 0));
		inc_syscr(caller);
	}
	return result;
}

static long read_or_write(struct task_struct *caller, struct file *file, enum kind kind,
			  const struct vmpl_hot_slot *call)
{
	bool write = call->number == __NR_write || call->number == __NR_pwrite64 ||
		     call->number == __NR_writev;
	bool positioned = call->number == __NR_pread64 || call->number == __NR_pwrite64;
	bool vectored = call->number == __NR_readv || call->number == __NR_writev;
	loff_t position = positioned ? call->args[3] : file->f_pos;
	struct iovec few[UIO_FASTIOV], *allocated = vectored ? few : NULL;
	int direction = write ? ITER_SOURCE : ITER_DEST;
	void __user *memory = u64_to_user_ptr(call->args[1]);
	struct iov_iter buffers;
	long result;

	if (position < 0 || call->args[2] > MAX_TRANSFER ||
	    (positioned && !(file->f_mode & (write ? FMODE_PWRITE : FMODE_PREAD))))
		return VMPL_DECLINED;
	/* A fault on the list could grow a stack, and by the worker's limits. */
	pagefault_disable();
	result = vectored ? import_iovec(direction, memory, call->args[2], UIO_FASTIOV, &allocated,
					 &buffers) :
			    import_ubuf(direction, memory, call->args[2], &buffers);
	pagefault_enable();
	if (result < 0)
		return VMPL_DECLINED;

	result = transfer(caller, file, kind, write, &buffers,
			  file->f_mode & FMODE_STREAM ? NULL : &position);
	if (result >= 0 && !positioned && !(file->f_mode & FMODE_STREAM))
		file->f_pos = position;
	kfree(allocated);
	return result;
}

static long serve(struct task_struct *caller, struct file *file, const struct vmpl_hot_slot *call)
{
	bool locks = file->f_mode & FMODE_ATOMIC_POS;
	enum kind kind = kind_of(file);
	long result;

	if (kind == UNSUITED || (locks && !mutex_trylock(&file->f_pos_lock)))
		return VMPL_DECLINED;
	if (call->number != __NR_lseek)
		result = read_or_write(caller, file, kind, call);
	else if (call->args[2] <= SEEK_END)
		result = vfs_llseek(file, call->args[1], call->args[2]);
	else
		result = VMPL_DECLINED;
	if (locks)
		mutex_unlock(&file->f_pos_lock);
	return result;
}

/* @call is a private copy. @caller cannot exit, exec or change its credentials until we return. */
long vmpl_hot_io(struct task_struct *caller, const struct vmpl_hot_slot *call)
{
	unsigned int fd = call->args[0];
	long result = VMPL_DECLINED;
	struct mem_cgroup *cgroup;
	const struct cred *own;
	struct file *file;

	might_sleep();
	if (WARN_ON_ONCE(!(current->flags & PF_KTHREAD) || current->mm))
		return VMPL_DECLINED;
	if (call->number >= BITS_PER_LONG || !(VMPL_HOT_CALLS & BIT(call->number)))
		return VMPL_DECLINED;
	/* Another thread can unmap a buffer after we have looked, and so let a stack grow into it. */
	if (task_rlimit(caller, RLIMIT_AS) != RLIM_INFINITY)
		return VMPL_DECLINED;
	/* The only exported way into another task's table gives the next descriptor that is open. */
	scoped_guard(rcu)
		file = task_lookup_next_fdget_rcu(caller, &fd);
	if (!file)
		return VMPL_DECLINED;

	own = override_creds(rcu_dereference_protected(caller->cred, true));
	kthread_use_mm(caller->mm);
	cgroup = get_mem_cgroup_from_mm(caller->mm);
	set_active_memcg(cgroup);
	write_pkru(call->pkru);
	if (fd == (u32)call->args[0])
		result = serve(caller, file, call);
	set_active_memcg(NULL);
	mem_cgroup_put(cgroup);
	kthread_unuse_mm(caller->mm);
	revert_creds(own);
	/* Another thread may have closed it, and a worker has no return to user mode to finish that. */
	__fput_sync(file);
	return result;
}
