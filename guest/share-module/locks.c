// SPDX-License-Identifier: GPL-2.0
/*
 * Each lock is taken twice: on the host, and then in this kernel's own table. The table gives the
 * guest's processes Linux's usual rules, such as release on close and detection of deadlocks.
 *
 * The host is never asked to wait, because virtio-fs cannot interrupt a request.
 */

#include <linux/filelock.h>
#include <linux/sched/signal.h>

#include "shares.h"

/* Added to a lock's type. The server then keeps everybody outside this guest from the file's locks. */
#define LOCK_MAPPED 0x40
/* How often a task asks again for a lock that is held outside the guest. */
#define RETRY (HZ / 100)

/* Keeps the host and the table in step. Taken inside mmap_lock. */
static DEFINE_MUTEX(changing);

static bool is_posix(const struct file_lock *lock)
{
	return lock->c.flc_flags & FL_POSIX;
}

/* Whether the file is claimed, and stays so through another lock of the same owner. */
static bool stays_claimed(struct file *file, const struct file_lock *lock)
{
	struct file_lock_context *table = locks_inode_context(file_inode(file));
	struct file_lock *held;

	if (!table || !is_posix(lock) || !mapping_writably_mapped(file->f_mapping))
		return false;
	guard(spinlock)(&table->flc_lock);
	for_each_file_lock(held, &table->flc_posix) {
		if (held->c.flc_owner == lock->c.flc_owner &&
		    (held->fl_start < lock->fl_start || held->fl_end > lock->fl_end))
			return true;
	}
	return false;
}

static int try_lock(struct file *file, struct file_lock *lock)
{
	unsigned char type = lock->c.flc_type;
	int err;

	guard(mutex)(&changing);
	if (!is_posix(lock)) {
		err = fuse_file_ops->flock(file, F_SETLK, lock);
	} else {
		if (type != F_UNLCK && mapping_writably_mapped(file->f_mapping))
			lock->c.flc_type |= LOCK_MAPPED;
		err = fuse_file_ops->lock(file, F_SETLK, lock);
		if (err && type != F_UNLCK) {
			lock->c.flc_type = type;
			return err;
		}
	}
	/* A flock that fails to change its type is lost, on the host too. */
	lock->c.flc_type = err ? F_UNLCK : type;
	err = locks_lock_file_wait(file, lock) ?: err;
	lock->c.flc_type = type;
	return err;
}

/* Until the lock is worth another try. */
static int wait_for(struct file *file, struct file_lock *lock)
{
	unsigned long start = jiffies;
	int err;

	/* Waits for the holders in the guest, and takes nothing. */
	lock->c.flc_flags |= FL_ACCESS | FL_SLEEP;
	err = locks_lock_file_wait(file, lock);
	lock->c.flc_flags &= ~(FL_ACCESS | FL_SLEEP);
	if (err)
		return err;
	if (jiffies == start)
		schedule_timeout_interruptible(RETRY);
	return signal_pending(current) ? -ERESTARTSYS : 0;
}

static int unlock(struct file *file, struct file_lock *lock)
{
	/* Or two threads could each count on the other's lock to stay. Taken outside mmap_lock. */
	static DEFINE_MUTEX(unlocking);

	guard(mutex)(&unlocking);
	if (!stays_claimed(file, lock))
		before_unlocking(file);
	return try_lock(file, lock);
}

int share_flock(struct file *file, int command, struct file_lock *lock)
{
	bool waits = lock->c.flc_flags & FL_SLEEP;
	bool is_private;
	int err;

	if (!smp_load_acquire(&fuse_file_ops))
		return -ENOLCK;
	lock->c.flc_flags &= ~FL_SLEEP;
	if (lock->c.flc_type == F_UNLCK)
		return unlock(file, lock);
	/* Then nobody else can have had a lock, or get one now. That spares SQLite's WAL the cost. */
	is_private = stays_claimed(file, lock);
	/* The lock may replace a stronger one. */
	if (!is_private)
		before_unlocking(file);
	while ((err = try_lock(file, lock)) == -EAGAIN && waits) {
		err = wait_for(file, lock);
		if (err)
			break;
	}
	if (!err && !is_private)
		after_locking(file);
	return err;
}

int share_lock(struct file *file, int command, struct file_lock *lock)
{
	unsigned char type = lock->c.flc_type;

	if (command == F_CANCELLK)
		return 0;
	if (command != F_GETLK)
		return share_flock(file, command, lock);
	posix_test_lock(file, lock);
	if (lock->c.flc_type != F_UNLCK || type == F_UNLCK)
		return 0;
	lock->c.flc_type = type;
	return fuse_file_ops->lock(file, F_GETLK, lock);
}

/* For a file that is locked before it is mapped. Fails if it is locked outside the guest too. */
int claim_for_mapping(struct file *file)
{
	struct file_lock_context *table;
	struct file_lock nothing;
	int err;

	guard(mutex)(&changing);
	table = locks_inode_context(file_inode(file));
	if (!table || list_empty_careful(&table->flc_posix))
		return 0;
	locks_init_lock(&nothing);
	nothing.c.flc_type = F_UNLCK | LOCK_MAPPED;
	err = fuse_file_ops->lock(file, F_SETLK, &nothing);
	return err == -EAGAIN ? -EBUSY : err;
}
