/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_SPACE_H
#define VMPL_SPACE_H

#include <linux/mmu_notifier.h>
#include <linux/xarray.h>

#include "fast-paths/pool.h"
#include "levels/level.h"
#include "memory/guess.h"
#include "observe/probe.h"

/* A process's memory as one sandbox's tasks see it. It lives as long as that memory does. */
struct vmpl_space {
	struct mmu_notifier notifier;
	struct hlist_node link;
	/* The memory itself, and each vCPU that keeps the root loaded while no task runs. */
	struct kref holders;
	u32 sandbox;
	/* The protection key of execute-only code, or zero if code is not protected. */
	unsigned int code_key;
	struct vmpl_shadow shadow;
	struct vmpl_probe_sites probes;
	struct vmpl_pool pool;
	/* By thread id: the range in which its last syscall may have put code. */
	struct xarray new_code;
	/* A thread has asked for a seccomp filter on all of them. */
	bool filtered;
	/* A thread may have begun to fork. Only a hint. */
	bool forking;
	/* The last anonymous mapping, which Linux may have merged with others. Only a hint. */
	unsigned long newest_start, newest_end;
	struct vmpl_guesses guesses;

	/* Under the level's lock: a range that covers all that Linux is now changing. */
	unsigned int changes;
	unsigned long change_start, change_end;

	struct rcu_head rcu;
};

struct vmpl_space *vmpl_space_find(u32 sandbox);
int vmpl_space_create(u32 sandbox, struct vmpl_level *level, unsigned int code_key);
void vmpl_space_put(struct vmpl_space *space);

static inline bool vmpl_space_is_changing(const struct vmpl_space *space, unsigned long address)
{
	lockdep_assert_held(&space->shadow.grants->lock);
	return space->changes && address >= space->change_start && address < space->change_end;
}

void vmpl_space_note_new_code(struct vmpl_space *space, unsigned long start, unsigned long size);
struct range vmpl_space_take_new_code(struct vmpl_space *space);

void vmpl_spaces_unmap(struct mm_struct *mm, unsigned long start, unsigned long end);

#endif
