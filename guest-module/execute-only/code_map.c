// SPDX-License-Identifier: GPL-2.0
/*
 * Asks the supervisor which code pages of a file hold data, so that no ELF is parsed in the kernel.
 *
 * Anyone may be a supervisor, so an answer is only a bitmap of bounded size, and a query gives no
 * file that the supervisor could not open by itself.
 */

#include <linux/file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "execute-only/code_map.h"
#include "execute-only/kept.h"

/* Beyond this, the supervisor is asked again about the files that were not used for longest. */
#define REMEMBERED_MAPS 1024

void vmpl_code_maps_init(struct vmpl_code_maps *maps, wait_queue_head_t *changed)
{
	mutex_init(&maps->lock);
	hash_init(maps->by_version);
	INIT_LIST_HEAD(&maps->unanswered);
	INIT_LIST_HEAD(&maps->answered);
	maps->changed = changed;
}

static void free_map(struct kref *users)
{
	struct vmpl_code_map *map = container_of(users, struct vmpl_code_map, users);

	if (map->state == QUERY_QUEUED)
		path_put(&map->path);
	vmpl_kept_drop_all(&map->kept);
	kvfree(map->faulted);
	kvfree(map->readable);
	kfree(map);
}

void vmpl_code_map_put(struct vmpl_code_map *map)
{
	might_sleep();
	kref_put(&map->users, free_map);
}

void vmpl_code_maps_free(struct vmpl_code_maps *maps)
{
	struct vmpl_code_map *map, *next;

	list_splice(&maps->unanswered, &maps->answered);
	list_for_each_entry_safe(map, next, &maps->answered, link)
		vmpl_code_map_put(map);
}

static struct vmpl_file_version version_of(const struct inode *inode)
{
	return (struct vmpl_file_version){
		inode->i_sb->s_dev, inode->i_ino, i_size_read(inode),
		inode_get_ctime_sec(inode), inode_get_ctime_nsec(inode),
	};
}

static bool forget_oldest(struct vmpl_code_maps *maps)
{
	struct vmpl_code_map *map;

	lockdep_assert_held(&maps->lock);
	map = list_first_entry_or_null(&maps->answered, struct vmpl_code_map, link);
	if (!map)
		return false;
	list_del(&map->link);
	hash_del(&map->by_version);
	maps->count--;
	vmpl_code_map_put(map);
	return true;
}

/* Returns a reference to the map for @file, and queues a query if there was none. */
struct vmpl_code_map *vmpl_code_map_for(struct vmpl_code_maps *maps, struct file *file)
{
	struct vmpl_file_version version = version_of(file_inode(file));
	struct vmpl_code_map *map;

	guard(mutex)(&maps->lock);
	hash_for_each_possible(maps->by_version, map, by_version, version.inode) {
		if (!memcmp(&map->version, &version, sizeof(version))) {
			if (map->state == QUERY_ANSWERED)
				list_move_tail(&map->link, &maps->answered);
			kref_get(&map->users);
			return map;
		}
	}

	if (maps->last_id == U32_MAX || (maps->count == REMEMBERED_MAPS && !forget_oldest(maps)))
		return ERR_PTR(-ENFILE);
	map = kzalloc(sizeof(*map), GFP_KERNEL_ACCOUNT);
	if (!map)
		return ERR_PTR(-ENOMEM);
	map->id = ++maps->last_id;
	map->version = version;
	xa_init(&map->kept);
	map->state = QUERY_QUEUED;
	map->path = *file_user_path(file);
	path_get(&map->path);
	/* One for the list and one for the caller. */
	kref_init(&map->users);
	kref_get(&map->users);

	list_add_tail(&map->link, &maps->unanswered);
	hash_add(maps->by_version, &map->by_version, version.inode);
	maps->count++;
	WRITE_ONCE(maps->queued, maps->queued + 1);
	wake_up_interruptible(maps->changed);
	return map;
}

/* If the supervisor dies instead of answering, SIGKILL ends the wait. */
int vmpl_code_map_wait(struct vmpl_code_maps *maps, struct vmpl_code_map *map)
{
	return wait_event_interruptible(*maps->changed, vmpl_code_map_is_answered(map)) ? -EINTR : 0;
}

/* Moves the path of the oldest queued map to @path, and returns its id, or zero. */
static u32 dequeue(struct vmpl_code_maps *maps, struct path *path, struct vmpl_file_version *version)
{
	struct vmpl_code_map *map;

	guard(mutex)(&maps->lock);
	list_for_each_entry(map, &maps->unanswered, link) {
		if (map->state == QUERY_QUEUED) {
			map->state = QUERY_TAKEN;
			WRITE_ONCE(maps->queued, maps->queued - 1);
			*path = map->path;
			*version = map->version;
			return map->id;
		}
	}
	return 0;
}

/* With the supervisor's own rights: it must not get to read a program that it may only run. */
static struct file *open_for_supervisor(const struct path *path,
					const struct vmpl_file_version *version)
{
	const struct inode *inode = d_real_inode(path->dentry);
	int err = path_permission(path, MAY_READ);

	/* In an overlay, the path may by now lead to a copy that the program has changed. */
	if (inode->i_sb->s_dev != version->device || inode->i_ino != version->inode)
		return ERR_PTR(-ESTALE);
	return err ? ERR_PTR(err) :
		     dentry_open(path, O_RDONLY | O_LARGEFILE | O_NONBLOCK, current_cred());
}

int vmpl_code_maps_take_query(struct vmpl_code_maps *maps, struct vmpl_query __user *argument)
{
	struct file *file __free(fput) = NULL;
	struct vmpl_file_version version;
	struct vmpl_query query;
	struct path path;
	CLASS(get_unused_fd, fd)(O_CLOEXEC);

	if (fd < 0)
		return fd;
	query.file = dequeue(maps, &path, &version);
	if (!query.file)
		return -EAGAIN;
	file = open_for_supervisor(&path, &version);
	path_put(&path);

	query.fd = IS_ERR(file) ? VMPL_NO_FD : fd;
	if (copy_to_user(argument, &query, sizeof(query)))
		return -EFAULT;
	if (!IS_ERR(file))
		fd_install(take_fd(fd), no_free_ptr(file));
	return 0;
}

int vmpl_code_maps_answer(struct vmpl_code_maps *maps, const struct vmpl_answer *answer)
{
	size_t size = DIV_ROUND_UP((size_t)answer->pages, 8);
	unsigned long *faulted __free(kvfree) = NULL;
	u8 *readable __free(kvfree) = NULL;
	struct vmpl_code_map *map;

	if (answer->pages > VMPL_MAX_ANSWER_PAGES)
		return -EINVAL;
	readable = kvmalloc(size, GFP_KERNEL_ACCOUNT);
	faulted = kvzalloc(bitmap_size(answer->pages), GFP_KERNEL_ACCOUNT);
	if (!readable || !faulted)
		return -ENOMEM;
	if (copy_from_user(readable, u64_to_user_ptr(answer->readable), size))
		return -EFAULT;

	guard(mutex)(&maps->lock);
	list_for_each_entry(map, &maps->unanswered, link) {
		if (map->id == answer->file && map->state == QUERY_TAKEN) {
			map->readable = no_free_ptr(readable);
			map->faulted = no_free_ptr(faulted);
			map->pages = answer->pages;
			list_move_tail(&map->link, &maps->answered);
			smp_store_release(&map->state, QUERY_ANSWERED);
			wake_up_interruptible(maps->changed);
			return 0;
		}
	}
	return -ENOENT;
}
