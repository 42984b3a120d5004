/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_PROBE_H
#define VMPL_PROBE_H

#include <linux/fs.h>
#include <linux/range.h>

#include "abi.h"

/* The instructions that a sandbox's supervisor watches. Entries are added and never changed. */
struct vmpl_probes {
	unsigned int count;
	struct {
		struct path path;
		u64 offset;
	} list[VMPL_MAX_PROBES];
};

/* Where they are in one address space: one more than the probe's number, above its address. */
struct vmpl_probe_sites {
	u64 sites[VMPL_MAX_PROBES];
	/* How many probes there were to look for. */
	unsigned int count;
};

/* These may sleep. */
int vmpl_probes_add(struct vmpl_probes *probes, const struct vmpl_probe *request);
void vmpl_probes_free(struct vmpl_probes *probes);
int vmpl_probes_locate(const struct vmpl_probes *probes, struct vmpl_probe_sites *sites,
		       struct range changed);

void vmpl_probes_arm(const struct vmpl_probe_sites *sites, struct vmpl_setting *setting);

#endif
