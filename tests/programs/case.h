/*
 * A program made of cases. With no argument it lists them, and with a name it runs that one.
 * A case checks what it can foresee and prints the rest, so that two runs can be compared.
 */
#ifndef CASE_H
#define CASE_H

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define PAGE 4096UL
#define MIB (1UL << 20)
#define RW (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

#define CHECK(condition) do { \
	if (!(condition)) { \
		fprintf(stderr, "%s:%d: not so: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
		_exit(1); \
	} \
} while (0)

struct test_case {
	const char *name;
	void (*run)(void);
};

#define CASE(name) \
	static void name(void); \
	static const struct test_case name##_case __attribute__((used, section("cases"))) = { #name, name }; \
	static void name(void)

static inline void *map(size_t size, int protection, int flags, int fd)
{
	void *memory = mmap(NULL, size, protection, flags, fd, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

/* How often to repeat work that is there to be counted. */
static inline size_t repetitions(void)
{
	return getenv("TIMES") ? atoi(getenv("TIMES")) : 1;
}

static inline int temporary_file(size_t size)
{
	int fd = open("/tmp", O_TMPFILE | O_RDWR, 0700);

	CHECK(fd >= 0 && ftruncate(fd, size) == 0);
	return fd;
}

static inline void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags)
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags };

	CHECK(sigaction(signal, &action, NULL) == 0);
}

static inline greg_t *registers_of(void *context)
{
	return ((ucontext_t *)context)->uc_mcontext.gregs;
}

static inline void signal_every(long microseconds)
{
	struct itimerval timer = { { 0, microseconds }, { 0, microseconds } };

	CHECK(setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

static inline int status_of(pid_t child)
{
	int status;

	CHECK(child > 0 && waitpid(child, &status, __WALL) == child);
	return status;
}

static inline pthread_t start_thread(void *(*run)(void *), void *argument)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, run, argument) == 0);
	return thread;
}

static inline void pin_to(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	CHECK(sched_setaffinity(0, sizeof(set), &set) == 0);
}

/* The last fault that FAULTS caught in this thread. */
static __thread struct {
	sigjmp_buf back;
	siginfo_t info;
	greg_t trap, error, ip;
} fault;

static inline void on_fault(int signal, siginfo_t *info, void *context)
{
	fault.info = *info;
	fault.trap = registers_of(context)[REG_TRAPNO];
	fault.error = registers_of(context)[REG_ERR];
	fault.ip = registers_of(context)[REG_RIP];
	siglongjmp(fault.back, signal);
}

static inline void catch_faults(void)
{
	static const int signals[] = { SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS };

	for (size_t i = 0; i < sizeof(signals) / sizeof(*signals); i++)
		handle(signals[i], on_fault, SA_ONSTACK);
}

/* The signal that the statement raises, or 0. */
#define FAULTS(...) ({ \
	catch_faults(); \
	volatile int raised = 0; \
	if (sigsetjmp(fault.back, 1)) \
		raised = fault.info.si_signo; \
	else { __VA_ARGS__; } \
	raised; \
})

/* FAULTS is used only where no variable changes between the jump and its target. */
#pragma GCC diagnostic ignored "-Wclobbered"

#define PEEK(address) ((void)*(volatile char *)(address))
#define POKE(address) (*(volatile char *)(address) = 1)

int main(int argc, char **argv)
{
	extern const struct test_case __start_cases[], __stop_cases[];

	setvbuf(stdout, NULL, _IOLBF, 0);
	for (const struct test_case *each = __start_cases; each < __stop_cases; each++) {
		if (argc == 1) {
			puts(each->name);
		} else if (strcmp(argv[1], each->name) == 0) {
			/* So that the case begins on a spare vCPU, if there is one. */
			for (int i = getenv("BUSY") ? 300 : 0; i; i--)
				getppid();
			each->run();
			return 0;
		}
	}
	return argc != 1;
}

#endif
