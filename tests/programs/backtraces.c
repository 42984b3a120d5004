/* Unwinds to return addresses that have no unwind entry, and prints how many frames it finds. */
#include "case.h"

#include <execinfo.h>

static void trace(void)
{
	void *frames[64];

	printf("%d frames\n", backtrace(frames, 64));
}

static void trace_in_handler(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info, (void)context;
	trace();
}

/* In a static program, libgcc does not know the entry of _start. */
CASE(to_the_start)
{
	trace();
	handle(SIGUSR1, trace_in_handler, 0);
	CHECK(raise(SIGUSR1) == 0 && atexit(trace) == 0);
}

static void *trace_and_wait(void *unused)
{
	/* A thread that is cancelled in its write leaves the line to be written again. */
	CHECK(pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL) == 0);
	trace();
	CHECK(pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL) == 0);
	pause();
	return unused;
}

CASE(out_of_threads)
{
	pthread_t thread = start_thread(trace_and_wait, NULL);
	void *result;

	CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
	CHECK(result == PTHREAD_CANCELED);
	pthread_exit(NULL);
}

/* The return address is a function's first byte, and libgcc looks up the byte before. */
CASE(to_the_bottom_of_a_coroutine)
{
	static char stack[1 << 17];
	ucontext_t caller, coroutine;

	CHECK(getcontext(&coroutine) == 0);
	coroutine.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) };
	coroutine.uc_link = &caller;
	makecontext(&coroutine, trace, 0);
	CHECK(swapcontext(&caller, &coroutine) == 0);
}

static volatile bool stepping;

static void trace_and_step(int signal, siginfo_t *info, void *context)
{
	const greg_t trap_flag = 0x100;
	greg_t *flags = &registers_of(context)[REG_EFL];
	void *frames[64];

	(void)signal, (void)info;
	CHECK(backtrace(frames, 64) > 2);
	*flags = stepping ? *flags | trap_flag : *flags & ~trap_flag;
}

/* As a profiler's signal can, it stops in _init and in the PLT. */
CASE(from_every_instruction_of_the_stubs)
{
	extern void _init(void);

	trace();
	handle(SIGTRAP, trace_and_step, 0);
	stepping = true;
	__asm__ volatile("int3" : : : "memory");
	_init();
	CHECK(strlen(program_invocation_name) > 1);
	stepping = false;
}

/*
 * Like musl's, it has no unwind entry, so libgcc must know it by its bytes. That makes its page
 * readable under "auto", so it has one to itself.
 */
__asm__(".pushsection .own_return, \"ax\"; .balign 4096; .cfi_startproc; ret; .cfi_endproc\n"
	"nop; own_return: mov $15, %rax; syscall; .popsection");

CASE(through_a_signal_return_without_an_entry)
{
	extern void own_return(void);
	const unsigned long has_restorer = 0x04000000;
	unsigned long action[4] = { (uintptr_t)trace_in_handler, has_restorer, (uintptr_t)own_return };

	CHECK(syscall(SYS_rt_sigaction, SIGUSR1, action, NULL, 8) == 0 && raise(SIGUSR1) == 0);
}
