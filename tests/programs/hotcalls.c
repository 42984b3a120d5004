/* Calls that stay in the level. Each trap is sprung many times, with the program on a spare vCPU. */
#include "case.h"

#include <arpa/inet.h>
#include <asm/prctl.h>
#include <dirent.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/rseq.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <x86intrin.h>

#define ROUNDS 6
#define NOBODY 65534
/* By this number, the test knows the last call before a trap. */
#define MARK_FD 99

static int null;
static char bytes[256 << 10];
static volatile sig_atomic_t signals;

static void warm_up(void)
{
	if (!null) {
		null = open("/dev/null", O_RDWR);
		CHECK(dup2(null, MARK_FD) == MARK_FD);
	}
	for (int i = 0; i < 500; i++)
		CHECK(write(null, "x", 1) == 1);
	CHECK(write(MARK_FD, "x", 1) == 1);
}

#define EACH_ROUND for (int round = 0; round < ROUNDS && (warm_up(), true); round++)
#define FAILS(call, error) ((call) == -1 && errno == (error))

static void count_signal(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info, (void)context;
	signals++;
}

static void refuse(int number, int flags)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EDOM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){ 4, steps }) == 0);
}

CASE(many_writes)
{
	for (size_t i = 0; i < 2 * repetitions(); i++)
		warm_up();
}

CASE(many_ids)
{
	for (size_t i = 0; i < 100 * repetitions(); i++)
		CHECK(syscall(SYS_getpid) == syscall(SYS_gettid));
}

CASE(files_keep_their_place)
{
	int fd = temporary_file(0);
	char a[3], b[3];

	EACH_ROUND {
		CHECK(write(fd, "ab", 2) == 2);
		CHECK(writev(fd, (struct iovec[]){ { "c", 1 }, { "def", 3 } }, 2) == 4);
		CHECK(pwrite(fd, "B", 1, 6 * round + 1) == 1);
		CHECK(lseek(fd, -6, SEEK_CUR) == 6 * round);
		CHECK(readv(fd, (struct iovec[]){ { a, 3 }, { b, 3 } }, 2) == 6);
		CHECK(!memcmp(a, "aBc", 3) && !memcmp(b, "def", 3) && read(fd, a, 3) == 0);
		CHECK(pread(fd, a, 3, 6 * round + 4) == 2 && a[0] == 'e');
	}
}

CASE(errors_are_those_of_linux)
{
	int fd = temporary_file(PAGE), ends[2], closed = dup(fd), path = open("/dev/null", O_PATH);

	warm_up();
	CHECK(pipe2(ends, O_NONBLOCK) == 0 && close(closed) == 0);
	EACH_ROUND {
		CHECK(FAILS(write(closed, "x", 1), EBADF) && FAILS(read(path, bytes, 1), EBADF));
		CHECK(FAILS(write(ends[0], "x", 1), EBADF) && FAILS(read(ends[0], bytes, 1), EAGAIN));
		CHECK(FAILS(pread(ends[0], bytes, 1, 0), ESPIPE) && FAILS(lseek(ends[0], 0, 0), ESPIPE));
		CHECK(FAILS(pread(fd, bytes, 1, -1), EINVAL) && FAILS(lseek(fd, -1, SEEK_SET), EINVAL));
		CHECK(FAILS(syscall(SYS_read, fd, 16, 1), EFAULT) && FAILS(syscall(SYS_read, fd, "x", 1), EFAULT));
		CHECK(FAILS(syscall(SYS_read, fd, 0xffffffff81000000, 1), EFAULT));
	}
}

CASE(keys_bind_the_copy)
{
	char *page = map(PAGE, RW, ANONYMOUS, -1);
	int key = pkey_alloc(0, 0), zero = open("/dev/zero", O_RDONLY);

	CHECK(pkey_mprotect(page, PAGE, RW, key) == 0);
	EACH_ROUND {
		CHECK(pkey_set(key, 0) == 0 && read(zero, page, 8) == 8);
		CHECK(pkey_set(key, PKEY_DISABLE_WRITE) == 0 && FAILS(read(zero, page, 8), EFAULT));
	}
}

CASE(sigpipe_and_sigxfsz_reach_the_caller)
{
	int ends[2], fd = temporary_file(0);

	handle(SIGPIPE, count_signal, 0);
	handle(SIGXFSZ, count_signal, 0);
	CHECK(pipe(ends) == 0 && close(ends[0]) == 0);
	CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ MIB, MIB }) == 0);
	EACH_ROUND {
		CHECK(FAILS(write(ends[1], "x", 1), EPIPE) && signals == 2 * round + 1);
		CHECK(FAILS(pwrite(fd, "x", 1, MIB), EFBIG) && signals == 2 * round + 2);
	}
}

/* A write clears the set-user-id bit unless root makes it. */
CASE(credentials_are_never_stale)
{
	int fd = temporary_file(0);
	struct stat file;

	EACH_ROUND {
		CHECK(fchmod(fd, 04700) == 0 && write(fd, "x", 1) == 1);
		CHECK(fstat(fd, &file) == 0 && file.st_mode & S_ISUID);
		CHECK(syscall(SYS_setresuid, -1, NOBODY, -1) == 0 && geteuid() == NOBODY && getuid() == 0);
		warm_up();
		CHECK(write(fd, "x", 1) == 1 && fstat(fd, &file) == 0 && !(file.st_mode & S_ISUID));
		CHECK(syscall(SYS_setresuid, -1, 0, -1) == 0 && geteuid() == 0);
	}
}

CASE(a_later_filter_is_obeyed)
{
	warm_up();
	refuse(SYS_write, 0);
	refuse(SYS_getpid, 0);
	for (int i = 0; i < 100; i++)
		CHECK(FAILS(write(null, "x", 1), EDOM) && FAILS(syscall(SYS_getpid), EDOM));
}

static atomic_int stage;

static void *call_until_filtered(void *unused)
{
	/* So many that the emulator's counters show whether the proxy was answering them. */
	for (int i = 0; i < 10000; i++)
		CHECK(syscall(SYS_getpid) > 0);
	for (bool filtered = false; !filtered; atomic_fetch_or(&stage, 1)) {
		filtered = stage & 2;
		CHECK(FAILS(syscall(SYS_getpid), EDOM) || !filtered);
	}
	return unused;
}

CASE(another_threads_filter_binds_at_once)
{
	pthread_t thread = start_thread(call_until_filtered, NULL);

	while (!stage)
		usleep(1000);
	refuse(SYS_getpid, SECCOMP_FILTER_FLAG_TSYNC);
	atomic_fetch_or(&stage, 2);
	CHECK(pthread_join(thread, NULL) == 0);
}

CASE(a_tracer_sees_every_call)
{
	int status, seen = 0;
	pid_t child = fork();

	if (child == 0) {
		warm_up();
		CHECK(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0 && raise(SIGSTOP) == 0);
		for (int i = 0; i < 20; i++)
			CHECK(write(null, "x", 1) == 1 && getuid() == 0);
		_exit(0);
	}
	while (WIFSTOPPED(status = status_of(child))) {
		struct user_regs_struct regs;

		CHECK(ptrace(PTRACE_GETREGS, child, 0, &regs) == 0 && ptrace(PTRACE_SYSCALL, child, 0, 0) == 0);
		seen += regs.orig_rax == SYS_write || regs.orig_rax == SYS_getuid;
	}
	CHECK(status == 0 && seen == 80);
}

static void connect_ends(int ends[2])
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, {} };
	int server = socket(AF_INET, SOCK_STREAM, 0), small = 4096;
	socklen_t size = sizeof(address);

	CHECK(bind(server, &address, size) == 0 && listen(server, 1) == 0);
	CHECK(getsockname(server, &address, &size) == 0);
	ends[1] = socket(AF_INET, SOCK_STREAM, 0);
	CHECK(setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &small, sizeof(small)) == 0);
	CHECK(connect(ends[1], &address, size) == 0 && (ends[0] = accept(server, NULL, NULL)) >= 0);
}

static void block_on(int ends[2])
{
	pid_t child;

	handle(SIGALRM, count_signal, 0);
	EACH_ROUND {
		signal_every(20000);
		CHECK(FAILS(read(ends[0], bytes, 1), EINTR));
		signal_every(0);
	}
	child = fork();
	if (child == 0) {
		for (ssize_t left = sizeof(bytes), got; left; left -= got)
			CHECK((got = read(ends[0], bytes, left)) > 0);
		_exit(0);
	}
	warm_up();
	CHECK(write(ends[1], bytes, sizeof(bytes)) == sizeof(bytes) && status_of(child) == 0);
}

CASE(blocking_calls_block_and_can_be_interrupted)
{
	int ends[2];

	CHECK(pipe(ends) == 0);
	block_on(ends);
	connect_ends(ends);
	block_on(ends);
}

CASE(the_program_has_no_other_thread)
{
	DIR *tasks = opendir("/proc/self/task");
	int entries = 0;

	warm_up();
	while (readdir(tasks))
		entries++;
	CHECK(entries == 3 && unshare(CLONE_NEWUSER) == 0 && getuid() == NOBODY);
}

/* Where the window has the run pages for hotcalls, and the answers to CPUID. */
CASE(the_window_is_out_of_reach)
{
	int fd = temporary_file(0);

	for (uintptr_t number = 64; number <= 128; number += 64) {
		char *page = (char *)0xffffff0000000000 + number * PAGE;

		warm_up();
		CHECK(FAULTS(PEEK(page)) == SIGSEGV && FAULTS(POKE(page)) == SIGSEGV);
		CHECK(FAILS(syscall(SYS_write, fd, page, 8), EFAULT));
	}
}

/* Makes a call with @value in a vector register, which it must keep. Only the spare vCPU has seen that. */
static long call_holding(uint64_t value, long number, long first, long second, long third)
{
	uint64_t kept;

	__asm__ volatile("movq %[value], %%xmm7; syscall; movq %%xmm7, %[kept]"
			 : "+a"(number), [kept] "=r"(kept)
			 : "D"(first), "S"(second), "d"(third), [value] "r"(value)
			 : "rcx", "r11", "xmm7", "memory");
	CHECK(kept == value);
	return number;
}

static volatile uint32_t in_frame;

static void look_at_frame(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info;
	in_frame = ((ucontext_t *)context)->uc_mcontext.fpregs->_xmm[7].element[0];
	warm_up();
	call_holding(0, SYS_getppid, 0, 0, 0);
}

CASE(a_signal_frame_has_the_vector_state)
{
	handle(SIGUSR1, look_at_frame, 0);
	EACH_ROUND
		CHECK(call_holding(100 + round, SYS_kill, getpid(), SIGUSR1, 0) == 0 && in_frame == 100u + round);
}

CASE(a_child_and_a_sleeper_keep_the_vector_state)
{
	EACH_ROUND {
		pid_t child = call_holding(200 + round, SYS_fork, 0, 0, 0);

		if (child == 0)
			_exit(0);
		CHECK(status_of(child) == 0);
		warm_up();
		CHECK(call_holding(300 + round, SYS_poll, 0, 0, 20) == 0);
	}
}

CASE(a_tracer_finds_the_vector_state_of_a_sleeper)
{
	struct user_fpregs_struct state;
	int ends[2];

	CHECK(pipe(ends) == 0);
	for (unsigned int round = 0; round < ROUNDS; round++) {
		pid_t child = fork();

		if (child == 0) {
			warm_up();
			_exit(call_holding(400 + round, SYS_read, ends[0], (long)bytes, 1) != 1);
		}
		for (struct user_regs_struct regs = {}; regs.orig_rax != SYS_read || !regs.rip;) {
			usleep(50000);
			CHECK(ptrace(PTRACE_SEIZE, child, 0, 0) == 0 && ptrace(PTRACE_INTERRUPT, child, 0, 0) == 0);
			CHECK(WIFSTOPPED(status_of(child)) && ptrace(PTRACE_GETREGS, child, 0, &regs) == 0);
			CHECK(ptrace(PTRACE_GETFPREGS, child, 0, &state) == 0 && ptrace(PTRACE_DETACH, child, 0, 0) == 0);
		}
		CHECK(state.xmm_space[7 * 4] == 400 + round);
		CHECK(write(ends[1], "x", 1) == 1 && status_of(child) == 0);
	}
}

__attribute__((target("fsgsbase"))) static void exchange_gs_base(uint64_t ours, uint64_t linuxs)
{
	uint64_t base;

	_writegsbase_u64(ours);
	CHECK(syscall(SYS_arch_prctl, ARCH_GET_GS, &base) == 0 && base == ours);
	CHECK(syscall(SYS_arch_prctl, ARCH_SET_GS, linuxs) == 0 && _readgsbase_u64() == linuxs);
}

CASE(both_sides_can_set_a_segment_base)
{
	EACH_ROUND
		exchange_gs_base(0x1000 + round, 0x2000 + round);
}

/* Linux changes the keys in this call, and nothing else of the extended state. */
CASE(a_new_key_has_its_rights)
{
	EACH_ROUND {
		int key = call_holding(500 + round, SYS_pkey_alloc, 0, PKEY_DISABLE_WRITE, 0);

		CHECK(pkey_get(key) == PKEY_DISABLE_WRITE && pkey_set(key, 0) == 0 && pkey_free(key) == 0);
	}
}

CASE(the_program_sees_the_cpu_of_its_task)
{
	volatile struct rseq *area = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);

	EACH_ROUND {
		unsigned int by_call, by_vdso, by_instruction, by_rseq;
		struct rusage before, after;

		CHECK(getrusage(RUSAGE_THREAD, &before) == 0 && syscall(SYS_getcpu, &by_call, NULL, NULL) == 0);
		CHECK(getcpu(&by_vdso, NULL) == 0);
		__rdtscp(&by_instruction);
		by_rseq = area->cpu_id;
		CHECK(getrusage(RUSAGE_THREAD, &after) == 0);
		/* Only a task that was switched out can have moved. */
		CHECK(before.ru_nivcsw + before.ru_nvcsw != after.ru_nivcsw + after.ru_nvcsw ||
		      (by_call == by_vdso && by_call == by_instruction && by_call == by_rseq));
	}
}

CASE(a_signal_reaches_a_program_that_computes)
{
	handle(SIGALRM, count_signal, 0);
	EACH_ROUND {
		signals = 0;
		signal_every(2000);
		while (!signals)
			;
		signal_every(0);
	}
}

CASE(unmapped_memory_is_gone_at_once)
{
	EACH_ROUND {
		char *page = map(PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1);

		POKE(page);
		CHECK(mprotect(page, PAGE, PROT_READ) == 0 && FAULTS(POKE(page)) == SIGSEGV && *page == 1);
		CHECK(munmap(page, PAGE) == 0 && FAULTS(PEEK(page)) == SIGSEGV);
	}
}
