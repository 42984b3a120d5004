// SPDX-License-Identifier: GPL-2.0
/* Attaches to Linux's tracepoints by name, since few of them are exported. */

#include <linux/tracepoint.h>

#include "observe/trace.h"
#include "tracepoints.h"

static void detach(const struct vmpl_tracepoint *list, const struct vmpl_tracepoint *end)
{
	for (; list != end && list->name; list++)
		tracepoint_probe_unregister(vmpl_find_tracepoint(list->name), list->probe, NULL);
	tracepoint_synchronize_unregister();
}

int vmpl_tracepoints_attach(const struct vmpl_tracepoint *list)
{
	for (const struct vmpl_tracepoint *each = list; each->name; each++) {
		struct tracepoint *found = vmpl_find_tracepoint(each->name);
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
