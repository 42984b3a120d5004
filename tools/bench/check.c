/* The clock, and what a failed check() does. */
#include "work.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

void fail(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: not true: %s (errno %d)\n", basename(file), line, what, errno);
	_exit(1);
}

long now(void)
{
	struct timespec time;

	check(!clock_gettime(CLOCK_MONOTONIC, &time));
	return time.tv_sec * 1000000000 + time.tv_nsec;
}
