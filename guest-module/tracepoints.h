/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_TRACEPOINTS_H
#define VMPL_TRACEPOINTS_H

/* One of Linux's tracepoints, and our function for it. A list of these ends with an empty one. */
struct vmpl_tracepoint {
	const char *name;
	void *probe;
};

/* These may sleep. Attaching does all of the list, or none. Detaching waits for no probe. */
int vmpl_tracepoints_attach(const struct vmpl_tracepoint *list);
void vmpl_tracepoints_detach(const struct vmpl_tracepoint *list);

#endif
