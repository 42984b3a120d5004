/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_DONATION_H
#define VMPL_DONATION_H

#include <linux/mm_types.h>
#include <linux/xarray.h>

#include "abi.h"

#define VMPL_RINGS 2

/* The memory that one enclave has of Linux's. */
struct vmpl_donations {
	/* The first page of each donated run, by its address over VMPL_RUN_SIZE. */
	struct xarray runs;
	struct page *rings[VMPL_RINGS];
	/* The runs count as resident here, so that ps and the OOM killer see them. */
	struct mm_struct *mm;
};

void vmpl_donations_init(struct vmpl_donations *donations);
void vmpl_donations_free(struct vmpl_donations *donations);
int vmpl_lend_rings(struct vmpl_donations *donations);
phys_addr_t vmpl_donate_run(struct vmpl_donations *donations);
void vmpl_reclaim_run(struct vmpl_donations *donations, phys_addr_t address);

#endif
