/* Sandboxes that fork, start threads and use too much memory, and are killed at random moments. */
#include "case.h"

#define SANDBOXES 6

static unsigned int seed;

static void *use_memory(void *size_and_salt)
{
	size_t salt = (size_t)size_and_salt, size = (1 + salt % 640) * PAGE;
	char *memory = map(size, RW, ANONYMOUS, -1);

	for (size_t at = 0; at < size; at += PAGE)
		*(size_t *)(memory + at) = salt ^ at;
	CHECK(mprotect(memory, size, PROT_READ) == 0);
	if (salt % 3 == 0)
		CHECK(madvise(memory, size, MADV_PAGEOUT) == 0);
	memory = mremap(memory, size, 2 * size, MREMAP_MAYMOVE);
	CHECK(memory != MAP_FAILED);
	for (size_t at = 0; at < size; at += PAGE)
		CHECK(*(size_t *)(memory + at) == (salt ^ at));
	CHECK(munmap(memory, 2 * size) == 0);
	return NULL;
}

static void *random_salt(void)
{
	return (void *)(size_t)rand_r(&seed);
}

CASE(churn)
{
	char *resident = map(4 * MIB, RW, ANONYMOUS, -1);

	seed = getpid();
	/* Work for the pool and a spare vCPU, while there is one thread. */
	for (int i = 0, fd = temporary_file(0); i < 40; i++) {
		int *page = map(PAGE, RW, ANONYMOUS, -1);

		CHECK(*page == 0 && pwrite(fd, &i, sizeof(i), 0) == sizeof(i));
		CHECK(pread(fd, page, PAGE, 0) == sizeof(i) && *page == i && munmap(page, PAGE) == 0);
	}
	for (int round = 1; round <= 2; round++) {
		pthread_t threads[3];
		pid_t child;
		int status;

		for (int i = 0; i < 3; i++)
			threads[i] = start_thread(use_memory, random_salt());
		child = fork();
		if (child == 0) {
			use_memory(random_salt());
			execl("/bin/true", "true", NULL);
			_exit(1);
		}
		for (size_t at = 0; at < 4 * MIB; at += PAGE)
			CHECK(++resident[at] == round);
		for (int i = 0; i < 3; i++)
			pthread_join(threads[i], NULL);
		status = status_of(child);
		CHECK(status == 0 || status == SIGKILL);
	}
}

static pid_t start_sandbox(void)
{
	const char *code = rand_r(&seed) % 2 ? "strict" : "off";
	const char *policy = rand_r(&seed) % 2 ? "fast.toml" : "plain.toml";
	pid_t supervisor = fork();

	if (supervisor == 0) {
		setpgid(0, 0);
		execlp("vmpl", "vmpl", "run", "-p", policy, "--execute-only", code, "--", "./soak", "churn",
		       NULL);
		_exit(1);
	}
	return supervisor;
}

/* Runs unconfined, for as many seconds as $SECONDS_TO_SOAK says. */
CASE(drive)
{
	time_t end = time(NULL) + atoi(getenv("SECONDS_TO_SOAK"));
	int sysrq = open("/proc/sysrq-trigger", O_WRONLY);
	long finished = 0, killed = 0, nmi_rounds = 0;
	pid_t running[SANDBOXES] = { 0 };

	/* As much as the cgroup has, so that memory is short from the start. */
	map(32 * MIB, RW, ANONYMOUS | MAP_POPULATE, -1);
	for (int left = 1; left;) {
		left = 0;
		for (int i = 0; i < SANDBOXES; i++) {
			int status;

			if (running[i] && waitpid(running[i], &status, WNOHANG) == running[i]) {
				CHECK(status == 0 || status == SIGKILL || status == (128 + SIGKILL) << 8);
				*(status ? &killed : &finished) += 1;
				running[i] = 0;
			}
			if (!running[i] && time(NULL) < end)
				running[i] = start_sandbox();
			/* Half the time only the supervisor, which has to take the rest along. */
			if (running[i] && rand_r(&seed) % 60 == 0)
				kill(rand_r(&seed) % 2 ? running[i] : -running[i], SIGKILL);
			left += running[i] != 0;
		}
		/* Sends an NMI to every other CPU. */
		nmi_rounds += write(sysrq, "l", 1) == 1;
		usleep(rand_r(&seed) % 200000);
	}
	printf("%ld sandboxes finished, %ld were killed, %ld rounds of NMIs\n", finished, killed, nmi_rounds);
	CHECK(killed > 0 && nmi_rounds > 0);
}
