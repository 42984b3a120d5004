/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_CHECKS_H
#define VMPL_CHECKS_H

#include "access/hooks.h"

#define VMPL_ACCESS_HOOKS 30

extern const struct vmpl_hook vmpl_access_hooks[];

#endif
