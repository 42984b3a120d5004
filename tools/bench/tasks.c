/* Starting processes, and switching between tasks. */
#include "work.h"
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static char **command;
/* Its input. runsc would leave ours non-blocking. */
static int nothing;

static void keep_command(char **args)
{
	check(args[0]);
	command = args;
	nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
	check(nothing >= 0);
}

static long run_command(void)
{
	reap(spawn(command, nothing, nothing));
	return 1;
}

/* Whose turn it is. */
static atomic_int turn;

static void give_turn(int to)
{
	turn = to;
	check(syscall(SYS_futex, &turn, FUTEX_WAKE_PRIVATE, 1) >= 0);
}

static void await_turn(int mine)
{
	while (turn != mine)
		syscall(SYS_futex, &turn, FUTEX_WAIT_PRIVATE, !mine, NULL);
}

static void *return_turns(void *)
{
	for (;;) {
		await_turn(1);
		give_turn(0);
	}
	return NULL;
}

static void start_partner(char **)
{
	pthread_t thread;

	check(!pthread_create(&thread, NULL, return_turns, NULL));
}

static long pass_turn(void)
{
	give_turn(1);
	await_turn(0);
	return 1;
}

static int there[2], back[2];

static void start_echo(char **)
{
	unsigned char byte;
	pid_t child;

	check(!pipe(there) && !pipe(back) && (child = fork()) >= 0);
	if (child) {
		check(!close(back[1]));
		return;
	}
	check(!close(there[1]));
	while (read(there[0], &byte, 1) == 1)
		check(write(back[1], &byte, 1) == 1);
	_exit(0);
}

static long pass_byte(void)
{
	static unsigned char sent;
	unsigned char received;

	sent++;
	check(write(there[1], &sent, 1) == 1 && read(back[0], &received, 1) == 1 && received == sent);
	return 1;
}

static pthread_barrier_t barrier;
static atomic_long made;
static long parent;
static int busy_cpus;
/* What every thread does between two looks at the clock. */
static long (*shared_step)(void);

static void take_part(void)
{
	long count = 0;

	pthread_barrier_wait(&barrier);
	while (!time_is_up())
		count += shared_step();
	made += count;
	pthread_barrier_wait(&barrier);
}

static void *keep_taking_part(void *)
{
	for (;;)
		take_part();
	return NULL;
}

/* COUNT: how many threads there are to be, this one included. Returns it. */
static int start_threads(char **args, long (*step)(void))
{
	int threads = args[0] ? atoi(args[0]) : 0;
	pthread_t thread;

	shared_step = step;
	check(threads > 0 && !pthread_barrier_init(&barrier, NULL, threads));
	for (int i = 1; i < threads; i++)
		check(!pthread_create(&thread, NULL, keep_taking_part, NULL));
	return threads;
}

static long make_calls(void)
{
	for (int i = 0; i < 32; i++)
		check(syscall(SYS_getppid) == parent);
	return 32;
}

static void start_callers(char **args)
{
	int threads = start_threads(args, make_calls);
	cpu_set_t cpus;

	check(!sched_getaffinity(0, sizeof(cpus), &cpus));
	busy_cpus = CPU_COUNT(&cpus) < threads ? CPU_COUNT(&cpus) : threads;
	parent = getppid();
}

/* Each is owed a CPU, so a kernel that offers fewer shows as slower. */
static void start_sorters(char **args)
{
	busy_cpus = start_threads(args, sort_numbers);
}

/* An operation costs the time of every CPU that the threads keep busy. */
static void work_together(void)
{
	long elapsed;

	made = 0;
	begin();
	take_part();
	elapsed = end();
	report(made, elapsed * busy_cpus);
}

const struct workload tasks[] = {
	{ "run", keep_command, .step = run_command },
	{ "futex", start_partner, .step = pass_turn },
	{ "pipe", start_echo, .step = pass_byte },
	{ "threads", start_callers, .sample = work_together },
	{ "sorters", start_sorters, .sample = work_together },
	{}
};
