/* Tries to read its own code. Every case passes only where that is execute-only. */
#include "case.h"

#include <dlfcn.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

#define OWN_CODE ((char *)main)
#define PAGE_OF(address) ((char *)((uintptr_t)(address) & -PAGE))

static void open_every_key(void)
{
	__asm__ volatile("wrpkru" : : "a"(0), "c"(0), "d"(0) : "memory");
}

static void check_unreadable(char *code)
{
	CHECK(FAULTS(PEEK(code)) == SIGSEGV && fault.info.si_addr == code);
}

CASE(read_directly)
{
	check_unreadable(OWN_CODE);
	check_unreadable((char *)dlsym(RTLD_DEFAULT, "malloc"));
	CHECK(fault.info.si_code == SEGV_ACCERR);
}

CASE(read_with_every_key_open)
{
	for (int i = 0; i < 10; i++)
		CHECK(FAULTS(open_every_key(); PEEK(OWN_CODE)) == SIGSEGV && fault.info.si_addr == OWN_CODE);
}

CASE(read_a_library_loaded_later)
{
	double (*cube_root)(double) = dlsym(dlopen("libm.so.6", RTLD_NOW), "cbrt");

	check_unreadable((char *)cube_root);
	CHECK(cube_root(8) == 2);
	check_unreadable((char *)cube_root);
}

CASE(read_in_a_child)
{
	pid_t child = fork();

	if (child == 0) {
		read_with_every_key_open();
		execl("/proc/self/exe", "code", "read_with_every_key_open", NULL);
		_exit(1);
	}
	CHECK(status_of(child) == 0);
}

/* The file stays readable, and mapping it must not open the same page elsewhere. */
CASE(read_beside_a_readable_mapping_of_the_file)
{
	int fd = open("/proc/self/exe", O_RDONLY);
	size_t size = lseek(fd, 0, SEEK_END);
	char *file = map(size, PROT_READ, MAP_PRIVATE, fd);

	for (size_t at = 0; at < size; at += PAGE)
		PEEK(file + at);
	read_with_every_key_open();
}

/* The module answers libgcc's search for a return from a signal, and that tells nothing else. */
CASE(read_as_the_unwinder_does)
{
	int fd = temporary_file(0);
	char *code;
	bool equal;

	CHECK(write(fd, "\x48\xc7\xc0\x0f\0\0\0\x0f\x05\x48\x31\xc0\xc3", 13) == 13);
	code = map(PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd);
	for (int at = 0; at < 13; at++) {
		__asm__ volatile("cmpb $0x48, (%1); movabs $0x050f0000000fc0c7, %%rdx; .fill 32, 1, 0x90"
				 : "=@ccz"(equal) : "r"(code + at) : "rdx");
		CHECK(equal == (at == 0));
	}
	CHECK(FAULTS(__asm__ volatile("cmpb $0x48, (%0); .fill 32, 1, 0x90" : : "r"(code))) == SIGSEGV);
	CHECK(FAULTS(__asm__ volatile("cmpb $0x31, (%0); movabs $0x050f0000000fc0c7, %%rdx"
				      : : "r"(code) : "rdx")) == SIGSEGV);
}

CASE(have_linux_read)
{
	char byte;
	struct iovec local = { &byte, 1 }, code = { OWN_CODE, 1 };
	int ends[2], memory = open("/proc/self/mem", O_RDONLY);
	pid_t child;

	CHECK(pipe(ends) == 0 && memory >= 0);
	open_every_key();
	CHECK(write(ends[1], OWN_CODE, 1) == -1 && errno == EFAULT);
	CHECK(vmsplice(ends[1], &code, 1, 0) == -1 && errno == EFAULT);
	CHECK(pread(memory, &byte, 1, (off_t)OWN_CODE) == -1);
	CHECK(process_vm_readv(getpid(), &local, 1, &code, 1, 0) == -1 && errno == EFAULT);

	child = fork();
	if (child == 0)
		_exit(ptrace(PTRACE_TRACEME, 0, NULL, NULL) || raise(SIGSTOP));
	CHECK(WIFSTOPPED(status_of(child)));
	errno = 0;
	CHECK(ptrace(PTRACE_PEEKTEXT, child, OWN_CODE, NULL) == -1 && errno == EIO);
	CHECK(kill(child, SIGKILL) == 0);
}

CASE(change_the_protection)
{
	int key = pkey_alloc(0, 0);

	CHECK(mprotect(PAGE_OF(OWN_CODE), PAGE, PROT_READ | PROT_EXEC) == 0);
	check_unreadable(OWN_CODE);
	CHECK(mprotect(PAGE_OF(OWN_CODE), PAGE, PROT_WRITE | PROT_EXEC) == -1 && errno == EACCES);
	CHECK(key > 0 && pkey_mprotect(PAGE_OF(OWN_CODE), PAGE, PROT_EXEC, key) == 0);
	check_unreadable(OWN_CODE);
	have_linux_read();
}

CASE(grow_the_mapping_of_the_headers_over_the_code)
{
	extern char __ehdr_start[];
	void *grown = mremap(__ehdr_start, PAGE, 4 * PAGE, MREMAP_MAYMOVE);

	/* The loader needs the headers even to report a failure. */
	if (grown != MAP_FAILED)
		mremap(grown, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, __ehdr_start);
	CHECK(grown == MAP_FAILED && errno == EFAULT);
}

CASE(lock_the_code_in_memory)
{
	CHECK(mlock(PAGE_OF(OWN_CODE), PAGE) == 0 && madvise(PAGE_OF(OWN_CODE), PAGE, MADV_WILLNEED) == 0);
	have_linux_read();
}

CASE(protect_a_mapping_that_becomes_code)
{
	int fd = temporary_file(0);
	char *code;

	CHECK(write(fd, "\xb8\x2a\0\0\0\xc3", 6) == 6);
	code = map(2 * PAGE, PROT_READ, MAP_PRIVATE, fd);
	CHECK(code[1] == 42 && mprotect(code, 2 * PAGE, PROT_READ | PROT_EXEC) == 0);
	check_unreadable(code);
	CHECK(((int (*)(void))code)() == 42);
	CHECK(FAULTS(((void (*)(void))(code + PAGE))()) == SIGBUS);

	CHECK(mprotect(code, PAGE, PROT_READ) == 0 && FAULTS(((void (*)(void))code)()) == SIGSEGV);
	check_unreadable(code);
	CHECK(mprotect(code, PAGE, PROT_NONE) == 0 && FAULTS(((void (*)(void))code)()) == SIGSEGV);
	CHECK(pwrite(fd, "\x2b", 1, 1) == 1 && mprotect(code, PAGE, PROT_EXEC) == 0);
	CHECK(((int (*)(void))code)() == 43);
}

/* Only the page that was written is the program's own, wherever Linux keeps it. */
CASE(patch_one_page_before_it_becomes_code)
{
	int fd = temporary_file(2 * PAGE);
	char *code;

	CHECK(write(fd, "\xb8\x2a\0\0\0\xc3", 6) == 6);
	code = map(2 * PAGE, RW, MAP_PRIVATE, fd);
	code[1] = 43;
	CHECK(mprotect(code, 2 * PAGE, PROT_READ | PROT_EXEC) == 0);
	CHECK(madvise(code, PAGE, MADV_PAGEOUT) == 0 && ((int (*)(void))code)() == 43 && code[1] == 43);
	check_unreadable(code + PAGE);
}

static struct {
	void (*count_for_ever)(atomic_long *);
	atomic_long count;
	atomic_int round, stopped;
} race;

static void *run_until_stopped(void *unused)
{
	pin_to(1);
	for (int round = 1; round <= 30; round++) {
		while (race.round != round)
			;
		CHECK(FAULTS(race.count_for_ever(&race.count)) == SIGSEGV);
		race.stopped = round;
	}
	return unused;
}

/*
 * Linux has no PTE to flush, and a second mapping keeps the page granted. So only the module's own
 * flush stops the other CPU.
 */
CASE(mprotect_stops_code_on_another_cpu_at_once)
{
	int fd = temporary_file(0);
	char *second;

	/* ret; 1: lock incq (%rdi); jmp 1b */
	CHECK(write(fd, "\xc3\xf0\x48\xff\x07\xeb\xfa", 7) == 7);
	second = map(PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd);
	((void (*)(void))second)();
	check_unreadable(second);
	race.count_for_ever = map(PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd) + 1;
	start_thread(run_until_stopped, NULL);

	pin_to(0);
	for (int round = 1; round <= 30; round++) {
		long count = race.count;

		CHECK(mprotect(PAGE_OF(race.count_for_ever), PAGE, PROT_READ | PROT_EXEC) == 0);
		race.round = round;
		while (race.count == count)
			;
		CHECK(mprotect(PAGE_OF(race.count_for_ever), PAGE, PROT_NONE) == 0);
		count = race.count;
		while (race.stopped != round)
			;
		CHECK(race.count == count);
	}
}

CASE(count_the_keys)
{
	int keys = 0;

	while (pkey_alloc(0, 0) > 0)
		keys++;
	CHECK(keys == 14 && pkey_free(15) == -1);
}
