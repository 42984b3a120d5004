/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_TRACE_H
#define VMPL_TRACE_H

#include "observe/events.h"

/* For every sandbox, in this order. The second is optional. */
int vmpl_trace_start(const struct vmpl_events *events);
int vmpl_trace_watch(struct vmpl_events *events, const struct vmpl_failures __user *argument);
void vmpl_trace_stop(const struct vmpl_events *events);

/* Records an event of the current task, if its sandbox is traced or watches for it. */
void vmpl_trace(struct vmpl_event *event);
void vmpl_trace_return(const struct pt_regs *regs, long result);

#endif
