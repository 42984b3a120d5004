/* Maps code TIMES times over, and checks that all of it runs. */
#include "case.h"

static int file_of_code(void)
{
	int fd = memfd_create("code", 0);

	/* mov $42, %eax; ret */
	CHECK(write(fd, "\xb8\x2a\0\0\0\xc3", 6) == 6);
	return fd;
}

static void repeat(char *(*map_code)(int fd), bool one_file)
{
	int fd = file_of_code();

	for (size_t i = 0; i < repetitions(); i++) {
		char *code = map_code(fd);

		CHECK(((int (*)(void))code)() == 42);
		if (getenv("PROTECTED"))
			CHECK(FAULTS(PEEK(code)) == SIGSEGV);
		if (!one_file) {
			close(fd);
			fd = file_of_code();
		}
	}
}

static char *map_as_code(int fd)
{
	return map(PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd);
}

static char *read_and_make_code(int fd)
{
	char *code = map(PAGE, PROT_READ, MAP_PRIVATE, fd);

	CHECK(code[1] == 42 && mprotect(code, PAGE, PROT_READ | PROT_EXEC) == 0);
	return code;
}

CASE(one_file)
{
	repeat(map_as_code, true);
}

CASE(one_file_read_first)
{
	repeat(read_and_make_code, true);
}

CASE(many_files)
{
	repeat(map_as_code, false);
}

static void *map_many_files(void *unused)
{
	many_files();
	return unused;
}

CASE(many_files_in_threads)
{
	pthread_t threads[4];

	for (int i = 0; i < 4; i++)
		threads[i] = start_thread(map_many_files, NULL);
	for (int i = 0; i < 4; i++)
		CHECK(pthread_join(threads[i], NULL) == 0);
}
