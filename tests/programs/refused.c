/* Takes each argument as a step that a policy may refuse. Exits with 1 if the last one failed. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <locale.h>
#include <netdb.h>
#include <pthread.h>
#include <pwd.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define THREADS 50

/* What many programs do as they start, and libc then tries. */
static int start_up(void)
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE }, *found;

	setlocale(LC_ALL, "xx_XX.UTF-8");
	getpwuid(getuid());
	/* An address of each family, which libc ranks. */
	return getaddrinfo(NULL, "80", &hints, &found) ? -1 : 0;
}

static int reach(const char *port, int type)
{
	struct addrinfo hints = { .ai_socktype = type }, *found;

	if (getaddrinfo("127.0.0.1", port, &hints, &found))
		abort();
	return connect(socket(AF_INET, type | SOCK_CLOEXEC, 0), found->ai_addr, found->ai_addrlen);
}

static long files_each;

static void *create_files(void *thread)
{
	char name[64];

	for (long i = 0; i < files_each; i++) {
		sprintf(name, "f%ld", (long)thread * files_each + i);
		close(creat(name, 0600));
	}
	return NULL;
}

static int flood(long count)
{
	pthread_t threads[THREADS];

	files_each = count / THREADS;
	for (long i = 0; i < THREADS; i++)
		if (pthread_create(&threads[i], NULL, create_files, (void *)i))
			abort();
	for (long i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	return 0;
}

/* Stops, and so stops the supervisor. Once stdin has a line, a child creates files and wakes us. */
static int while_stopped(long count)
{
	pid_t self = getpid();

	if (!fork()) {
		getchar();
		files_each = count;
		create_files(0);
		_exit(kill(self, SIGCONT));
	}
	raise(SIGSTOP);
	return wait(NULL);
}

static int take(const char *step, const char *value)
{
	if (!strcmp(step, "start-up"))
		return start_up();
	if (!strcmp(step, "read"))
		return open(value, O_RDONLY);
	if (!strcmp(step, "create"))
		return creat(value, 0600);
	if (!strcmp(step, "chmod"))
		return chmod(value, 0644);
	if (!strcmp(step, "mkdirat"))
		return mkdirat(AT_FDCWD, value, 0700);
	if (!strcmp(step, "tcp"))
		return reach(value, SOCK_STREAM);
	if (!strcmp(step, "udp"))
		return reach(value, SOCK_DGRAM);
	/* With the flags that libc has for nscd. */
	if (!strcmp(step, "local"))
		return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (!strcmp(step, "flood"))
		return flood(atol(value));
	if (!strcmp(step, "stopped"))
		return while_stopped(atol(value));
	if (!strcmp(step, "hide"))
		return prctl(PR_SET_DUMPABLE, 0);
	if (!strcmp(step, "pause"))
		return pause();
	abort();
}

int main(int argc, char **argv)
{
	int result = 0;

	for (int i = 1; i < argc; i++) {
		char *value = argv[i], *step = strsep(&value, "=");

		result = take(step, value);
	}
	return result < 0;
}
