// SPDX-License-Identifier: GPL-2.0
/*
 * Brings up the lower levels. They stay until the guest stops.
 *
 * Each has a window: the part of every shadow, for CPL0 only, through which the proxy sees the few
 * pages of Linux's that it needs. Those are the run pages, the answers to CPUID and the compiled
 * policies.
 */

#include <linux/mem_encrypt.h>
#include <linux/mm.h>
#include <asm/msr.h>

#include "enclave/kernel.h"
#include "levels/level.h"
#include "levels/monitor.h"
#include "task/state.h"

struct vmpl_level vmpl_levels[VMPL_LEVEL_COUNT];
bool vmpl_rmp_execute_only __ro_after_init;
bool vmpl_has_enclaves __ro_after_init;

/* Maps @page for the proxy, at @offset in the window. */
int vmpl_level_map_window(struct vmpl_level *level, unsigned long offset, struct page *page,
			  unsigned int rights)
{
	u64 entry = PFN_PHYS(page_to_pfn(page)) | _PAGE_ENC | _PAGE_PRESENT | _PAGE_NX |
		    (rights & VMPL_RIGHT_WRITE ? _PAGE_RW : 0) | SHADOW_RIGHTS(rights);

	return vmpl_shadow_install(&level->window, offset, &entry, 1);
}

/* Makes an address space that holds the proxy and, so far, no program. */
int vmpl_level_init_shadow(struct vmpl_level *level, struct vmpl_shadow *shadow)
{
	int err = vmpl_shadow_init(shadow, &level->grants, P4D_SHIFT);

	if (err)
		return err;
	vmpl_shadow_link(shadow, VMPL_WINDOW_SLOT, vmpl_shadow_root(&level->window));
	vmpl_shadow_link(shadow, VMPL_PROXY_SLOT, level->proxy_table);
	err = vmpl_shadow_open(shadow);
	if (err)
		vmpl_shadow_free(shadow);
	return err;
}

/* Makes a run page, as page @number of the window. It is never freed. */
struct vmpl_run *__init vmpl_level_add_run_page(struct vmpl_level *level, unsigned int number)
{
	struct page *page = alloc_page(GFP_KERNEL | __GFP_ZERO);

	if (!page || vmpl_level_map_window(level, PFN_PHYS(number), page,
					   VMPL_RIGHT_READ | VMPL_RIGHT_WRITE))
		return NULL;
	return page_address(page);
}

static int __init create_level(struct vmpl_level *level)
{
	int err = vmpl_grants_init(&level->grants, level->vmpl) ?:
		  vmpl_shadow_init(&level->window, &level->grants, PUD_SHIFT);

	if (err)
		return err;
	scoped_guard(irq)
		err = vmpl_monitor_create_level(level->vmpl, vmpl_shadow_root(&level->window),
						&level->proxy_table);
	err = err ?: vmpl_shadow_open(&level->window);

	/* The host may run a proxy the moment that its vCPU starts, so every run page comes first. */
	for (unsigned int slot = 0; !err && slot < nr_cpu_ids; slot++) {
		level->run_by_slot[slot] = vmpl_level_add_run_page(level, slot);
		if (!level->run_by_slot[slot])
			return -ENOMEM;
	}
	return err;
}

/* What a failure leaves behind is not freed: the monitor may have handed it to a proxy. */
int __init vmpl_levels_init(void)
{
	u64 features;
	int err;

	scoped_guard(irq)
		err = vmpl_monitor_query(&features);
	if (err) {
		pr_err("not loading: the SVSM is not vmpl's monitor, version %u\n",
		       VMPL_PROTOCOL_VERSION);
		return err;
	}
	vmpl_rmp_execute_only = features & VMPL_FEATURE_EXECUTE_ONLY;
	vmpl_has_enclaves = features & VMPL_FEATURE_ENCLAVES;
	err = vmpl_has_enclaves ? vmpl_enclave_kernel_init() : 0;
	if (err) {
		pr_err("not loading: cannot start the enclave kernel (%pe)\n", ERR_PTR(err));
		return err;
	}

	for_each_level(level) {
		level->vmpl = VMPL_FIRST_LEVEL + (level - vmpl_levels);
		err = create_level(level);
		if (err) {
			pr_err("not loading: cannot create VMPL%u (%pe)\n", level->vmpl,
			       ERR_PTR(err));
			return err;
		}
	}
	return 0;
}

/* Starts the lower levels on the calling CPU. */
int vmpl_levels_start_cpu(void)
{
	unsigned int cpu = smp_processor_id();

	lockdep_assert_irqs_disabled();
	for_each_level(level) {
		u64 slot;
		int err = vmpl_monitor_start_vcpu(level->vmpl, vmpl_state_cpu_number(), &slot);

		if (err)
			return err;
		if (slot >= nr_cpu_ids)
			return -ERANGE;
		level->run_by_cpu[cpu] = level->run_by_slot[slot];
	}
	return vmpl_has_enclaves ? vmpl_enclave_kernel_start_cpu() : 0;
}
