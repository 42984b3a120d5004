/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_USAGE_H
#define VMPL_USAGE_H

#include <linux/workqueue.h>

#include "abi.h"
#include "tracepoints.h"

struct vmpl_sandbox;

/* The processor time and the disk that a sandbox has used. A limit of zero is none. */
struct vmpl_usage {
	struct vmpl_sandbox *sandbox;
	u64 cpu_limit, disk_limit;
	atomic64_t cpu_ns, written;
	/* The VMPL_STATUS_* bit of the limit that was reached first. */
	u32 reached;
	/* Ends the sandbox when one is. */
	struct delayed_work enforcer;
};

extern const struct vmpl_tracepoint vmpl_usage_tracepoints[];

/* These may sleep. */
struct vmpl_usage *vmpl_usage_create(struct vmpl_sandbox *sandbox, const struct vmpl_create *request);
void vmpl_usage_stop(struct vmpl_usage *usage);

/* These do not. */
void vmpl_usage_start(struct vmpl_usage *usage);
void vmpl_usage_charge(u32 id, u64 ns);
int vmpl_usage_write(struct vmpl_usage *usage, const struct inode *inode, u64 bytes);

#endif
