// SPDX-License-Identifier: GPL-2.0
/*
 * Hotcalls: the program runs on a spare CPU, and its task stays in Linux and serves its own syscalls
 * and faults. Neither CPU changes level.
 *
 * The task waits for the program with interrupts off, as if this CPU were in the level. So Linux can
 * neither preempt the task, nor signal it, nor complete an IPI or a grace period on this CPU, until
 * the program has stopped. rseq, membarrier and the life of a sandbox all rest on that. The program
 * also sees this CPU's number.
 *
 * Most calls need only the general registers. The rest of the task's state stays in the run page
 * until Linux needs it: for a call that reads or changes it, a signal, or a context switch.
 */

#include <linux/sched/signal.h>
#include <asm/pkru.h>
#include <asm/trapnr.h>
#include <asm/unistd.h>

#include "fast-paths/hotcall.h"
#include "fast-paths/spare.h"
#include "levels/ipi.h"
#include "levels/proxy.h"
#include "task/mark.h"
#include "task/state.h"

/*
 * What a switch costs differs widely between hosts, so the figures here are in round trips, as
 * vmpl_round_trip_cycles() has measured them. A space is worth a spare after BURST exits in a row that
 * came FREQUENT or less apart on average, since switches then take over 3% of its time.
 */
#define BURST 16
#define FREQUENT 32

/*
 * Whether hotcalls pay is kept as a balance, in cycles. A call earns a round trip, less twice the
 * time that the spare took to pick it up, since the way back is the same. That is long when the
 * host does not run both vCPUs at once. Waking a spare and giving it back costs about ASK_COST.
 */
#define ASK_COST 16
/* The balance also earns one part in this many of the time that passes, which bounds the loss. */
#define ALLOWANCE 100
#define MAX_BALANCE_MS 16
/*
 * The least balance with which a spare is asked for. A host may wake it on our own core, and take
 * a tick or two to move it. With no reserve for that, every attempt would end before it could pay.
 */
#define RESERVE_MS 8

/* Most programs make their next call within this many spins, and then need no interrupt. */
#define SPINS_BEFORE_INTERRUPT 256
/* How long a request waits for a spare that is busy with Linux's interrupts. */
#define PATIENCE 16

struct home {
	struct vmpl_link links[VMPL_LEVEL_COUNT];
	/* The one that the current task has used, or NULL. */
	struct vmpl_link *used;
	/* The page that has the current task's extended state, or NULL if the CPU has it. */
	struct vmpl_run *state_in;
	/* What the proxy has loaded, if state_in is set. */
	struct vmpl_setting setting;
	u32 pkru;

	/* The exits of one space, which is only compared, and the TSC when their burst began. */
	const struct vmpl_space *counted;
	u64 burst_began;
	unsigned int exits;

	s64 balance;
};

static DEFINE_PER_CPU_ALIGNED(struct home, homes);

/* Gives the CPU the task's extended state. Fails if that is, or ever was, an impossible one. */
bool vmpl_hotcall_settle(void)
{
	struct vmpl_run *run = this_cpu_read(homes.state_in);

	lockdep_assert_irqs_disabled();
	if (run) {
		this_cpu_write(homes.state_in, NULL);
		/* A signal cannot be sent from the scheduler. */
		if (!(current->flags & PF_EXITING) && !vmpl_state_restore_extended(run, false))
			set_bit(VMPL_MARK_STATE_LOST, vmpl_mark(current));
	}
	return !test_bit(VMPL_MARK_STATE_LOST, vmpl_mark(current));
}

/* Both tracepoints fire with interrupts off, before Linux looks at the current task's registers. */
static void on_switch(void *unused, bool preempt, struct task_struct *prev, struct task_struct *next,
		      unsigned int state)
{
	struct vmpl_link *used = this_cpu_read(homes.used);

	if (!used)
		return;
	this_cpu_write(homes.used, NULL);
	vmpl_spare_pause(used);
	vmpl_hotcall_settle();
}

static void on_signal(void *unused, int signal, struct kernel_siginfo *info, struct k_sigaction *action)
{
	vmpl_hotcall_settle();
}

const struct vmpl_tracepoint vmpl_hotcall_tracepoints[] = {
	{ "sched_switch", on_switch },
	{ "signal_deliver", on_signal },
	{}
};

static bool needs_extended_state(const struct vmpl_exit *exit, u32 number)
{
	if (exit->reason != VMPL_EXIT_SYSCALL)
		return exit->reason != VMPL_EXIT_EXCEPTION || exit->vector != X86_TRAP_PF;
	switch (number) {
	case __NR_clone:
	case __NR_clone3:
	case __NR_fork:
	case __NR_vfork:
	case __NR_execve:
	case __NR_execveat:
	case __NR_rt_sigreturn:
	case __NR_arch_prctl:
	case __NR_modify_ldt:
	case __NR_set_thread_area:
		return true;
	}
	/* We know nothing of later calls. */
	return number > __NR_mseal;
}

static void earn(struct home *home, s64 cycles)
{
	s64 most = (s64)tsc_khz * MAX_BALANCE_MS;

	home->balance = clamp(home->balance + cycles, -most / 2, most);
}

/* Counts a call that has cost @space a round trip, and asks for a spare after a burst of them. */
void vmpl_hotcall_missed(struct vmpl_level *level, const struct vmpl_space *space)
{
	struct home *home = this_cpu_ptr(&homes);
	bool same = home->counted == space;
	s64 trip = vmpl_round_trip_cycles();
	u64 now, took;

	if (same && ++home->exits < BURST)
		return;
	now = rdtsc();
	took = now - home->burst_began;
	earn(home, took / ALLOWANCE);
	home->counted = space;
	home->burst_began = now;
	home->exits = 0;
	if (same && took < BURST * FREQUENT * trip && home->balance >= (s64)tsc_khz * RESERVE_MS &&
	    vmpl_spare_ask(&home->links[level - vmpl_levels]))
		earn(home, -ASK_COST * trip);
}

/* Linux's memcmp() is a call, and on some kernels goes byte by byte. */
static bool is_same(const struct vmpl_setting *one, const struct vmpl_setting *other)
{
	const u64 *a = (const u64 *)one, *b = (const u64 *)other;
	u64 difference = 0;

#pragma GCC unroll 32
	for (unsigned int i = 0; i < sizeof(*one) / sizeof(u64); i++)
		difference |= a[i] ^ b[i];
	return !difference;
}

/* Returns the request's number, or zero if the task's state is lost. */
static u64 post(struct home *home, struct vmpl_run *run, const struct vmpl_setting *setting,
		const struct pt_regs *regs)
{
	u64 number = READ_ONCE(run->done) + 1, work = VMPL_WORK_RESUME;

	if (home->state_in != run || home->pkru != rdpkru() ||
	    !is_same(&home->setting, setting)) {
		if (!vmpl_hotcall_settle())
			return 0;
		run->setting = home->setting = *setting;
		vmpl_state_save_extended(run);
		work = VMPL_WORK_RUN;
	}
	vmpl_state_save_general(run, regs);
	run->work = work;
	smp_store_release(&run->request, number);
	return number;
}

/* Fails if the request has been withdrawn. The proxy began its last one at @picked_up_at. */
static bool await(struct vmpl_link *link, struct vmpl_space *space, u64 number, u64 posted_at,
		  u64 picked_up_at)
{
	struct vmpl_run *run = link->run;
	bool interrupted = false;

	for (unsigned int spins = 1; smp_load_acquire(&run->done) != number; spins++) {
		cpu_relax();
		if (likely(spins % SPINS_BEFORE_INTERRUPT))
			continue;
		if ((READ_ONCE(link->space) != space ||
		     rdtsc() - posted_at > PATIENCE * vmpl_round_trip_cycles()) &&
		    vmpl_spare_withdraw(link, number))
			return false;
		/* The proxy ignores an interrupt that comes before it has begun. */
		if (!interrupted && READ_ONCE(run->picked_up_at) != picked_up_at &&
		    (vmpl_ipi_is_due(smp_processor_id()) || vmpl_ipi_is_due(link->cpu))) {
			vmpl_proxy_interrupt(link->level, link->cpu);
			interrupted = true;
		}
	}
	return true;
}

/* Has a spare run the task, and returns the page with its exit. NULL if the task has not run. */
struct vmpl_run *vmpl_hotcall_run(struct vmpl_level *level, struct vmpl_space *space,
				  const struct vmpl_setting *setting, const struct pt_regs *regs)
{
	struct home *home = this_cpu_ptr(&homes);
	struct vmpl_link *link = &home->links[level - vmpl_levels];
	u64 number, posted_at, last_pick_up;
	bool done;
	s64 delay;

	lockdep_assert_irqs_disabled();
	if (!vmpl_spare_serves(link, space))
		return NULL;
	home->used = link;
	last_pick_up = READ_ONCE(link->run->picked_up_at);
	number = post(home, link->run, setting, regs);
	if (!number)
		return NULL;
	posted_at = rdtsc();
	done = await(link, space, number, posted_at, last_pick_up);

	/* A short wait for Linux's interrupts is one that the task would have had on its own CPU. */
	if (done)
		delay = 2 * (READ_ONCE(link->run->picked_up_at) -
			     max(posted_at, READ_ONCE(link->entered_at)));
	else
		delay = rdtsc() - posted_at;
	earn(home, -clamp(delay, 0, S32_MAX));
	if (unlikely(home->balance < 0))
		vmpl_spare_dismiss(link);
	return done ? link->run : NULL;
}

/* Takes the task back from @run. */
void vmpl_hotcall_return(struct vmpl_run *run, struct pt_regs *regs, const struct vmpl_exit *exit)
{
	struct home *home = this_cpu_ptr(&homes);

	lockdep_assert_irqs_disabled();
	if (exit->reason != VMPL_EXIT_YIELD) {
		WRITE_ONCE(home->used->calls, home->used->calls + 1);
		earn(home, vmpl_round_trip_cycles());
	}
	vmpl_state_restore_general(run, regs);
	/* Linux obeys the keys when it copies. */
	home->pkru = exit->pkru;
	write_pkru(home->pkru);
	home->state_in = run;
	if (needs_extended_state(exit, regs->ax))
		vmpl_hotcall_settle();
}

int __init vmpl_hotcalls_init(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		for_each_level(level) {
			struct vmpl_link *link = &per_cpu(homes, cpu).links[level - vmpl_levels];

			link->level = level;
			link->page = VMPL_HOTCALL_PAGES + cpu;
			link->run = vmpl_level_add_run_page(level, link->page);
			if (!link->run)
				return -ENOMEM;
		}
	}
	return 0;
}
