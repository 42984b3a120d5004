/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_HOT_IO_H
#define VMPL_HOT_IO_H

#include <linux/errno.h>
#include <linux/sched.h>

#include "abi.h"

/* A result that no call has: nothing has happened, and the caller must make the call itself. */
#define VMPL_DECLINED (-ENOIOCTLCMD)

long vmpl_hot_io(struct task_struct *caller, const struct vmpl_hot_slot *call);

#endif
