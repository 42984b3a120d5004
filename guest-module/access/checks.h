/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_ACCESS_H
#define VMPL_ACCESS_H

#include "hooks.h"

#define VMPL_ACCESS_HOOKS 26

extern const struct vmpl_hook vmpl_access_hooks[];

#endif
