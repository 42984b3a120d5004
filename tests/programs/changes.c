/* Changes its memory in each way that must cost its level a right, and waits for an audit after each. */
#include "case.h"

#define SIZE MIB

/* Names the change on stdout, and goes on when stdin has a byte. */
static void be_audited(const char *change)
{
	char go;

	puts(change);
	CHECK(read(STDIN_FILENO, &go, 1) == 1);
}

/* Fenced, since where Linux splits a merged mapping it invalidates the whole 2 MiB around the cut. */
static char *written(int flags, int fd)
{
	char *start = (char *)map(SIZE + 2 * PAGE, PROT_NONE, ANONYMOUS, -1) + PAGE;

	CHECK(mmap(start, SIZE, RW, flags | MAP_FIXED, fd, 0) == start);
	return memset(start, 1, SIZE);
}

CASE(change_memory)
{
	int fd = temporary_file(SIZE);
	char *unmapped = written(ANONYMOUS, -1), *protected = written(ANONYMOUS, -1);
	char *swapped = written(ANONYMOUS, -1), *file = written(MAP_SHARED, fd);
	pid_t child;

	written(ANONYMOUS, -1);
	be_audited("start");
	CHECK(munmap(unmapped, SIZE) == 0);
	be_audited("munmap");
	CHECK(mprotect(protected, SIZE, PROT_READ) == 0);
	be_audited("mprotect");
	CHECK(ftruncate(fd, 0) == 0 && FAULTS(PEEK(file)) == SIGBUS);
	be_audited("truncation");
	CHECK(madvise(swapped, SIZE, MADV_PAGEOUT) == 0);
	be_audited("swap-out");

	child = fork();
	if (child == 0) {
		be_audited("fork");
		_exit(0);
	}
	CHECK(status_of(child) == 0);
	written(ANONYMOUS, -1);
	/* Outweighs what the next program has before its audit. */
	written(ANONYMOUS, -1);
	be_audited("exit");
	execl("./changes", "changes", "after_exec", NULL);
	CHECK(!"the exec returned");
}

CASE(after_exec)
{
	be_audited("exec");
}
