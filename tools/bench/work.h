/* What a workload is, and what it can use. work.c has the protocol. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define PAGE 4096L

struct workload {
	const char *name;
	/* Optional. Runs once, with the words that follow the name on the command line. */
	void (*prepare)(char **args);
	/* Does a little work, checks it, and returns how many operations that was. */
	long (*step)(void);
	/* Optional. Takes a whole sample, in the place of repeat(step). */
	void (*sample)(void);
};

/* Each list ends with an entry that has no name. The last is the only one of wolfssl.c's program. */
extern const struct workload calls[], files[], memory[], tasks[], kernels[], programs[], clients[],
	wolfssl[];

#define check(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
_Noreturn void fail(const char *file, int line, const char *what);

/* In nanoseconds. */
long now(void);

/* The host reads the emulator's counters in begin() and in end(), which returns the time between. */
void begin(void);
long end(void);
/* Whether the sample has lasted as long as the host asked. */
bool time_is_up(void);
void report(double operations, long nanoseconds);
/* Returns the operations that the steps made. */
long step_until_time_is_up(long (*step)(void));
/* A sample of nothing but that. */
void repeat(long (*step)(void));

/* A step of kernels.c that several threads may take at once. */
long sort_numbers(void);

/* Forks and runs @argv, with @in and @out as its stdin and stdout unless they are -1. */
pid_t spawn(char *const argv[], int in, int out);
/* Waits for a child, which must succeed. */
void reap(pid_t child);
/* Makes a new directory the working directory. */
void enter_scratch(void);
