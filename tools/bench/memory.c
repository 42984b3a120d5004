/* Page faults, and calls that change mappings. */
#include "work.h"
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE (2L << 20)

static long size;
static bool huge, whole;
static volatile char *guarded;
static atomic_bool spinning;

static char *map(long bytes)
{
	char *at = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	check(at != MAP_FAILED);
	return at;
}

/* MIB small|huge [whole]: a sample ends with the mapping or, unless `whole`, with its time. */
static void describe_mapping(char **args)
{
	check(args[0] && args[1]);
	size = atol(args[0]) << 20;
	huge = !strcmp(args[1], "huge");
	whole = args[2];
}

static void touch(void)
{
	char *mapping = map(size + HUGE_PAGE);
	volatile char *first = mapping + (-(uintptr_t)mapping & (HUGE_PAGE - 1));
	long done = 0, elapsed;

	check(!madvise(mapping, size + HUGE_PAGE, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE));
	begin();
	do {
		for (long stop = done + HUGE_PAGE; done < stop; done += PAGE)
			first[done] = 1;
	} while (done < size && (whole || !time_is_up()));
	elapsed = end();
	for (long at = 0; at < done; at += 17 * PAGE)
		check(first[at] == 1 && first[at + 1] == 0);
	check(!munmap(mapping, size + HUGE_PAGE));
	report(done / PAGE, elapsed);
}

static long map_touch_unmap(void)
{
	const long bytes = 64 << 10;
	volatile char *at = map(bytes);

	/* Written before it is read, or the zero page would be mapped first. */
	for (long i = 0; i < bytes; i += PAGE) {
		at[i] = 1;
		check(at[i + 1] == 0);
		at[i + 1] = 1;
	}
	check(!munmap((void *)at, bytes));
	return 1;
}

static void map_guarded(char **)
{
	guarded = map(PAGE);
	*guarded = 0;
}

/* Keeps the page in the TLB of another vCPU. */
static void *read_guarded(void *)
{
	while (spinning)
		(void)*guarded;
	return NULL;
}

static long protect_and_write(void)
{
	char before = *guarded;

	check(!mprotect((void *)guarded, PAGE, PROT_READ));
	check(!mprotect((void *)guarded, PAGE, PROT_READ | PROT_WRITE));
	++*guarded;
	check(*guarded == (char)(before + 1));
	return 1;
}

static void protect_beside_a_thread(void)
{
	pthread_t thread;

	spinning = true;
	check(!pthread_create(&thread, NULL, read_guarded, NULL));
	repeat(protect_and_write);
	spinning = false;
	check(!pthread_join(thread, NULL));
}

static int answer(void)
{
	return 42;
}

/* COUNT: how many mappings a sample makes and keeps. */
static void describe_code(char **args)
{
	check(args[0]);
	size = atol(args[0]);
}

static void map_code(void)
{
	extern char __executable_start;
	long offset = (char *)answer - &__executable_start, elapsed;
	char **mappings = calloc(size, sizeof(*mappings));
	int fd = open("/proc/self/exe", O_RDONLY);

	check(mappings && fd >= 0);
	begin();
	for (long i = 0; i < size; i++) {
		mappings[i] = mmap(NULL, 2 * PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, offset & -PAGE);
		check(mappings[i] != MAP_FAILED);
		check(((int (*)(void))(mappings[i] + offset % PAGE))() == 42);
	}
	elapsed = end();
	for (long i = 0; i < size; i++)
		check(!munmap(mappings[i], 2 * PAGE));
	free(mappings);
	close(fd);
	report(size, elapsed);
}

const struct workload memory[] = {
	{ "code", describe_code, .sample = map_code },
	{ "touch", describe_mapping, .sample = touch },
	{ "mmap", .step = map_touch_unmap },
	{ "mprotect", map_guarded, .sample = protect_beside_a_thread },
	{}
};
