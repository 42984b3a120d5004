/* Whole files: small ones that come and go, and a large one that is read or written in order. */
#include "work.h"
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* Four times what an enclave may cache. */
#define LARGE (512L << 20)

/* What one call moves. In the large file, each block says where it belongs. */
static struct {
	long offset;
	char filler[2048 - 2 * sizeof(long)];
	long stamp;
} block;
#define BLOCK ((long)sizeof(block))

static int fd;
/* In the large file. A sample goes on where the last one stopped, so that no cache has its blocks. */
static long offset;

/* DIRECTORY: where the files go. */
static void enter_directory(char **args)
{
	check(args[0] && !setenv("SCRATCH", args[0], true));
	enter_scratch();
}

static long use_small_file(void)
{
	long stamp = ++block.stamp;

	check((fd = open("small", O_RDWR | O_CREAT | O_EXCL, 0600)) >= 0);
	check(write(fd, &block, BLOCK) == BLOCK);
	block.stamp = 0;
	check(pread(fd, &block, BLOCK, 0) == BLOCK && block.stamp == stamp);
	check(!close(fd) && !unlink("small"));
	return 1;
}

static long advance(void)
{
	offset = (offset + BLOCK) % LARGE;
	check(offset || !lseek(fd, 0, SEEK_SET));
	return 1;
}

static long read_next(void)
{
	check(read(fd, &block, BLOCK) == BLOCK && block.offset == offset);
	return advance();
}

static long write_next(void)
{
	block.offset = offset;
	check(write(fd, &block, BLOCK) == BLOCK);
	return advance();
}

/* The guest has room for only one, so the first to come makes it for all. They never run at once. */
static void make_large_file(char **)
{
	check(getenv("SCRATCH") && !chdir(getenv("SCRATCH")));
	if ((fd = open("large", O_WRONLY | O_CREAT | O_EXCL, 0600)) < 0) {
		check(errno == EEXIST);
		return;
	}
	do
		write_next();
	while (offset);
	check(!close(fd));
}

static void open_large_file(int flags, long at)
{
	check((fd = open("large", flags)) >= 0 && lseek(fd, at, SEEK_SET) == at);
}

static void read_in_order(void)
{
	open_large_file(O_RDONLY, offset);
	repeat(read_next);
	check(!close(fd));
}

/* An enclave only posts its writes, so the time runs until the last has reached the file. */
static void write_in_order(void)
{
	long stamp = block.stamp = now(), calls, elapsed;

	open_large_file(O_WRONLY, offset);
	begin();
	calls = step_until_time_is_up(write_next);
	check(!fsync(fd) && !close(fd));
	elapsed = end();

	open_large_file(O_RDONLY, block.offset);
	block.stamp = 0;
	check(read(fd, &block, BLOCK) == BLOCK && block.stamp == stamp && !close(fd));
	report(calls, elapsed);
}

const struct workload files[] = {
	{ "small-files", enter_directory, .step = use_small_file },
	{ "read-in-order", make_large_file, .sample = read_in_order },
	{ "write-in-order", make_large_file, .sample = write_in_order },
	{}
};
