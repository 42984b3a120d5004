/* Takes fresh memory, checks that it is all zero, and leaves it full. With arguments it takes ever more. */
#include <stdio.h>
#include <sys/mman.h>

#define WORDS (2L << 20)

int main(int argc, char **argv)
{
	(void)argv;
	do {
		volatile long *words = mmap(NULL, WORDS * 8, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (words == MAP_FAILED)
			return 2;
		/* The write comes first, or a read might get a page of zeros that all share. */
		for (long i = 0; i < WORDS; i += argc > 1 ? 512 : 1) {
			if (i % 512 && words[i])
				return 1;
			words[i] = -1;
		}
	} while (argc > 1);
	puts("all zero");
}
