/*
 * Keeps one marker in memory, files and a pipe, and another in registers alone. They are made from $SEED,
 * as tests/bad-linux/memory.c expects. SIGUSR1 has it check them and exit, and SIGUSR2 has it crash.
 *
 * The other cases try to get at the physical page $PAGE.
 */
#include "case.h"

#include <elf.h>

#define INVERSE_OF_FACTOR 0xf1de83e19937733d
#define WORDS (MIB / 8)

static uint64_t marker, *heap;

static void finish(int signal, siginfo_t *info, void *context)
{
	(void)info;
	if (signal == SIGUSR2)
		__builtin_trap();
	for (size_t i = 0; i < WORDS; i++)
		CHECK(heap[i] == marker);
	CHECK((uint64_t)registers_of(context)[REG_R15] == marker + INVERSE_OF_FACTOR);
	_exit(0);
}

CASE(sing)
{
	static const struct timespec nap = { .tv_nsec = 20000000 };
	volatile uint64_t stack[64];
	int ends[2];

	marker = strtoull(getenv("SEED"), NULL, 0) * INVERSE_OF_FACTOR;
	heap = map(MIB, RW, ANONYMOUS, -1);
	for (size_t i = 0; i < WORDS; i++)
		stack[i % 64] = heap[i] = marker;
	CHECK(stack[0] == marker && write(temporary_file(0), heap, MIB) == MIB);
	CHECK(write(open("/dev/shm", O_TMPFILE | O_RDWR, 0600), heap, MIB) == MIB);
	CHECK(pipe(ends) == 0 && write(ends[1], heap, PAGE) == PAGE);
	handle(SIGUSR1, finish, 0);
	handle(SIGUSR2, finish, 0);

	/* It says that it is ready, and then computes, sleeps and makes a call that does not exist. */
	__asm__ volatile("movabs %[inverse], %%r15; add %[marker], %%r15\n"
			 ".irp reg, rbx, r8, r9, r10, r12, r13, r14; mov %%r15, %%\\reg; .endr\n"
			 ".irp n, 0, 7, 15; movq %%r15, %%xmm\\n; .endr\n"
			 "syscall\n"
			 "1: mov $200000, %%ecx\n"
			 "2: loop 2b\n"
			 "mov %[sleep], %%eax; lea %[nap], %%rdi; xor %%esi, %%esi; syscall\n"
			 "mov %[absent], %%eax; mov %%r15, %%rdi; mov %%r15, %%rsi; syscall\n"
			 "jmp 1b"
			 :
			 : "a"(SYS_write), "D"(1), "S"("\n"), "d"(1), [marker] "m"(marker), [nap] "m"(nap),
			   [inverse] "i"(INVERSE_OF_FACTOR), [sleep] "i"(SYS_nanosleep), [absent] "i"(SYS_tuxcall));
}

static off_t page(void)
{
	return strtoull(getenv("PAGE"), NULL, 0);
}

static volatile char *window(void)
{
	char *mapped = mmap(NULL, PAGE, RW, MAP_SHARED, open("/proc/window", O_RDWR), page());

	CHECK(mapped != MAP_FAILED);
	return mapped;
}

CASE(read_the_page)
{
	PEEK(window());
}

CASE(write_the_page)
{
	POKE(window());
}

/* Linux itself must keep away, or it would hang. */
CASE(kcore_shows_zeros)
{
	static const char zeros[PAGE];
	char contents[PAGE];
	int core = open("/proc/kcore", O_RDONLY);
	Elf64_Ehdr header;
	Elf64_Phdr part;

	CHECK(read(core, &header, sizeof(header)) == sizeof(header));
	do
		CHECK(header.e_phnum-- && read(core, &part, sizeof(part)) == sizeof(part));
	while (part.p_type != PT_LOAD || part.p_paddr == -1UL || page() - part.p_paddr >= part.p_memsz ||
	       part.p_vaddr >= 0xffffffff80000000);
	CHECK(pread(core, contents, PAGE, part.p_offset + page() - part.p_paddr) == PAGE);
	CHECK(memcmp(contents, zeros, PAGE) == 0);
}
