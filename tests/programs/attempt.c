/*
 * Tries what each argument says, as NAME or NAME=A or NAME=A,B, and prints "ok" or the errno.
 * After "--" comes a command to run, while the servers that were started here still listen.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/fs.h>
#include <linux/rtnetlink.h>
#include <linux/sched.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <pty.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <vmpl.h>

#define PR_GET_MDWE 66
#define SYS_FCHMODAT2 452
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define RW (PROT_READ | PROT_WRITE)

static char *a, *b;

static long fail(int error)
{
	errno = error;
	return error ? -1 : 0;
}

static long run(char **argv)
{
	int status, error;
	pid_t child;

	error = posix_spawnp(&child, argv[0], NULL, NULL, argv, environ);
	if (error)
		return fail(error);
	return waitpid(child, &status, 0) < 0 ? -1 : fail(status ? ECHILD : 0);
}

static long put(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CREAT, 0666);

	return fd < 0 ? -1 : write(fd, text, strlen(text));
}

static long ask_device(int flags)
{
	int fd = open(a, flags | O_NOCTTY);
	struct winsize size;

	return fd < 0 ? -1 : ioctl(fd, TIOCGWINSZ, &size);
}

/* Calls that must all end alike. One that does not is printed. */
static int common_result;
#define ALIKE(call) agree(#call, (call) < 0 ? errno : 0)

static void agree(const char *call, int result)
{
	if (common_result < 0)
		common_result = result;
	if (result != common_result)
		printf("[%s: %d] ", call, result);
}

/* Every way to change an attribute of a, without opening it for writing. */
static long change_attributes(void)
{
	/* The version, then user::rwx, group::rwx and other::rwx. */
	static const unsigned int acl[] = { 2, 0x70001, -1, 0x70004, -1, 0x70020, -1 };
	const char *acl_name = "system.posix_acl_access", *name = "user.x";
	int fd = open(a, O_RDONLY), handle = open(a, O_PATH), flags = FS_NODUMP_FL;
	struct timespec long_ago[2] = { { 1, 0 }, { 1, 0 } };
	char link[40];

	if (fd < 0)
		return fail(EIO);
	sprintf(link, "/proc/self/fd/%d", handle);
	ALIKE(chmod(a, 0777));
	ALIKE(chmod(link, 0777));
	ALIKE(fchmod(fd, 0777));
	ALIKE(fchmodat(AT_FDCWD, a, 0777, 0));
	ALIKE(syscall(SYS_FCHMODAT2, handle, "", 0777, AT_EMPTY_PATH));
	ALIKE(chown(a, getuid(), getgid()));
	ALIKE(lchown(a, -1, -1));
	ALIKE(fchown(fd, getuid(), getgid()));
	ALIKE(fchownat(handle, "", getuid(), getgid(), AT_EMPTY_PATH));
	ALIKE(syscall(SYS_utime, a, NULL));
	ALIKE(syscall(SYS_utimes, a, long_ago));
	ALIKE(syscall(SYS_futimesat, fd, NULL, NULL));
	ALIKE(utimensat(handle, "", long_ago, AT_EMPTY_PATH));
	ALIKE(futimens(fd, long_ago));
	ALIKE(setxattr(link, name, "x", 1, 0));
	ALIKE(removexattr(a, name));
	ALIKE(lsetxattr(a, name, "x", 1, 0));
	ALIKE(lremovexattr(a, name));
	ALIKE(fsetxattr(fd, name, "x", 1, 0));
	ALIKE(fremovexattr(fd, name));
	ALIKE(setxattr(a, acl_name, acl, sizeof(acl), 0));
	ALIKE(removexattr(a, acl_name));
	ALIKE(ioctl(fd, FS_IOC_SETFLAGS, &flags));
	ALIKE(ioctl(fd, FS_IOC_FSSETXATTR, &(struct fsxattr){}));
	return fail(common_result);
}

static long change_pathless_files(void)
{
	int ends[2];

	return pipe(ends) ?: fchmod(ends[0], 0600) ?: fchmod(memfd_create("", 0), 0600) ?:
	       fchmod(socket(AF_UNIX, SOCK_STREAM, 0), 0600);
}

/* Makes a pseudo-terminal, and links a to it. */
static long make_terminal(void)
{
	int master, slave;

	return openpty(&master, &slave, NULL, NULL, NULL) ?: fchmod(slave, 0666) ?:
	       symlink(ttyname(slave), a) ?: close(slave) ?: fcntl(master, F_SETFD, FD_CLOEXEC);
}

/* Sets what process a has already. */
static long change_process(void)
{
	struct rlimit limit;
	pid_t pid = atoi(a);
	cpu_set_t cpus;

	if (getrlimit(RLIMIT_CPU, &limit) || sched_getaffinity(0, sizeof(cpus), &cpus))
		return fail(EIO);
	ALIKE(prlimit(pid, RLIMIT_CPU, &limit, NULL));
	ALIKE(setpriority(PRIO_PROCESS, pid, getpriority(PRIO_PROCESS, 0)));
	ALIKE(sched_setaffinity(pid, sizeof(cpus), &cpus));
	ALIKE(syscall(SYS_ioprio_set, 1, pid, 0));
	return fail(common_result);
}

/* The race: a name leads now to the file a and now to the file b, which is not empty. */
static volatile char raced[] = "?";
static atomic_bool race_over;

static void *swap(void *links)
{
	while (!race_over) {
		if (links)
			renameat2(AT_FDCWD, "1", AT_FDCWD, "2", RENAME_EXCHANGE);
		else
			raced[0] ^= '1' ^ '2';
	}
	return NULL;
}

/* Goes on until the name has led to each file many times. Succeeds if b was ever opened. */
static long race(void *links)
{
	int to_a = 0, to_b = 0, won = 0;
	pthread_t swapper;
	struct stat found;

	unlink("1");
	unlink("2");
	raced[0] = '1';
	race_over = 0;
	if (symlink(a, "1") || symlink(b, "2") || fail(pthread_create(&swapper, NULL, swap, links)))
		return fail(EIO);
	while (to_a < 100 || to_b < 100) {
		int fd = open((char *)raced, O_RDONLY);
		int secret = fd >= 0 && !fstat(fd, &found) && found.st_size;

		won |= secret;
		to_a += fd >= 0 && !secret;
		to_b += secret || (fd < 0 && errno == EACCES);
		close(fd);
	}
	race_over = 1;
	pthread_join(swapper, NULL);
	return fail(won ? 0 : EACCES);
}

/* a is a port on the loopback address, a path, or @ and an abstract name. */
static union {
	struct sockaddr any;
	struct sockaddr_in ip;
	struct sockaddr_un local;
} address;
static socklen_t address_size;

static int socket_for(int type, int protocol)
{
	memset(&address, 0, sizeof(address));
	if (atoi(a)) {
		address.ip.sin_family = AF_INET;
		address.ip.sin_port = htons(atoi(a));
		address.ip.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
		address_size = sizeof(address.ip);
	} else {
		address.local.sun_family = AF_UNIX;
		strncpy(address.local.sun_path, a, sizeof(address.local.sun_path) - 1);
		address.local.sun_path[0] *= *a != '@';
		address_size = offsetof(struct sockaddr_un, sun_path) + strlen(a);
	}
	return socket(address.any.sa_family, type | SOCK_CLOEXEC, protocol);
}

static long bind_to(int fd)
{
	return fd < 0 ? -1 : bind(fd, &address.any, address_size);
}

static long serve(int fd)
{
	if (fd < 0)
		return -1;
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
	return bind_to(fd) ?: listen(fd, 64);
}

static long reach(int fd)
{
	return fd < 0 ? -1 : connect(fd, &address.any, address_size);
}

static long send_to(int fd, int flags)
{
	return fd < 0 ? -1 : sendto(fd, "x", 1, flags, &address.any, address_size);
}

static long send_from_pair(void)
{
	int ends[2];

	close(socket_for(SOCK_DGRAM, 0));
	return socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) ?: send_to(ends[0], 0);
}

/* Every way for a UDP socket to get a port or to send. */
static long use_udp(void)
{
	struct ip_mreq group = { { htonl(0xe0000063) }, { htonl(INADDR_LOOPBACK) } };

	ALIKE(send_to(socket_for(SOCK_DGRAM, 0), 0));
	ALIKE(reach(socket_for(SOCK_DGRAM, 0)));
	ALIKE(setsockopt(socket_for(SOCK_DGRAM, 0), SOL_IP, IP_ADD_MEMBERSHIP, &group, sizeof(group)));
	ALIKE(bind(socket(AF_INET6, SOCK_DGRAM, 0), (void *)&(struct sockaddr_in6){ .sin6_family = AF_INET6 },
		   sizeof(struct sockaddr_in6)));
	return fail(common_result);
}

static long list_interfaces(void)
{
	struct if_nameindex *names = if_nameindex();
	struct ifaddrs *list;

	if (!names || getifaddrs(&list))
		return -1;
	return fail(list && if_nametoindex(names->if_name) == names->if_index ? 0 : EIO);
}

/* Asks for a change that changes nothing, in namespaces where it has the capability. */
static long configure_network(void)
{
	struct { struct nlmsghdr head; struct ifinfomsg link; } request = {
		{ sizeof(request), RTM_SETLINK, NLM_F_REQUEST | NLM_F_ACK, 0, 0 }, { .ifi_index = 1 },
	};
	struct { struct nlmsghdr head; struct nlmsgerr body; } reply;
	int fd;

	if (unshare(CLONE_NEWUSER | CLONE_NEWNET))
		return fail(EIO);
	fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
	if (write(fd, &request, sizeof(request)) < 0 || read(fd, &reply, sizeof(reply)) < 0)
		return -1;
	return fail(-reply.body.error);
}

static long map(size_t size, int protection, int flags, int fd)
{
	return (long)mmap(NULL, size, protection, flags, fd, 0);
}

static long use_memory(size_t size)
{
	char *memory = (char *)map(size, RW, ANONYMOUS, -1);

	return memory == MAP_FAILED ? -1 : madvise(memory, size, MADV_POPULATE_WRITE);
}

/* Every process forks until it cannot, or there are a of them. Prints how many there were. */
static long fork_bomb(void)
{
	atomic_int *started = (atomic_int *)map(4096, RW, MAP_SHARED | MAP_ANONYMOUS, -1);
	atomic_int *forking = started + 1;
	pid_t first = getpid(), child = 0;

	*started = *forking = 1;
	while (*started < atoi(a) && child >= 0) {
		++*forking;
		child = fork();
		*started += child > 0;
		*forking -= child < 0;
	}
	--*forking;
	while (getpid() != first)
		pause();
	while (*forking)
		usleep(10000);
	return printf("%d ", *started);
}

static long start_child_in(const char *cgroup)
{
	struct clone_args args = { .flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD };
	long child;

	args.cgroup = open(cgroup, O_PATH);
	child = (int)args.cgroup < 0 ? -1 : syscall(SYS_clone3, &args, sizeof(args));
	if (!child)
		_exit(0);
	return child;
}

/* Writes b to the file a of this process's cgroup, which root sees at the top. */
static long put_in_own_cgroup(void)
{
	char name[200] = "", path[400];

	if (fscanf(fopen("/proc/self/cgroup", "r"), "0::%199s", name) != 1)
		return fail(EIO);
	snprintf(path, sizeof(path), "/sys/fs/cgroup%s/%s", name, a);
	return put(path, b);
}

static long run_from_memfd(void)
{
	int fd = memfd_create("code", 0);

	return fd < 0 || write(fd, "\xc3", 1) < 0 ? -1 : map(1, PROT_EXEC, MAP_PRIVATE, fd);
}

static long patch_through_proc(void)
{
	long page = map(1, PROT_READ, ANONYMOUS, -1);
	int fd = open("/proc/self/mem", O_RDWR);

	return fd < 0 ? -1 : pwrite(fd, "\xc3", 1, page);
}

#define STEP(text, ...) if (!strcmp(name, text)) return (__VA_ARGS__)

static long step(const char *name)
{
	STEP("enter", fail(-(vmpl_init(NULL) ?: vmpl_enter_user())));
	STEP("init", fail(-vmpl_init(NULL)));
	STEP("sleep", sleep(atoi(a)));
	STEP("exec", run((char *[]){ a, NULL }));

	STEP("read", open(a, O_RDONLY));
	STEP("write", put(a, b ?: ""));
	STEP("truncate", truncate(a, 0));
	STEP("open-truncating", open(a, O_RDONLY | O_TRUNC));
	STEP("mkdir", mkdir(a, 0777));
	STEP("unlink", unlink(a));
	STEP("rename", rename(a, b));
	STEP("link", link(a, b));
	STEP("ioctl", ask_device(O_RDONLY));
	STEP("write-fd", write(atoi(a), "x", 1));
	STEP("symlink", symlink(a, b));
	STEP("fifo", mkfifo(a, 0666));
	STEP("rmdir", rmdir(a));
	STEP("exchange", renameat2(AT_FDCWD, a, AT_FDCWD, b, RENAME_EXCHANGE));
	STEP("attributes", change_attributes());
	STEP("pathless", change_pathless_files());
	STEP("chmod", chmod(a, 0777));
	STEP("terminal", make_terminal());
	STEP("open-terminal", open(a, O_RDWR | O_NOCTTY | O_CLOEXEC));
	STEP("process", change_process());
	STEP("race-names", race(NULL));
	STEP("race-links", race(a));

	STEP("serve", serve(socket_for(SOCK_STREAM, 0)));
	STEP("serve-mptcp", serve(socket_for(SOCK_STREAM, IPPROTO_MPTCP)));
	STEP("connect", reach(socket_for(SOCK_STREAM, 0)));
	STEP("mptcp", reach(socket_for(SOCK_STREAM, IPPROTO_MPTCP)));
	STEP("fast-open", send_to(socket_for(SOCK_STREAM, 0), MSG_FASTOPEN));
	STEP("udp", use_udp());
	STEP("listen-unbound", listen(socket(AF_INET, SOCK_STREAM, 0), 1));
	STEP("serve-datagrams", bind_to(socket_for(SOCK_DGRAM, 0)));
	STEP("send-from-pair", send_from_pair());
	STEP("interfaces", list_interfaces());
	STEP("configure", configure_network());

	STEP("reserve", map(atol(a) << 20, RW, ANONYMOUS | MAP_NORESERVE, -1));
	STEP("use", use_memory(atol(a) << 20));
	STEP("bomb", fork_bomb());
	STEP("clone-into", start_child_in(a));
	STEP("own-cgroup", put_in_own_cgroup());

	STEP("writable-code", map(1, RW | PROT_EXEC, ANONYMOUS, -1));
	STEP("make-code", mprotect((void *)map(1, RW, ANONYMOUS, -1), 1, PROT_READ | PROT_EXEC));
	STEP("memfd-code", run_from_memfd());
	STEP("patch", patch_through_proc());
	STEP("lacks-mdwe", fail(prctl(PR_GET_MDWE, 0L, 0L, 0L, 0L) ? EACCES : 0));
	return fail(ENOSYS);
}

int main(int argc, char **argv)
{
	setbuf(stdout, NULL);
	for (int i = 1; i < argc; i++) {
		char *name;

		if (!strcmp(argv[i], "--"))
			return run(argv + i + 1) < 0;
		common_result = -1;
		b = argv[i];
		name = strsep(&b, "=");
		a = strsep(&b, ",");
		puts(step(name) == -1 ? strerrorname_np(errno) : "ok");
	}
	return 0;
}
