// SPDX-License-Identifier: GPL-2.0
/*
 * Requests to this CPU's proxy.
 *
 * The proxy may have been taken over, and can then write its run page from any vCPU at any time. So
 * what it answers is copied once, and only the copy is used. Its verdict on a syscall is believed:
 * the module has no policy of its own.
 */

#include <linux/mem_encrypt.h>
#include <linux/moduleparam.h>
#include <asm/nospec-branch.h>
#include <asm/pkru.h>
#include <asm/unistd.h>

#include "fast-paths/offer.h"
#include "levels/monitor.h"
#include "levels/proxy.h"
#include "task/state.h"

/* About the shortest whose exits, at their published cost, take less than 1% of a processor. */
static unsigned int slice_us = 1250;
module_param(slice_us, uint, 0644);
MODULE_PARM_DESC(slice_us, "How long Linux's interrupts may wait while a confined task runs");

/* Linux's clock needs to hear of every tick. */
u32 vmpl_slice_ns(void)
{
	return clamp_t(u64, (u64)READ_ONCE(slice_us) * NSEC_PER_USEC, 250 * NSEC_PER_USEC,
		       TICK_NSEC / 2);
}

static struct vmpl_run *this_run_page(const struct vmpl_sandbox *sandbox)
{
	lockdep_assert_irqs_disabled();
	return sandbox->level->run_by_cpu[smp_processor_id()];
}

static void record(struct vmpl_events *events, struct vmpl_event *event, u32 mode)
{
	bool inspect = mode & VMPL_MODE_INSPECT ||
		       (mode & VMPL_MODE_INSPECT_SOCKET && event->number == __NR_socket);

	if (inspect)
		vmpl_events_charge(events);
	vmpl_events_record(events, event, inspect || event->action == VMPL_ACTION_PROBE);
}

static struct vmpl_exit request(struct vmpl_sandbox *sandbox, struct vmpl_run *run, u64 work)
{
	u32 mode = READ_ONCE(run->setting.mode);
	u64 number = READ_ONCE(run->done) + 1;
	struct vmpl_exit exit;

	run->work = work;
	run->setting.filter = vmpl_sandbox_filter_address(sandbox);
	run->setting.filter_size = sandbox->filter_size;

	/* The diversion skipped this part of Linux's way out. */
	if (cpu_feature_enabled(X86_FEATURE_CLEAR_CPU_BUF))
		x86_clear_cpu_buffers();

	smp_store_release(&run->request, number);
	do {
		vmpl_switch_to(sandbox->level->vmpl);
	} while (smp_load_acquire(&run->done) != number);

	exit = run->exit;
	barrier();
	if (exit.reason == VMPL_EXIT_KILL)
		vmpl_sandbox_end(sandbox);
	for (u64 i = 0; i < min_t(u64, exit.event_count, VMPL_EVENT_CAPACITY); i++) {
		struct vmpl_event event = run->events[i];

		barrier();
		event.result = READ_ONCE(run->regs.rsp);
		record(&sandbox->events, &event, mode);
	}
	return exit;
}

/*
 * Has the proxy run the current task. Returns false if what comes back is no task. It may sleep
 * once it has the task back, and afterwards @sandbox may be gone.
 */
bool vmpl_proxy_run(struct vmpl_sandbox *sandbox, struct vmpl_space *space, struct pt_regs *regs,
		    struct vmpl_exit *exit)
{
	struct vmpl_run *run = this_run_page(sandbox);
	unsigned int key = space->code_key;
	struct vmpl_offer offer;
	bool sound;

	run->setting.root = vmpl_shadow_root(&space->shadow) | sme_me_mask;
	run->setting.closed_keys = key ? PKRU_AD_BIT << key * PKRU_BITS_PER_PKEY : 0;
	run->setting.slice_ns = vmpl_slice_ns();
	run->setting.mode = vmpl_events_mode(&sandbox->events);
	vmpl_state_describe_cpu(&run->setting);
	vmpl_probes_arm(&space->probes, &run->setting);
	offer = vmpl_offer_make(sandbox, space, &run->setting);
	vmpl_state_save(run, regs);

	atomic_inc(&space->shadow.users);
	smp_mb__after_atomic();
	*exit = request(sandbox, run, VMPL_WORK_RUN);
	atomic_dec(&space->shadow.users);

	sound = vmpl_state_restore(run, regs);
	vmpl_offer_end(offer, sandbox, space, regs, exit);
	return sound;
}

/* Returns zero if the syscall that Linux is about to run may go ahead, or else its result. */
long vmpl_proxy_judge(struct vmpl_sandbox *sandbox, const struct pt_regs *regs)
{
	struct vmpl_run *run = this_run_page(sandbox);
	long result;

	memcpy(&run->regs.gprs, regs, sizeof(run->regs.gprs));
	run->regs.gprs.rax = regs->orig_ax;
	run->regs.rip = regs->ip;
	/* A trace has had the call once, and may be judged again only because the task has slept. */
	run->setting.mode = 0;
	if (request(sandbox, run, VMPL_WORK_JUDGE).reason == VMPL_EXIT_SYSCALL)
		return 0;
	result = READ_ONCE(run->regs.gprs.rax);
	return IS_ERR_VALUE(result) ? result : -ENOSYS;
}
