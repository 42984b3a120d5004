/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_CODE_MAP_H
#define VMPL_CODE_MAP_H

#include <linux/fs.h>
#include <linux/hashtable.h>
#include <linux/kref.h>

#include "abi.h"

/* Which pages of one version of one file stay readable. The answer never changes. */
struct vmpl_code_map {
	struct kref users;
	struct list_head link;
	struct hlist_node by_version;
	u32 id;
	struct vmpl_file_version {
		u64 device, inode, size, changed_seconds, changed_nanoseconds;
	} version;

	enum { QUERY_QUEUED, QUERY_TAKEN, QUERY_ANSWERED } state;
	/* Held while queued. */
	struct path path;
	u8 *readable;
	u32 pages;

	/* By page: the copies that the sandbox has run. See kept.c. */
	struct xarray kept;
	/* A bit for each of the pages: it is readable, and a task has had it. */
	unsigned long *faulted;

	/* The file system's own, for the readable pages. */
	const struct vm_operations_struct *file_ops;
};

/* The code maps of one sandbox. */
struct vmpl_code_maps {
	/* Guards all below, and each map until it is answered. */
	struct mutex lock;
	DECLARE_HASHTABLE(by_version, 7);
	/* In the order of the queries, and of the last use. */
	struct list_head unanswered, answered;
	unsigned int count, queued;
	u32 last_id;
	/* Woken for each query and each answer. */
	wait_queue_head_t *changed;
};

/* These may sleep. */
void vmpl_code_maps_init(struct vmpl_code_maps *maps, wait_queue_head_t *changed);
void vmpl_code_maps_free(struct vmpl_code_maps *maps);
struct vmpl_code_map *vmpl_code_map_for(struct vmpl_code_maps *maps, struct file *file);
int vmpl_code_map_wait(struct vmpl_code_maps *maps, struct vmpl_code_map *map);
void vmpl_code_map_put(struct vmpl_code_map *map);
int vmpl_code_maps_take_query(struct vmpl_code_maps *maps, struct vmpl_query __user *argument);
int vmpl_code_maps_answer(struct vmpl_code_maps *maps, const struct vmpl_answer *answer);

static inline bool vmpl_code_map_is_answered(const struct vmpl_code_map *map)
{
	return smp_load_acquire(&map->state) == QUERY_ANSWERED;
}

static inline bool vmpl_code_map_protects(const struct vmpl_code_map *map, pgoff_t page)
{
	return page >= map->pages || !(map->readable[page / 8] & BIT(page % 8));
}

#endif
