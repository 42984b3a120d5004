/*
 * `work NAME [ARG...]` prepares one workload, and then takes samples of it for `cargo xtask bench`.
 * Without a name it lists them. They talk in lines:
 *
 *   work                           host
 *   @ready                         NANOSECONDS, or 0 to quit
 *   @mark                          reads the counters, and sends an empty line
 *   (works)
 *   @mark                          the same
 *   @sample OPERATIONS NANOSECONDS
 *   @ready                         ...
 */
#include "work.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long duration, began;

/* The host sends nothing unasked, so one read takes its whole line and none of the shell's. */
static long ask(const char *line)
{
	char answer[32] = "";

	check(write(1, line, strlen(line)) == (ssize_t)strlen(line));
	check(read(0, answer, sizeof(answer) - 1) > 0);
	return atol(answer);
}

void begin(void)
{
	ask("@mark\n");
	began = now();
}

long end(void)
{
	long elapsed = now() - began;

	ask("@mark\n");
	return elapsed;
}

bool time_is_up(void)
{
	return now() - began >= duration;
}

void report(double operations, long nanoseconds)
{
	check(dprintf(1, "@sample %f %ld\n", operations, nanoseconds) > 0);
}

long step_until_time_is_up(long (*step)(void))
{
	long operations = 0, batch = 1, elapsed;

	do {
		for (long i = 0; i < batch; i++)
			operations += step();
		elapsed = now() - began;
		/* Reading the clock is slower than some steps. */
		if (elapsed < duration / 16)
			batch *= 2;
	} while (elapsed < duration);
	return operations;
}

void repeat(long (*step)(void))
{
	long operations;

	begin();
	operations = step_until_time_is_up(step);
	report(operations, end());
}

pid_t spawn(char *const argv[], int in, int out)
{
	pid_t child = fork();

	check(child >= 0);
	if (child)
		return child;
	check(in < 0 || dup2(in, 0) == 0);
	check(out < 0 || dup2(out, 1) == 1);
	execvp(argv[0], argv);
	perror(argv[0]);
	_exit(127);
}

void reap(pid_t child)
{
	int status;

	check(waitpid(child, &status, 0) == child && status == 0);
}

void enter_scratch(void)
{
	char name[] = "XXXXXX";

	check(getenv("SCRATCH") && !chdir(getenv("SCRATCH")) && mkdtemp(name) && !chdir(name));
}

static void serve(const struct workload *workload, char **args)
{
	if (workload->prepare)
		workload->prepare(args);
	while ((duration = ask("@ready\n"))) {
		if (workload->sample)
			workload->sample();
		else
			repeat(workload->step);
	}
}

int main(int argc, char **argv)
{
#ifdef WOLFSSL
	const struct workload *const lists[] = { wolfssl };
#else
	const struct workload *const lists[] = { calls, files, memory, tasks, kernels, programs, clients };
#endif

	for (size_t i = 0; i < COUNT(lists); i++) {
		for (const struct workload *workload = lists[i]; workload->name; workload++) {
			if (argc == 1) {
				puts(workload->name);
			} else if (!strcmp(argv[1], workload->name)) {
				serve(workload, argv + 2);
				return 0;
			}
		}
	}
	check(argc == 1);
}
