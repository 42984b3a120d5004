/* Work for an enclave. The cases that are counted do 1,000 of their operation for each of $TIMES. */
#include "case.h"

#include <linux/futex.h>

#define REPEAT for (size_t left = 1000 * repetitions(); left; left--)

CASE(ids)
{
	REPEAT CHECK(syscall(SYS_getppid) > 0);
}

static atomic_int turn;

static void *take_turns(void *mine)
{
	REPEAT {
		while (turn != (intptr_t)mine)
			syscall(SYS_futex, &turn, FUTEX_WAIT_PRIVATE, !mine, NULL);
		turn = !mine;
		syscall(SYS_futex, &turn, FUTEX_WAKE_PRIVATE, 1);
	}
	return NULL;
}

CASE(futexes)
{
	pthread_t other = start_thread(take_turns, (void *)1);

	CHECK(take_turns(NULL) == NULL && pthread_join(other, NULL) == 0);
}

CASE(pipes)
{
	int ends[2];
	char byte = 0;

	CHECK(pipe(ends) == 0);
	REPEAT CHECK(write(ends[1], &byte, 1) == 1 && read(ends[0], &byte, 1) == 1);
}

CASE(mappings)
{
	REPEAT {
		char *memory = map(4 * PAGE, RW, ANONYMOUS, -1);

		POKE(memory);
		CHECK(munmap(memory, 4 * PAGE) == 0);
	}
}

CASE(private_files)
{
	REPEAT {
		int file = creat("/tmp/file", 0600);

		CHECK(write(file, "text", 4) == 4 && close(file) == 0 && unlink("/tmp/file") == 0);
	}
}

CASE(outside_writes)
{
	static char block[2048];
	int file = creat("file", 0600);

	REPEAT CHECK(write(file, block, sizeof(block)) == sizeof(block));
	CHECK(close(file) == 0);
}

CASE(outside_reads)
{
	char block[2048];
	int file = open("file", O_RDONLY);

	REPEAT CHECK(read(file, block, sizeof(block)) == sizeof(block));
}

/* Takes 64 MiB, and then gives them back. Before each step it prints a line, and waits for one. */
CASE(breathe)
{
	char *memory = map(64 * MIB, RW, ANONYMOUS, -1);

	CHECK(puts("") >= 0 && getchar() == '\n');
	memset(memory, 1, 64 * MIB);
	CHECK(puts("") >= 0 && getchar() == '\n');
	CHECK(munmap(memory, 64 * MIB) == 0);
	CHECK(puts("") >= 0 && getchar() == '\n');
}

CASE(take_all_memory)
{
	for (;;)
		memset(map(MIB, RW, ANONYMOUS, -1), 1, MIB);
}

static int64_t nanoseconds(clockid_t clock)
{
	struct timespec now;

	CHECK(clock_gettime(clock, &now) == 0);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

CASE(time_goes_on)
{
	for (int i = 0; i < 20; i++) {
		int64_t uptime = nanoseconds(CLOCK_MONOTONIC), date = nanoseconds(CLOCK_REALTIME);

		CHECK(access("/", F_OK | R_OK) == 0 && usleep(10000) == 0);
		CHECK(nanoseconds(CLOCK_MONOTONIC) - uptime >= 10000000);
		CHECK(nanoseconds(CLOCK_REALTIME) - date >= 10000000);
	}
}

/* Two threads can finish this only if they run at the same time, or if one is preempted. */
static void *watch_cpus(void *seen)
{
	while (__builtin_popcount(*(atomic_int *)seen) < 2)
		atomic_fetch_or((atomic_int *)seen, 1 << sched_getcpu());
	return NULL;
}

CASE(threads_use_both_cpus)
{
	atomic_int seen = 0;
	pthread_t other = start_thread(watch_cpus, &seen);

	CHECK(watch_cpus(&seen) == NULL && pthread_join(other, NULL) == 0);
}
