/*
 * The program of the bundles that are measured, and of what they are set against.
 *
 *   bundled files PATH...  says "ready", and answers each line "VERB MIB INDEX" with nanoseconds
 *   bundled sort           reads milliseconds, sorts for that long, and prints passes and nanoseconds
 *   bundled hold MIB MIB   fills so much, waits for input, reads it all, and writes so much of it
 */
#include "work.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MIB (1L << 20)
/* What a trusted file has one hash for. An encrypted one has a tag for each page. */
#define CHUNK (32L << 10)

/* The enclave kernel's own object file. common/crypto/src/export.rs defines these. */
struct slice {
	const void *start;
	size_t len;
};
struct cipher {
	_Alignas(16) char state[1088];
};
void vmpl_sha256(const struct slice *bytes, uint8_t hash[32]);
void vmpl_cipher(const uint8_t key[32], struct cipher *);
void vmpl_seal(const struct cipher *, const uint8_t nonce[12], const struct slice *associated,
	       struct slice *data, uint8_t tag[16]);
bool vmpl_open(const struct cipher *, const uint8_t nonce[12], const struct slice *associated,
	       struct slice *data, const uint8_t tag[16]);

/* What one call moves. It says where in its file it belongs. */
static _Alignas(PAGE) struct {
	long offset;
	char filler[(64 << 10) - sizeof(long)];
} block;
#define BLOCK ((long)sizeof(block))

static long time_reading(int fd, long size)
{
	long began = now();

	check(!lseek(fd, 0, SEEK_SET));
	for (long offset = 0; offset < size; offset += BLOCK)
		check(read(fd, &block, BLOCK) == BLOCK && block.offset == offset);
	return now() - began;
}

static long time_writing(int fd, long size)
{
	long began;

	check(!ftruncate(fd, 0) && !fsync(fd) && !lseek(fd, 0, SEEK_SET));
	began = now();
	for (block.offset = 0; block.offset < size; block.offset += BLOCK)
		check(write(fd, &block, BLOCK) == BLOCK);
	check(!fsync(fd));
	return now() - began;
}

static long time_hashing(long size)
{
	uint8_t hash[32];
	long began;

	/* FIPS 180's example shows that our slices are laid out as Rust's. */
	vmpl_sha256(&(struct slice){ "abc", 3 }, hash);
	check(!memcmp(hash, "\xba\x78\x16\xbf\x8f\x01\xcf\xea", 8));
	began = now();
	for (long done = 0; done < size; done += CHUNK)
		vmpl_sha256(&(struct slice){ (char *)&block + done % BLOCK, CHUNK }, hash);
	return now() - began;
}

/* Opening needs what sealing has made, so they take turns, and only one's time counts. */
static long time_cipher(long size, bool opening)
{
	static _Alignas(PAGE) char pages[MIB / PAGE][PAGE];
	static const uint8_t key[32], nonce[12];
	const struct slice nothing = { "", 0 };
	uint8_t tags[COUNT(pages)][16];
	struct cipher cipher;
	long elapsed = 0, began;

	vmpl_cipher(key, &cipher);
	for (long done = 0; done < size; done += MIB) {
		began = now();
		for (size_t i = 0; i < COUNT(pages); i++)
			vmpl_seal(&cipher, nonce, &nothing, &(struct slice){ pages[i], PAGE }, tags[i]);
		if (opening) {
			began = now();
			for (size_t i = 0; i < COUNT(pages); i++)
				check(vmpl_open(&cipher, nonce, &nothing,
						&(struct slice){ pages[i], PAGE }, tags[i]));
		}
		elapsed += now() - began;
	}
	return elapsed;
}

static long time_verb(const char *verb, long size, int fd)
{
	if (!strcmp(verb, "read"))
		return time_reading(fd, size);
	if (!strcmp(verb, "write"))
		return time_writing(fd, size);
	if (!strcmp(verb, "sha256"))
		return time_hashing(size);
	check(!strcmp(verb, "seal") || !strcmp(verb, "open"));
	return time_cipher(size, !strcmp(verb, "open"));
}

/* The files stay open, as a bundle and a store do. */
static void serve_files(char **paths)
{
	int fds[2] = { -1, -1 };
	size_t index;
	char verb[8];
	long mib;

	check(dprintf(1, "ready\n") > 0);
	memset(block.filler, 'x', sizeof(block.filler));
	for (index = 0; paths[index]; index++) {
		check(index < COUNT(fds));
		if ((fds[index] = open(paths[index], O_RDWR | O_CREAT, 0600)) < 0)
			check((fds[index] = open(paths[index], O_RDONLY)) >= 0);
	}
	while (scanf("%7s %ld %zu", verb, &mib, &index) == 3) {
		check(index < COUNT(fds));
		check(dprintf(1, "%ld\n", time_verb(verb, mib * MIB, fds[index])) > 0);
	}
}

static void sort(void)
{
	long milliseconds, passes = 0, began, elapsed = 0;

	sort_numbers();
	check(scanf("%ld", &milliseconds) == 1);
	/* Reading the clock must not weigh. */
	for (began = now(); elapsed < milliseconds * 1000000; elapsed = now() - began)
		for (int i = 0; i < 16; i++)
			passes += sort_numbers();
	printf("%ld %ld\n", passes, elapsed);
}

static void hold(long held, long written)
{
	volatile long *words = aligned_alloc(PAGE, held);

	check(words && written <= held);
	held /= sizeof(long);
	written /= sizeof(long);
	for (long i = 0; i < held; i++)
		words[i] = i;
	getchar();
	for (long i = 0; i < held; i++)
		check(words[i] == i);
	for (long i = 0; i < written; i++)
		words[i] = -i;
}

int main(int argc, char **argv)
{
	check(argc > 1);
	if (!strcmp(argv[1], "files")) {
		serve_files(argv + 2);
	} else if (!strcmp(argv[1], "sort")) {
		sort();
	} else {
		check(!strcmp(argv[1], "hold") && argc == 4);
		hold(atol(argv[2]) * MIB, atol(argv[3]) * MIB);
	}
}
