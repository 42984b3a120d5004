/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_PREFAULT_H
#define VMPL_PREFAULT_H

#include "memory/fault.h"

enum vmpl_fill vmpl_prefault(struct vmpl_space *space, unsigned long address, u32 access);

#endif
