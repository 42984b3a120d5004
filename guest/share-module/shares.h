/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_SHARES_H
#define VMPL_SHARES_H

#include <linux/fs.h>

/* FUSE's own operations on regular files, which ours call. NULL until the first has been opened. */
extern const struct file_operations *fuse_file_ops;
extern const struct inode_operations *fuse_inode_ops;

bool is_shared_file(const struct file *file);

/* caches.c */
bool name_is_stale(const struct dentry *dentry);
void note_opened(struct inode *inode);
int refresh(const struct path *path);
void after_locking(struct file *file);
void before_unlocking(struct file *file);

/* locks.c */
int share_lock(struct file *file, int command, struct file_lock *lock);
int share_flock(struct file *file, int command, struct file_lock *lock);
int claim_for_mapping(struct file *file);

#endif
