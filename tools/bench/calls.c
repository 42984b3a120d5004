/* One cheap syscall, again and again. */
#include "work.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static long pid, parent;
static int fd;
static uint64_t block[PAGE / 8];

/* What the two marks of any sample cost by themselves. */
static void nothing(void)
{
	begin();
	report(1, end());
}

/* No syscall and no fault, so every exit is some timer's. */
static long spin(void)
{
	for (volatile int i = 0; i < 1000; i++)
		;
	return 1;
}

static void learn_ids(char **)
{
	pid = getpid();
	parent = getppid();
}

static long get_parent(void)
{
	check(syscall(SYS_getppid) == parent);
	return 1;
}

static long get_pid(void)
{
	check(syscall(SYS_getpid) == pid);
	return 1;
}

/* Where nothing denies the call, Linux refuses the length at once. */
static long denied(void)
{
	check(syscall(SYS_sethostname, NULL, -1) == -1 && (errno == EPERM || errno == EINVAL));
	return 1;
}

static long read_clock(void)
{
	static long last;
	long time = now();

	check(time >= last);
	last = time;
	return 1;
}

static void open_null(char **)
{
	check((fd = open("/dev/null", O_WRONLY)) >= 0);
}

static long duplicate(void)
{
	int copy = dup(1);

	check(copy > 2 && !close(copy));
	return 2;
}

static long write_null(void)
{
	check(write(fd, block, 64) == 64);
	return 1;
}

static long write_block(void)
{
	block[0]++;
	check(pwrite(fd, block, PAGE, 0) == PAGE);
	return 1;
}

static void make_file(char **)
{
	enter_scratch();
	check((fd = open("file", O_RDWR | O_CREAT, 0600)) >= 0);
	write_block();
}

static long read_block(void)
{
	uint64_t written = block[0];

	block[0] = 0;
	check(pread(fd, block, PAGE, 0) == PAGE && block[0] == written);
	return 1;
}

static void write_blocks(void)
{
	repeat(write_block);
	read_block();
}

static long open_and_close(void)
{
	check(!close(open("file", O_RDONLY)));
	return 2;
}

static long look_at_file(void)
{
	struct stat status;

	check(!fstat(fd, &status) && status.st_size == PAGE);
	return 1;
}

static long lock_and_unlock(void)
{
	check(!fcntl(fd, F_SETLK, &(struct flock){ .l_type = F_WRLCK }));
	check(!fcntl(fd, F_SETLK, &(struct flock){ .l_type = F_UNLCK }));
	return 2;
}

static void watch_pipe(char **)
{
	int ends[2];

	check(!pipe(ends) && (fd = epoll_create1(0)) >= 0);
	check(!epoll_ctl(fd, EPOLL_CTL_ADD, ends[1], &(struct epoll_event){ .events = EPOLLOUT }));
}

static long find_event(void)
{
	struct epoll_event event;

	check(epoll_wait(fd, &event, 1, -1) == 1 && event.events == EPOLLOUT);
	return 1;
}

static const struct sockaddr_un address = { AF_UNIX, "socket" };

static void start_listening(char **)
{
	enter_scratch();
	check((fd = socket(AF_UNIX, SOCK_STREAM, 0)) >= 0);
	check(!bind(fd, &address, sizeof(address)) && !listen(fd, 1));
}

static long connect_and_accept(void)
{
	int client = socket(AF_UNIX, SOCK_STREAM, 0);

	check(!connect(client, &address, sizeof(address)));
	check(!close(accept(fd, NULL, NULL)) && !close(client));
	return 5;
}

const struct workload calls[] = {
	{ "nothing", .sample = nothing },
	{ "spin", .step = spin },
	{ "getppid", learn_ids, .step = get_parent },
	{ "getpid", learn_ids, .step = get_pid },
	{ "denied", .step = denied },
	{ "vdso", .step = read_clock },
	{ "dup", .step = duplicate },
	{ "write", open_null, .step = write_null },
	{ "pread", make_file, .step = read_block },
	{ "pwrite", make_file, .sample = write_blocks },
	{ "open", make_file, .step = open_and_close },
	{ "fstat", make_file, .step = look_at_file },
	{ "fcntl", make_file, .step = lock_and_unlock },
	{ "epoll_wait", watch_pipe, .step = find_event },
	{ "accept", start_listening, .step = connect_and_accept },
	{}
};
