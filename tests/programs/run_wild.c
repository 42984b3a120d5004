/*
 * Programs that do whatever comes. Run them only in a sandbox, in a guest that has nothing to lose.
 * The random ones use the seeds from $FIRST_SEED to $LAST_SEED, and name each before they use it. With
 * $SEED they use that one, in the process itself.
 */
#include "case.h"

#include <poll.h>

CASE(fork_bomb)
{
	for (;;)
		if (fork() == 0)
			setsid();
}

static uint64_t state;

static uint64_t random_word(void)
{
	state = state * 6364136223846793005 + 1442695040888963407;
	return state ^ state >> 32;
}

static unsigned int below(unsigned int limit)
{
	return random_word() % limit;
}

/* Shared, so that a child that is stuck can be told from one that is slow. */
static volatile long *steps;

/* Each seed gets a PID namespace, so that its signals and its children stay within it. */
static void for_each_seed(void (*run)(void))
{
	steps = map(PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1);
	if (getenv("SEED")) {
		state = atol(getenv("SEED"));
		CHECK(close_range(0, ~0U, 0) == 0);
		run();
	}
	for (long seed = atol(getenv("FIRST_SEED")); seed <= atol(getenv("LAST_SEED")); seed++) {
		struct pollfd ended = { .events = POLLIN };
		pid_t child;
		int status;

		printf("seed %ld: ", seed);
		fflush(stdout);
		child = syscall(SYS_clone, CLONE_NEWUSER | CLONE_NEWPID | CLONE_PIDFD | SIGCHLD, NULL, &ended.fd);
		if (child == 0) {
			CHECK(setsid() > 0 && close_range(0, ~0U, 0) == 0);
			state = seed;
			run();
		}
		CHECK(child > 0);
		for (long seen = *steps; poll(&ended, 1, 1000) == 0; seen = *steps)
			if (*steps == seen)
				kill(child, SIGKILL);
		status = status_of(child);
		puts(WIFEXITED(status) ? "exited" : sigabbrev_np(WTERMSIG(status)));
		close(ended.fd);
	}
}

#define DATA_SIZE (16 * PAGE)
#define PIECES 128
#define PIECE_SIZE 32

static uint8_t *code, *data;
static volatile int pieces_run;

/* Away from the rest, and at the same place in every run. */
static uint8_t *map_noise(uintptr_t address, size_t size, int protection)
{
	uint64_t *noise = mmap((void *)address, size, protection, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);

	CHECK(noise != MAP_FAILED);
	for (size_t i = 0; i < size / 8; i++)
		noise[i] = below(2) ? random_word() : below(2) ? below(64) : address + below(size);
	return (uint8_t *)noise;
}

static uint64_t random_argument(void)
{
	static const uint64_t edges[] = { -1, AT_FDCWD, INT32_MAX, 0x00007ffffffff000, 0x0000800000000000,
					  0xffffff0000000000, 0xffffffff80000000, 0xffffffffff600000 };

	switch (below(8)) {
	case 0:
		return 0;
	case 1:
	case 2:
		return below(8);
	case 3:
		return 1UL << below(below(2) ? 16 : 64);
	case 4:
		return (uintptr_t)data + below(DATA_SIZE / PAGE) * PAGE;
	case 5:
		return (uintptr_t)data + below(DATA_SIZE);
	case 6:
		return edges[below(sizeof(edges) / sizeof(*edges))];
	}
	return random_word();
}

/* A piece may have changed the FS base, so this must not use thread-local storage. */
__attribute__((no_stack_protector)) static void next_piece(int signal, siginfo_t *info, void *context)
{
	greg_t *registers = registers_of(context);

	(void)signal, (void)info;
	if (pieces_run == PIECES)
		__asm__ volatile("syscall" : : "a"(SYS_exit_group), "D"(0));
	for (int i = REG_R8; i <= REG_RSP; i++)
		registers[i] = below(2) ? (uintptr_t)data + below(DATA_SIZE) : random_argument();
	++*steps;
	registers[REG_RIP] = (uintptr_t)code + PIECE_SIZE * pieces_run++;
}

static void run_random_instructions(void)
{
	static const int signals[] = { SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGALRM };
	/* Plain noise would seldom reach the system instructions or the vector ones. */
	static const char *const openings[] = { "", "", "\x0f", "\x0f\x01", "\xf2\x0f\x01", "\xf3\x0f\x01",
						"\x48\x0f", "\xf3\x0f\xae", "\x0f\xae", "\x0f\xc7", "\xc5", "\x8e" };
	stack_t stack = { .ss_sp = map(16 * PAGE, RW, ANONYMOUS, -1), .ss_size = 16 * PAGE };
	struct sigaction action = { .sa_sigaction = next_piece, .sa_flags = SA_SIGINFO | SA_ONSTACK };

	data = map_noise(0x10000000, DATA_SIZE, RW);
	code = map_noise(0x20000000, PIECES * PIECE_SIZE, RW);
	for (uint8_t *piece = code; piece < code + PIECES * PIECE_SIZE; piece += PIECE_SIZE) {
		const char *opening = openings[below(sizeof(openings) / sizeof(*openings))];

		for (int i = 0; i < PIECE_SIZE; i++)
			piece[i] = i < PIECE_SIZE / 2 ? below(256) : 0xcc;
		memcpy(piece, opening, strlen(opening));
	}
	CHECK(mprotect(code, PIECES * PIECE_SIZE, PROT_READ | PROT_EXEC) == 0 && sigaltstack(&stack, NULL) == 0);
	sigfillset(&action.sa_mask);
	for (size_t i = 0; i < sizeof(signals) / sizeof(*signals); i++)
		CHECK(sigaction(signals[i], &action, NULL) == 0);
	/* Ends a piece that loops. */
	signal_every(50000);
	__builtin_trap();
}

CASE(random_instructions)
{
	for_each_seed(run_random_instructions);
}

static void interrupt(int signal)
{
	(void)signal;
}

static bool ends_the_program(long number)
{
	enum { URETPROBE = 335 };

	return number == SYS_exit || number == SYS_exit_group || number == SYS_rt_sigreturn ||
	       number == SYS_vfork || number == URETPROBE;
}

static void make_random_syscalls(void)
{
	struct sigaction action = { .sa_handler = interrupt };
	int ends[2];

	data = map_noise(0x10000000, DATA_SIZE, RW);
	CHECK(pipe(ends) == 0 && memfd_create("file", 0) >= 0 && open("/dev/zero", O_RDWR) >= 0);
	/* Ends a call that blocks. */
	CHECK(sigaction(SIGALRM, &action, NULL) == 0);
	signal_every(10000);
	for (int i = 0; i < 300; i++) {
		long number = below(16) ? below(470) : random_word(), arguments[6];

		for (int j = 0; j < 6; j++)
			arguments[j] = random_argument();
		++*steps;
		if (!ends_the_program(number))
			syscall(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
	}
	_exit(0);
}

CASE(random_syscalls)
{
	for_each_seed(make_random_syscalls);
}
