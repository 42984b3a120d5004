// SPDX-License-Identifier: GPL-2.0
/*
 * Orders to the enclave kernel, which has VMPL2 in the enclave image.
 *
 * It may have been taken over, so what it answers is copied once, and no page is freed on its word.
 */

#include <linux/mm.h>
#include <linux/percpu.h>
#include <asm/nospec-branch.h>
#include <asm/tsc.h>

#include "enclave/kernel.h"
#include "levels/level.h"
#include "levels/monitor.h"
#include "levels/proxy.h"
#include "task/run.h"
#include "task/state.h"

#define ENCLAVE_LEVEL 2

static struct vmpl_mailbox *mailboxes __ro_after_init;
/* It is used with interrupts off. */
static DEFINE_PER_CPU(struct vmpl_mailbox *, this_mailbox);

int __init vmpl_enclave_kernel_init(void)
{
	phys_addr_t unused;

	mailboxes = (void *)get_zeroed_page(GFP_KERNEL);
	if (!mailboxes)
		return -ENOMEM;
	guard(irq)();
	return vmpl_monitor_create_level(ENCLAVE_LEVEL, __pa(mailboxes), &unused);
}

int vmpl_enclave_kernel_start_cpu(void)
{
	u64 slot;
	int err = vmpl_monitor_start_vcpu(ENCLAVE_LEVEL, vmpl_state_cpu_number(), &slot);

	if (err)
		return err;
	if (slot >= VMPL_MAX_VCPUS)
		return -ERANGE;
	this_cpu_write(this_mailbox, &mailboxes[slot]);
	return 0;
}

/* The time counts as the caller's own. */
struct vmpl_outcome vmpl_enclave_kernel_ask(struct vmpl_order order)
{
	struct vmpl_mailbox *mailbox;
	struct vmpl_outcome outcome;
	u64 number;

	guard(irq)();
	mailbox = this_cpu_read(this_mailbox);
	number = READ_ONCE(mailbox->request) + 1;
	order.slice_ns = vmpl_slice_ns();
	order.tsc_aux = vmpl_state_cpu_number();
	order.tsc_khz = tsc_khz;
	mailbox->order = order;
	if (cpu_feature_enabled(X86_FEATURE_CLEAR_CPU_BUF))
		x86_clear_cpu_buffers();

	smp_store_release(&mailbox->request, number);
	do {
		vmpl_switch_to(ENCLAVE_LEVEL);
	} while (smp_load_acquire(&mailbox->done) != number);
	outcome = mailbox->outcome;
	barrier();
	vmpl_take_interrupts();
	return outcome;
}
