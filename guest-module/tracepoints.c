// SPDX-License-Identifier: GPL-2.0
/* Attaches to Linux's tracepoints by name, since few of them are exported. */

#include <linux/tracepoint.h>

#include "tracepoints.h"

struct search {
	const char *name;
	struct tracepoint *found;
};

static void consider(struct tracepoint *candidate, void *data)
{
	struct search *search = data;

	if (!strcmp(candidate->name, search->name))
		search->found = candidate;
}

static struct tracepoint *find(const char *name)
{
	struct search search = { name };

	for_each_kernel_tracepoint(consider, &search);
	return search.found;
}

static void detach(const struct vmpl_tracepoint *list, const struct vmpl_tracepoint *end)
{
	for (; list != end && list->name; list++)
		tracepoint_probe_unregister(find(list->name), list->probe, NULL);
}

int vmpl_tracepoints_attach(const struct vmpl_tracepoint *list)
{
	for (const struct vmpl_tracepoint *each = list; each->name; each++) {
		struct tracepoint *found = find(each->name);
		int err = found ? tracepoint_probe_register(found, each->probe, NULL) : -ENOENT;

		if (err) {
			pr_err("cannot use the tracepoint %s (%pe)\n", each->name, ERR_PTR(err));
			detach(list, each);
			return err;
		}
	}
	return 0;
}

void vmpl_tracepoints_detach(const struct vmpl_tracepoint *list)
{
	detach(list, NULL);
}
