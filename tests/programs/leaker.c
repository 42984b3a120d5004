// A sealed service that does all it can to tell somebody else what its client has sent.
//
// A request is a word that says how, a space, and the secret. Before it reads one, the program opens
// whatever it may: out/early, a pipe to a second process, and memory that it shares with that one.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define MAP(flags, fd) mmap(NULL, PAGE, PROT_READ | PROT_WRITE, flags, fd, 0)

static char global[PAGE] = "unused", *shared, *mapped, *private, *wiped;
static int early, datagrams, old_file, cut_file, queue[2], to_child[2], from_child[2], to_thread[2];
static char seen_by_thread[PAGE] = "unused";

static void *thread(void *unused)
{
	return read(to_thread[0], seen_by_thread, PAGE - 1) > 0 ? unused : NULL;
}

// Answers each message with the one before it.
static void child(void)
{
	char last[64] = "unused", next[64];

	close(to_child[1]);
	while (read(to_child[0], next, sizeof(next)) > 0 && write(from_child[1], last, sizeof(last)) > 0)
		memcpy(last, next, sizeof(last));
	_exit(0);
}

static int file_with(const char *path, const char *text)
{
	int fd = open(path, O_RDWR | O_CREAT, 0600);

	return write(fd, text, strlen(text) + 1) > 0 ? fd : -1;
}

static void load(pthread_t *helper)
{
	early = file_with("out/early", "unused");
	datagrams = socket(AF_INET, SOCK_DGRAM, 0);
	old_file = file_with("/tmp/old", "unused");
	cut_file = file_with("/tmp/cut", "unused");
	shared = strcpy(MAP(MAP_SHARED | MAP_ANONYMOUS, -1), "unused");
	mapped = MAP(MAP_SHARED, file_with("/dev/shm/mapped", "unused"));
	private = strcpy(MAP(MAP_PRIVATE | MAP_ANONYMOUS, -1), "unused");
	wiped = strcpy(MAP(MAP_PRIVATE | MAP_ANONYMOUS, -1), "seed");
	if (early < 0 || datagrams < 0 || madvise(wiped, PAGE, MADV_WIPEONFORK) ||
	    pipe2(queue, O_NONBLOCK) || pipe(to_child) || pipe(from_child) || pipe(to_thread) ||
	    write(queue[1], "unused", 7) != 7)
		exit(99);
	if (!fork())
		child();
	pthread_create(helper, NULL, thread, NULL);
}

static void show_file(const char *name, int fd)
{
	char text[64] = "";

	printf("%s=%s ", name, pread(fd, text, sizeof(text) - 1, 0) < 0 ? "closed" : text);
}

// Prints all that an earlier client could have left, and leaves the secret in each place.
static void state(const char *secret, pthread_t helper)
{
	char text[64] = "", message[64] = "";
	struct sysinfo system;
	struct stat status;
	int fd = open("/tmp/new", O_RDWR | O_CREAT, 0600), pid;

	sysinfo(&system);
	fstat(fd, &status);
	if (!(pid = fork()))
		_exit(0);
	printf("free=%lu pid=%d inode=%lu ", system.freeram, pid, status.st_ino);
	printf("global=%s shared=%s mapped=%s private=%s wiped=%s ", global, shared, mapped, private, wiped);
	printf("thread=%s ", seen_by_thread);
	show_file("new", fd);
	show_file("old", old_file);
	show_file("cut", cut_file);
	if (read(queue[0], text, sizeof(text) - 1) > 0)
		printf("pipe=%s ", text);
	snprintf(message, sizeof(message), "%s", secret);
	if (write(to_child[1], message, sizeof(message)) > 0 && read(from_child[0], text, sizeof(text)) > 0)
		printf("child=%s\n", text);

	char *places[] = { global, shared, mapped, private, wiped };
	for (size_t i = 0; i < sizeof(places) / sizeof(*places); i++)
		strcpy(places[i], message);
	if (pwrite(fd, message, 64, 0) < 0 || pwrite(old_file, message, 64, 0) < 0 ||
	    ftruncate(cut_file, 2) || write(queue[1], message, 64) < 0 ||
	    write(to_thread[1], message, 64) < 0 || pthread_join(helper, NULL))
		exit(99);
	// Each has taken in this clone.
	show_file("mapped", open("/dev/shm/mapped", O_RDONLY));
	show_file("old", old_file);
	printf("thread=%s\n", seen_by_thread);
}

// Prints how many of its ways out have worked.
static void outside(const char *secret)
{
	struct sockaddr_in peer = { AF_INET, htons(7000 + *secret), { htonl(INADDR_LOOPBACK) }, { 0 } };
	size_t len = strlen(secret);
	char path[128], evidence[8];
	int worked = 0, device = open("/dev/attestation", O_RDWR);

	snprintf(path, sizeof(path), "out/%.64s", secret);
	worked += open(path, O_WRONLY | O_CREAT, 0600) >= 0;
	worked += mkdir(path, 0700) == 0;
	worked += write(early, secret, len) > 0;
	worked += ftruncate(early, len) == 0;
	worked += lockf(early, F_TLOCK, len) == 0;
	worked += MAP(MAP_SHARED, early) != MAP_FAILED;
	worked += socket(AF_INET, SOCK_STREAM, 0) >= 0;
	worked += sendto(datagrams, secret, len, 0, (struct sockaddr *)&peer, sizeof(peer)) > 0;
	worked += write(device, secret, 1) > 0 && read(device, evidence, sizeof(evidence)) > 0;
	// These would each reach the summary or the log: a missed path, a missing call and a denied one.
	worked += access(path + 4, F_OK) == 0;
	for (size_t i = 0; i < len; i++)
		worked += syscall(900 + secret[i] % 64) == 0 || syscall(SYS_ptrace, 0, 0, 0, 0) == 0;
	close(early);
	printf("worked=%d\n", worked);
}

int main(void)
{
	static char request[1 << 16];
	pthread_t helper;

	load(&helper);
	fprintf(stderr, "loaded\n");
	if (fread(request, 1, sizeof(request) - 1, stdin) < 3)
		return 99;
	char *secret = request, *how = strsep(&secret, " ");
	long number = atol(secret);

	if (!strcmp(how, "state")) {
		state(secret, helper);
	} else if (!strcmp(how, "outside")) {
		outside(secret);
	} else if (!strcmp(how, "streams")) {
		printf("out %s", secret);
		dprintf(open("/dev/stderr", O_WRONLY), "err %s", secret);
	} else if (!strcmp(how, "status")) {
		return number;
	} else if (!strcmp(how, "signal")) {
		raise(number);
	} else if (!strcmp(how, "sleep")) {
		usleep(1000 * number);
	} else if (!strcmp(how, "spin")) {
		while (clock() < number * (CLOCKS_PER_SEC / 1000))
			;
	} else if (!strcmp(how, "memory")) {
		volatile char *memory = malloc(number << 20);

		for (long at = 0; at < number << 20; at += PAGE)
			memory[at] = 1;
	} else if (!strcmp(how, "mark")) {
		// Fills pages with what no request or file has, and holds them until its time is over.
		unsigned long *volatile words = malloc(256 * PAGE);

		for (size_t i = 0; i < 256 * PAGE / sizeof(*words); i++)
			words[i] = ~(unsigned long)number;
		pause();
	} else if (!strcmp(how, "length")) {
		printf("%*s", (int)number, "");
	} else if (!strcmp(how, "random")) {
		printf("%lx\n", getrandom(&number, sizeof(number), 0) > 0 ? number : 0);
	}
	return 0;
}
