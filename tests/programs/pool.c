/* Anonymous memory that the proxy may have served, as Linux and other tasks then find it. */
#include "case.h"

#include <sys/auxv.h>

#define SIZE (16 * PAGE)

/* Linux maps close below the vDSO, and the pool lies 64 GiB further down. */
static bool is_pooled(const void *memory)
{
	return (uintptr_t)memory < getauxval(AT_SYSINFO_EHDR) - (32UL << 30);
}

/* With POOLED set, a case fails if it has not tested the pool. */
static char *fresh(size_t size)
{
	char *memory = map(size, RW, ANONYMOUS, -1);

	CHECK(!getenv("POOLED") || is_pooled(memory));
	return memory;
}

/* Enough unmappings to be given a pool. */
static void warm_up(void)
{
	for (int i = 0; i < 16; i++)
		CHECK(munmap(map(PAGE, RW, ANONYMOUS, -1), PAGE) == 0);
	CHECK(munmap(fresh(PAGE), PAGE) == 0);
}

static char *filled(size_t size, char byte)
{
	return memset(fresh(size), byte, size);
}

static bool holds(const char *memory, size_t size, char byte)
{
	return memory[0] == byte && !memcmp(memory, memory + 1, size - 1);
}

CASE(many_mappings)
{
	warm_up();
	for (size_t i = 0; i < 20 * repetitions(); i++) {
		char *memory = fresh(SIZE);

		for (size_t at = 0; at < SIZE; at += PAGE)
			CHECK(memory[at]++ == 0);
		CHECK(munmap(memory, SIZE) == 0);
	}
}

CASE(first_touch)
{
	size_t size = 100 * PAGE * repetitions();
	char *memory = map(size, RW, ANONYMOUS, -1);

	CHECK(madvise(memory, size, MADV_NOHUGEPAGE) == 0);
	for (size_t at = 0; at < size; at += PAGE)
		POKE(memory + at);
}

CASE(calls_find_what_is_mapped_and_nothing_else)
{
	int fd = temporary_file(0);

	warm_up();
	for (int i = 0; i < 8; i++) {
		char *gone = filled(SIZE, 1), *kept = filled(SIZE, 2), *shut = filled(SIZE, 3);

		CHECK(munmap(gone, SIZE) == 0 && mprotect(shut, SIZE, PROT_NONE) == 0);
		CHECK(mprotect(kept, SIZE, PROT_READ) == 0);
		CHECK(pwrite(fd, kept, SIZE, 0) == SIZE);
		CHECK(pwrite(fd, gone, 1, 0) == -1 && errno == EFAULT);
		CHECK(pread(fd, kept, 1, 0) == -1 && errno == EFAULT);
		CHECK(msync(gone, SIZE, MS_ASYNC) == -1 && errno == ENOMEM);
		CHECK(mprotect(shut, SIZE, RW) == 0 && holds(shut, SIZE, 3));
		CHECK(pread(fd, shut, SIZE, 0) == SIZE && holds(shut, SIZE, 2));
	}
}

CASE(faults_are_exact)
{
	warm_up();
	catch_faults();
	for (int i = 0; i < 6; i++) {
		if (sigsetjmp(fault.back, 1)) {
			CHECK(fault.info.si_code == (i % 3 ? SEGV_ACCERR : SEGV_MAPERR));
			continue;
		}
		char *memory = filled(SIZE, 1);

		CHECK((i % 3 ? mprotect(memory, SIZE, i % 3 - 1) : munmap(memory, SIZE)) == 0);
		POKE(memory + PAGE);
		CHECK(false);
	}
	CHECK(FAULTS(((void (*)(void))filled(PAGE, 0xc3))()) == SIGSEGV);
	CHECK(FAULTS(PEEK(0xfffffe8000000000 + (uintptr_t)filled(PAGE, 1) / PAGE * 8)) == SIGSEGV);
}

static void *check_and_change(void *memory)
{
	CHECK(holds(memory, SIZE, 7));
	return memset(memory, 8, SIZE);
}

CASE(children_and_threads_see_it)
{
	char *memory;
	pid_t child;

	warm_up();
	memory = filled(SIZE, 7);
	child = fork();
	if (child == 0)
		_exit(!check_and_change(memory));
	CHECK(status_of(child) == 0 && holds(memory, SIZE, 7));
	memory = filled(SIZE, 7);
	CHECK(pthread_join(start_thread(check_and_change, memory), NULL) == 0 && holds(memory, SIZE, 8));
}

CASE(linux_may_map_where_the_pool_was)
{
	int fd = open("/bin/true", O_RDONLY);

	warm_up();
	for (int i = 0; i < 4; i++) {
		char *place = filled(SIZE, 1);

		CHECK(munmap(place, SIZE) == 0);
		CHECK(mmap(place, SIZE, PROT_READ, MAP_PRIVATE | MAP_FIXED_NOREPLACE, fd, 0) == place);
		CHECK(filled(SIZE, 2) != place && !memcmp(place, "\177ELF", 4));
	}
}

/* Maps, resizes and unmaps at random, under a rain of signals and with a call to Linux now and then. */
CASE(contents_survive_anything)
{
	struct { char *at; size_t size; } slots[8] = {};

	warm_up();
	signal(SIGALRM, (void (*)(int))(void (*)(void))getppid);
	signal_every(30000);
	for (int step = 0; step < 400; step++) {
		int which = rand() % 8;
		char *at = slots[which].at;
		size_t old = slots[which].size, size = rand() % 6 * PAGE;

		CHECK(!old || holds(at, old, which + 1));
		if (old && size)
			CHECK((at = mremap(at, old, size, MREMAP_MAYMOVE)) != MAP_FAILED);
		else if (size)
			at = fresh(size);
		else if (old)
			CHECK(munmap(at, old) == 0);
		if (size > old) {
			CHECK(holds(at + old, size - old, 0));
			memset(at + old, which + 1, size - old);
		}
		slots[which].at = at;
		slots[which].size = size;
		if (step % 100 == 0)
			getppid();
	}
}

CASE(a_limit_on_address_space_holds)
{
	warm_up();
	CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){ PAGE, PAGE }) == 0);
	CHECK(mmap(NULL, PAGE, RW, ANONYMOUS, -1, 0) == MAP_FAILED && errno == ENOMEM);
}
