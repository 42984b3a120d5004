/* Work whose faults the module should foresee, and what a program may notice of that. */
#include "case.h"

#define RX (PROT_READ | PROT_EXEC)
#define RET 0xc3
#define MOV_TO_EAX 0xb8

static void write_pages(char *memory, size_t size)
{
	for (size_t at = 0; at < size; at += PAGE)
		POKE(memory + at);
}

static void read_pages(const char *memory, size_t size)
{
	for (size_t at = 0; at < size; at += PAGE)
		CHECK(((const volatile char *)memory)[at] == 1);
}

/* 4,096 small pages, which 128 faults would map. */
#define LARGE (16 * MIB)

static char *large_and_written(void)
{
	char *memory = map(LARGE, RW, ANONYMOUS, -1);

	CHECK(madvise(memory, LARGE, MADV_NOHUGEPAGE) == 0);
	write_pages(memory, LARGE);
	return memory;
}

CASE(small_mappings)
{
	for (size_t i = 0; i < repetitions(); i++) {
		char *memory = map(16 * PAGE, RW, ANONYMOUS, -1);

		write_pages(memory, 16 * PAGE);
		CHECK(munmap(memory, 16 * PAGE) == 0);
	}
}

CASE(small_files)
{
	static const char contents[16 * PAGE] = { [0 ... 16 * PAGE - 1] = 1 };
	int fd = temporary_file(0);

	CHECK(write(fd, contents, sizeof(contents)) == sizeof(contents));
	for (size_t i = 0; i < repetitions(); i++) {
		char *memory = map(sizeof(contents), PROT_READ, MAP_PRIVATE, fd);

		read_pages(memory, sizeof(contents));
		CHECK(munmap(memory, sizeof(contents)) == 0);
	}
}

/* A mapping alone must not fill a file's holes, nor stop showing what is written to the file. */
CASE(untouched_files)
{
	int fd = temporary_file(4 * PAGE);
	char *writable, *readable = map(4 * PAGE, PROT_READ, MAP_PRIVATE, fd);
	unsigned char resident[4];

	CHECK(mincore(readable, 4 * PAGE, resident) == 0);
	for (int page = 0; page < 4; page++)
		CHECK(!(resident[page] & 1) && pwrite(fd, "a", 1, page * PAGE) == 1);
	readable = map(4 * PAGE, PROT_READ, MAP_PRIVATE, fd);
	writable = map(4 * PAGE, RW, MAP_PRIVATE, fd);
	CHECK(pwrite(fd, "b", 1, PAGE) == 1 && readable[PAGE] == 'b' && writable[PAGE] == 'b');
}

/* The two mappings lie as a library's code and data do. */
CASE(data_written_after_its_mapping)
{
	int fd = temporary_file(4 * PAGE);
	char *code = map(4 * PAGE, RX, MAP_PRIVATE, fd), *data = code + 2 * PAGE;

	CHECK(mmap(data, 2 * PAGE, RW, MAP_PRIVATE | MAP_FIXED | MAP_DENYWRITE, fd, 2 * PAGE) == data);
	PEEK(data);
	CHECK(pwrite(fd, "a", 1, 3 * PAGE) == 1 && data[PAGE] == 'a');
}

CASE(new_programs)
{
	for (size_t i = 0; i < repetitions(); i++) {
		pid_t child = fork();

		if (!child)
			CHECK(execl("/bin/true", "true", NULL) == 0);
		CHECK(status_of(child) == 0);
	}
}

CASE(reads_after_fork)
{
	char *memory = large_and_written();

	for (size_t i = 0; i < repetitions(); i++) {
		pid_t child = fork();

		if (!child)
			_exit(0);
		CHECK(status_of(child) == 0);
		read_pages(memory, LARGE);
	}
}

CASE(reads_after_mprotect)
{
	char *memory = large_and_written();

	for (size_t i = 0; i < repetitions(); i++) {
		CHECK(mprotect(memory, LARGE, i % 2 ? RW : PROT_READ) == 0);
		read_pages(memory, LARGE);
	}
	CHECK(mprotect(memory, LARGE, PROT_READ) == 0);
	CHECK(FAULTS(POKE(memory)) == SIGSEGV);
	CHECK(mprotect(memory, LARGE, PROT_NONE) == 0);
	CHECK(FAULTS(PEEK(memory)) == SIGSEGV);
}

/* Prints how many pages are resident that it never touched. The mapping is too short for a huge page. */
CASE(sparse_writer)
{
	enum { PAGES = 496, STRIDE = 16, MAPPINGS = 8 };
	unsigned char resident[PAGES];
	int untouched = 0;

	for (int i = 0; i < MAPPINGS; i++) {
		char *memory = map((PAGES + 1) * PAGE, PROT_NONE, ANONYMOUS, -1);

		CHECK(mprotect(memory, PAGES * PAGE, RW) == 0);
		for (int page = 0; page < PAGES; page += STRIDE)
			POKE(memory + page * PAGE);
		CHECK(mincore(memory, PAGES * PAGE, resident) == 0);
		for (int page = 0; page < PAGES; page++)
			untouched += page % STRIDE && resident[page] & 1;
		/* Reading a page does not make a guess right. */
		for (int page = 0; page < PAGES; page++)
			PEEK(memory + page * PAGE);
	}
	printf("%d\n", untouched);
}

/* Runs the start of each page, and checks what it returns. */
static void run_pages(int fd, size_t size, int expected)
{
	char *code = map(size, RX, MAP_PRIVATE, fd);

	for (size_t at = 0; at < size; at += PAGE)
		CHECK(((int (*)(void))(code + at))() == expected);
	CHECK(munmap(code, size) == 0);
}

static void write_functions(char *contents, size_t size, int result)
{
	for (size_t at = 0; at < size; at += PAGE) {
		contents[at] = MOV_TO_EAX;
		memcpy(contents + at + 1, &result, sizeof(result));
		contents[at + 1 + sizeof(result)] = RET;
	}
}

/* Writes the file in place, and returns a descriptor that can only read it. */
static int file_of_functions(size_t size, int result)
{
	static const char path[] = "/tmp/functions";
	int fd = open(path, O_RDWR | O_CREAT, 0700);
	char *contents;

	CHECK(fd >= 0 && ftruncate(fd, size) == 0);
	contents = map(size, RW, MAP_SHARED, fd);
	write_functions(contents, size, result);
	CHECK(munmap(contents, size) == 0 && close(fd) == 0);
	return open(path, O_RDONLY);
}

CASE(same_code)
{
	int fd = file_of_functions(MIB, 1);

	for (size_t i = 0; i <= repetitions(); i++)
		run_pages(fd, MIB, 1);
}

/* Writes to pages that are dirty already leave the file's size and times as they are. */
CASE(changed_code)
{
	int fd = temporary_file(16 * PAGE);
	char *contents = map(16 * PAGE, RW, MAP_SHARED, fd);

	for (int version = 0; version < 4; version++) {
		write_functions(contents, 16 * PAGE, version);
		run_pages(fd, 16 * PAGE, version);
	}
}

CASE(rewritten_code)
{
	for (int version = 0; version < 4; version++)
		run_pages(file_of_functions(16 * PAGE, version), 16 * PAGE, version);
}

/* As a JIT that keeps its code in a file does. */
CASE(code_written_after_its_mapping)
{
	int fd = memfd_create("code", 0);
	char *code, function[PAGE];

	CHECK(ftruncate(fd, 4 * PAGE) == 0 && posix_fallocate(fd, 0, 4 * PAGE) == 0);
	code = map(4 * PAGE, RX, MAP_PRIVATE, fd);
	for (int round = 0; round < 2; round++) {
		for (int page = 0; page < 4; page++) {
			write_functions(function, PAGE, round ? page : -1);
			CHECK(pwrite(fd, function, PAGE, page * PAGE) == PAGE);
			CHECK(!round || ((int (*)(void))(code + page * PAGE))() == page);
		}
	}
}

/* Needs twice LARGE at any time, and three times if the copies of its code stay. */
CASE(code_then_data)
{
	run_pages(file_of_functions(LARGE, 1), LARGE, 1);
	large_and_written();
}
