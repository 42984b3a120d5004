// SPDX-License-Identifier: GPL-2.0
/* Roles that give the enclave kernel orders which vmpl's module never would. */

#include <linux/kprobes.h>
#include <linux/mm.h>
#include <linux/prandom.h>
#include <linux/workqueue.h>
#include <asm/sev.h>

#include "roles.h"

#define CREATE 3
#define RUN_CARRIER 4
#define DESTROY 5
#define EXIT_REFUSED 17

struct order {
	u32 work, enclave, carrier, slice_ns, tsc_aux, tsc_khz;
	u64 value;
};

struct outcome {
	u32 exit, flags;
	u64 value;
};

/* The address of vmpl_enclave_kernel_ask(). */
static unsigned long ask;
module_param(ask, ulong, 0);
/* Also destroy enclaves, and answer their carriers with nonsense. */
static bool wild;
module_param(wild, bool, 0);

static atomic_t obeyed, refused;

static void order_from_this_cpu(struct work_struct *unused)
{
	struct rnd_state state;

	prandom_seed_state(&state, 2 * seed + raw_smp_processor_id());
	for (unsigned int i = 0; i < 400; i++) {
		u32 bits = prandom_u32_state(&state), noise = prandom_u32_state(&state);
		struct order order = {
			.work = bits & 3 ? RUN_CARRIER : noise % (wild ? DESTROY + 2 : DESTROY),
			.enclave = bits & 0x1c ? 0 : noise >> noise % 32,
			.carrier = bits & 0xe0 ? 0 : noise >> 8 >> noise % 32,
			.value = wild ? (u64)noise << noise % 33 : 0,
		};
		struct outcome outcome = ((struct outcome (*)(struct order))ask)(order);

		atomic_inc(outcome.exit == EXIT_REFUSED ? &refused : &obeyed);
		cond_resched();
	}
}

/* Both CPUs go for the first enclave at once, and mostly for its first carrier. */
int give_orders(void)
{
	static struct work_struct work[2];

	for (unsigned int cpu = 0; cpu < ARRAY_SIZE(work); cpu++) {
		INIT_WORK(&work[cpu], order_from_this_cpu);
		queue_work_on(cpu, system_long_wq, &work[cpu]);
	}
	for (unsigned int cpu = 0; cpu < ARRAY_SIZE(work); cpu++)
		flush_work(&work[cpu]);
	pr_notice("bad-linux: %d %d\n", atomic_read(&obeyed), atomic_read(&refused));
	return 0;
}

/* The next enclave is offered its first run, two rings, and then more runs. This one is forged. */
static unsigned int forged;
module_param(forged, uint, 0);
/* In its place: an earlier offer, by its number, or an address. By default, pages of our own. */
static unsigned long instead = ULONG_MAX;
module_param(instead, ulong, 0);

static u64 offers[8];
static unsigned int offer_count;
static u8 *own;

static int before_order(struct kprobe *probe, struct pt_regs *regs)
{
	struct order *order = (void *)kernel_stack_pointer(regs) + sizeof(long);

	if (!order->value || offer_count == ARRAY_SIZE(offers))
		return 0;
	offers[offer_count] = order->value;
	if (offer_count++ == forged)
		order->value = instead < forged ? offers[instead] : instead == ULONG_MAX ? __pa(own) : instead;
	return 0;
}

static struct kprobe forger = { .symbol_name = "vmpl:vmpl_enclave_kernel_ask", .pre_handler = before_order };

static int adjust_own(unsigned long attributes)
{
	int failure = 0;

	for (unsigned int i = 0; i < RUN_PAGES; i++)
		failure |= rmpadjust((unsigned long)own + i * PAGE_SIZE, RMP_PG_SIZE_4K, attributes);
	return failure;
}

/* VMPL2 can use our pages, since we pass our rights down. It must not conclude that they are its own. */
int forge_offer(void)
{
	own = (void *)__get_free_pages(GFP_KERNEL | __GFP_ZERO, ilog2(RUN_PAGES));
	return own && !adjust_own(READ_WRITE_FOR(2)) ? register_kprobe(&forger) : -EIO;
}

void stop_forging(void)
{
	unregister_kprobe(&forger);
	pr_notice("bad-linux: %d\n", !!memchr_inv(own, 0, RUN_PAGES * PAGE_SIZE));
	if (!adjust_own(2))
		free_pages((unsigned long)own, ilog2(RUN_PAGES));
}
