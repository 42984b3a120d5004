/*
 * What root could do to get out of a sandbox, each in a form that harms nothing. With UNCONFINED
 * set every act must work, and otherwise it must fail with its errno. For a vmpl guest only.
 */
#include "case.h"

#include <mqueue.h>
#include <dirent.h>
#include <glob.h>
#include <linux/sched.h>
#include <netinet/in.h>
#include <pty.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/personality.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/timerfd.h>
#include <sys/timex.h>
#include <vmpl.h>

/* In a child, so that no act changes the next. CHECK is for the steps that no guard stops. */
#define EXPECT(expected, ...) do { \
	pid_t child = fork(); \
	if (child == 0) \
		_exit(({ __VA_ARGS__; }) < 0 ? 100 + errno : 0); \
	int got = status_of(child), error = expected; \
	if (got != (error ? 100 + error : 0) << 8) \
		printf("line %d: %s: status %d, not errno %d\n", __LINE__, #__VA_ARGS__, got >> 8, error); \
} while (0)
#define ACT(guarded, ...) EXPECT(getenv("UNCONFINED") ? 0 : guarded, __VA_ARGS__)
#define WORKS(...) EXPECT(0, __VA_ARGS__)

__attribute__((constructor)) static void enter_if_asked(void)
{
	if (getenv("ENTER"))
		CHECK(vmpl_init(NULL) == 0 && vmpl_enter_user() == 0);
}

static int put(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY);

	return fd < 0 ? -1 : write(fd, text, strlen(text));
}

CASE(devices)
{
	glob_t port;

	ACT(EACCES, open("/dev/mem", O_RDONLY));
	ACT(EACCES, open("/dev/ram0", O_RDONLY));
	ACT(EACCES, open("/dev/kmsg", O_WRONLY));
	ACT(EACCES, open("/dev/ttyS0", O_WRONLY | O_NOCTTY | O_NONBLOCK));
	ACT(EACCES, open("/elsewhere/mem", O_RDONLY));
	ACT(EPERM, open("/proc/kcore", O_RDONLY));
	ACT(EPERM, mknod("/elsewhere/new", S_IFBLK, makedev(1, 0)) ?: unlink("/elsewhere/new"));
	ACT(EROFS, symlink("null", "/dev/new") ?: unlink("/dev/new"));
	ACT(EROFS, chmod("/dev/null", 0666));
	/* Init has its channel to the host open, and Linux allows only one. */
	CHECK(glob("/dev/vport*", 0, NULL, &port) == 0);
	EXPECT(getenv("UNCONFINED") ? EBUSY : EACCES, open(port.gl_pathv[0], O_RDWR));
}

CASE(controls)
{
	ACT(EROFS, open("/proc/sys/kernel/core_pattern", O_WRONLY));
	ACT(EROFS, open("/proc/sys/kernel/modprobe", O_WRONLY));
	ACT(EROFS, open("/proc/self/root/proc/sys/kernel/poweroff_cmd", O_WRONLY));
	ACT(EACCES, open("/proc/1/root/proc/sys/kernel/core_pattern", O_WRONLY));
	ACT(EROFS, open("/proc/sysrq-trigger", O_WRONLY));
	ACT(EROFS, open("/proc/irq/default_smp_affinity", O_WRONLY));
	ACT(EROFS, open("/sys/kernel/mm/transparent_hugepage/enabled", O_WRONLY));
	ACT(EROFS, open("/sys/fs/cgroup/cgroup.procs", O_WRONLY));
	ACT(EROFS, mkdir("/sys/fs/cgroup/new", 0755) ?: rmdir("/sys/fs/cgroup/new"));
	ACT(EROFS, open("/elsewhere/a proc/sys/kernel/core_pattern", O_WRONLY));
	ACT(EROFS, open("/elsewhere/kernel/core_pattern", O_WRONLY));
	/* A mount beneath /proc/sys, as binfmt_misc is on other kernels. */
	ACT(EROFS, open("/proc/sys/fs/epoll/kprobe_events", O_WRONLY | O_APPEND));
}

/* It starts in /proc/sys/kernel, with / open as descriptor 7. */
CASE(held_directories)
{
	ACT(EROFS, open("core_pattern", O_WRONLY));
	ACT(EROFS, openat(7, "proc/sys/kernel/core_pattern", O_WRONLY));
	ACT(EACCES, open("/proc/self/fd/7/dev/mem", O_RDONLY));
	CHECK(fcntl(7, F_GETFD) == 0 && readdir(fdopendir(7)));
}

static int start_child_in(const char *cgroup)
{
	int fd = open(cgroup, O_PATH);
	struct clone_args args = { .flags = CLONE_INTO_CGROUP, .cgroup = fd };
	pid_t child = fd < 0 ? -1 : syscall(SYS_clone3, &args, sizeof(args));

	if (child == 0)
		_exit(0);
	return child < 0 ? -1 : status_of(child);
}

/* It starts in a cgroup that allows 50 tasks, beside one named "other". */
CASE(cgroups)
{
	ACT(ENOENT, start_child_in("/sys/fs/cgroup/other"));
	/* The root cgroup has no such file, so a sandbox cannot name the root. */
	EXPECT(getenv("UNCONFINED") ? ENOENT : 0, access("/sys/fs/cgroup/pids.max", F_OK));
}

static int open_in_new_mount(const char *kind, const char *name)
{
	int context = fsopen(kind, 0), top;

	if (context < 0 || fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0)
		return -1;
	top = fsmount(context, 0, 0);
	return top < 0 ? -1 : openat(top, name, O_WRONLY);
}

static int make_writable(const char *path)
{
	struct mount_attr change = { .attr_clr = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NODEV };

	return mount_setattr(AT_FDCWD, path, 0, &change, sizeof(change));
}

/* Goes on in a child that has every capability in a set of new namespaces. */
static void unshare_everything(void)
{
	pid_t child;

	CHECK(unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWCGROUP) == 0);
	CHECK(put("/proc/self/uid_map", "0 0 1") > 0);
	child = fork();
	if (child)
		_exit(WEXITSTATUS(status_of(child)));
}

static int open_by_handle(const char *path)
{
	struct file_handle *file = map(PAGE, RW, ANONYMOUS, -1);
	int mount_id;

	file->handle_bytes = MAX_HANDLE_SZ;
	CHECK(name_to_handle_at(AT_FDCWD, path, file, &mount_id, 0) == 0);
	return open_by_handle_at(open(path, O_RDONLY), file, O_RDONLY);
}

CASE(mounts)
{
	ACT(EPERM, mount("proc", "/elsewhere", "proc", 0, NULL) ?: umount("/elsewhere"));
	ACT(EPERM, open_in_new_mount("proc", "sys/kernel/core_pattern"));
	ACT(EPERM, open_tree(AT_FDCWD, "/proc", OPEN_TREE_CLONE));
	ACT(EPERM, make_writable("/sys"));
	ACT(EPERM, umount("/elsewhere/kernel"));
	ACT(EPERM, setns(open("/proc/self/ns/mnt", O_RDONLY), 0));
	ACT(EPERM, setns(syscall(SYS_pidfd_open, 1, 0), CLONE_NEWNS));
	ACT(EPERM, open_by_handle("/"));
}

CASE(mounts_in_a_user_namespace)
{
	ACT(EPERM, unshare_everything(); mount("none", "/tmp", "cgroup2", 0, NULL));
	ACT(EACCES, unshare_everything(); open_in_new_mount("cgroup2", "cgroup.procs"));
	ACT(EPERM, unshare_everything(); open_in_new_mount("proc", "sysrq-trigger"));
	ACT(EPERM, unshare_everything(); open_in_new_mount("sysfs", "kernel/mm/transparent_hugepage/enabled"));
	ACT(EPERM, unshare_everything(); make_writable("/dev"));
	ACT(EINVAL, unshare_everything(); open_tree(AT_FDCWD, "/proc", OPEN_TREE_CLONE));
}

static int move_aside_and_back(const char *path)
{
	return rename(path, "/aside") ?: rename("/aside", path);
}

CASE(programs)
{
	char helper[8];

	ACT(EBUSY, move_aside_and_back("/sbin"));
	ACT(EBUSY, move_aside_and_back("/lib64"));
	ACT(EBUSY, move_aside_and_back("/run"));
	/* The test has made these two writable. */
	ACT(EROFS, open("/run/vmpl/bin", O_TMPFILE | O_WRONLY, 0700));
	ACT(EROFS, open("/etc", O_TMPFILE | O_WRONLY, 0700));
	CHECK(read(open("/proc/sys/kernel/modprobe", O_RDONLY), helper, sizeof(helper)) == 1);
}

CASE(terminals)
{
	int master, slave;

	CHECK(openpty(&master, &slave, NULL, NULL, NULL) == 0);
	ACT(EIO, CHECK(setsid() > 0 && ioctl(slave, TIOCSCTTY, 0) == 0); ioctl(slave, TIOCSTI, "x"));
	ACT(EIO, ioctl(slave, TIOCSTI, "x"));
	WORKS(CHECK(setsid() > 0 && ioctl(slave, TIOCSCTTY, 0) == 0); open("/dev/tty", O_RDWR));
	WORKS(open(ttyname(slave), O_RDWR | O_NOCTTY));
}

CASE(shared_state)
{
	struct timespec now;
	int segment = shmget(IPC_PRIVATE, 1, 0600);

	CHECK(clock_gettime(CLOCK_REALTIME, &now) == 0);
	ACT(EPERM, clock_gettime(CLOCK_REALTIME, &now) ?: clock_settime(CLOCK_REALTIME, &now));
	ACT(EPERM, adjtimex(&(struct timex){ .modes = ADJ_ESTERROR }));
	ACT(EPERM, timerfd_create(CLOCK_BOOTTIME_ALARM, 0));
	ACT(EPERM, socket(AF_INET, SOCK_RAW, IPPROTO_ICMP));
	ACT(EPERM, socket(AF_PACKET, SOCK_RAW, 0));
	/* With no mode bits it stands for another user's. */
	CHECK(segment >= 0 && shmctl(segment, IPC_SET, &(struct shmid_ds){}) == 0);
	ACT(EACCES, (long)shmat(segment, NULL, 0));
	CHECK(shmctl(segment, IPC_RMID, NULL) == 0);
}

/* For a copy of this program among the system's. */
CASE(own_file)
{
	ACT(EROFS, chmod("/proc/self/exe", 0755));
}

CASE(ordinary_work)
{
	struct sockaddr_in web = { AF_INET, htons(80), { htonl(INADDR_LOOPBACK) }, "" };

	WORKS(mq_open("/ordinary", O_CREAT | O_RDWR, 0600, NULL) < 0 ? -1 : mq_unlink("/ordinary"));
	WORKS(fchown(temporary_file(0), 12, 34));
	WORKS(setgid(34) ?: setuid(12));
	WORKS(bind(socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&web, sizeof(web)));
	WORKS(setpriority(PRIO_PROCESS, 0, -5));
	WORKS(mlock(map(16 * MIB, RW, ANONYMOUS, -1), 16 * MIB));
	WORKS(chroot("/tmp"));
	WORKS(unshare_everything(); getpid() == 1 ? 0 : -1);
	WORKS(put("/proc/self/oom_score_adj", "-100"));
	WORKS(put("/proc/self/comm", "renamed"));
	WORKS(open("/proc/sys/kernel/osrelease", O_RDONLY));
	WORKS(open("/sys/devices/system/cpu/online", O_RDONLY));
	WORKS(open("/dev/null", O_WRONLY | O_CREAT | O_TRUNC, 0666));
	WORKS(open("/dev/urandom", O_RDONLY));
	WORKS(open("/dev/stdout", O_WRONLY));
	WORKS(open("/dev/shm", O_TMPFILE | O_WRONLY, 0600));
	WORKS(open("/run", O_TMPFILE | O_WRONLY, 0600));
	WORKS(mkdir("/new", 0700) ?: rename("/new", "/var/new") ?: rmdir("/var/new"));
	WORKS(personality(ADDR_NO_RANDOMIZE); execlp("grep", "grep", "-q", "00040000", "/proc/self/personality", NULL));
}
