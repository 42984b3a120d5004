/*
 * Computation of the ten kinds in BYTE's nbench. Every step works on the same input, and checks
 * its result by some property that does not depend on how it was reached.
 */
#include "work.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

static uint32_t state;

static uint32_t draw(void)
{
	state = state * 1664525 + 1013904223;
	return state >> 8;
}

static void sift(int *heap, int at, int size)
{
	int value = heap[at];

	for (int child; (child = 2 * at + 1) < size; at = child) {
		child += child + 1 < size && heap[child + 1] > heap[child];
		if (heap[child] <= value)
			break;
		heap[at] = heap[child];
	}
	heap[at] = value;
}

long sort_numbers(void)
{
	int numbers[4000];
	const int size = COUNT(numbers);

	/* 1237 shares no factor with the size, so this is a permutation. */
	for (int i = 0; i < size; i++)
		numbers[i] = i * 1237 % size;
	for (int i = size / 2; i--;)
		sift(numbers, i, size);
	for (int last = size; --last;) {
		int top = numbers[0];

		numbers[0] = numbers[last];
		numbers[last] = top;
		sift(numbers, 0, last);
	}
	for (int i = 0; i < size; i++)
		check(numbers[i] == i);
	return 1;
}

static long sort_strings(void)
{
	static char strings[150][32];
	char new[32] = "";

	state = 1;
	for (size_t size = 0; size < COUNT(strings); size++) {
		size_t length = 4 + draw() % 27, at = 0;

		for (size_t i = 0; i < length; i++)
			new[i] = 'a' + draw() % 4;
		new[length] = 0;
		while (at < size && strcmp(strings[at], new) < 0)
			at++;
		memmove(strings + at + 1, strings + at, (size - at) * sizeof(new));
		memcpy(strings[at], new, sizeof(new));
	}
	for (size_t i = 1; i < COUNT(strings); i++)
		check(strcmp(strings[i - 1], strings[i]) <= 0);
	return 1;
}

/* A sieve: there are 6542 primes below 65536. */
static long set_bits(void)
{
	static uint64_t composite[1024];
	int primes = 0;

	memset(composite, 0, sizeof(composite));
	for (unsigned int n = 2; n < 65536; n++) {
		if (composite[n / 64] >> n % 64 & 1)
			continue;
		primes++;
		for (unsigned int k = 2 * n; k < 65536; k += n)
			composite[k / 64] |= 1UL << k % 64;
	}
	check(primes == 6542);
	return 1;
}

/* The compiler does this type's arithmetic with integers. The sum telescopes. */
static long emulate_floats(void)
{
	volatile int terms = 2000;
	_Float128 sum = 0;

	for (int n = 1; n <= terms; n++)
		sum += 1 / ((_Float128)n * (n + 1));
	check(fabs((double)(sum - (_Float128)terms / (terms + 1))) < 1e-28);
	return 1;
}

/* The sine coefficients of f(x) = x, which are 2/n with alternating signs. */
static long fourier(void)
{
	const int points = 400;

	for (int n = 1; n <= 8; n++) {
		double sum = 0;

		for (int i = 0; i < points; i++) {
			double x = M_PI * (2 * (i + 0.5) / points - 1);

			sum += x * sin(n * x);
		}
		check(fabs(2 * sum / points - (n % 2 ? 2.0 : -2.0) / n) < 1e-3);
	}
	return 1;
}

/* The cheapest assignment, over subsets of jobs. With costs i * j it pairs small with large. */
static long assign(void)
{
	enum { JOBS = 12 };
	static int best[1 << JOBS];

	for (int set = 1; set < 1 << JOBS; set++) {
		int worker = __builtin_popcount(set);

		best[set] = INT32_MAX;
		for (int job = 0; job < JOBS; job++) {
			int rest = set & ~(1 << job);

			if (rest != set && best[rest] + worker * (job + 1) < best[set])
				best[set] = best[rest] + worker * (job + 1);
		}
	}
	check(best[(1 << JOBS) - 1] == JOBS * (JOBS + 1) * (JOBS + 2) / 6);
	return 1;
}

/* Mixes as IDEA does: multiplication modulo 65537, addition and exclusive or. */
static uint16_t mix(uint16_t half, int round)
{
	return ((half + 1U) * (40503U - round) % 65537 + round) ^ half >> 3;
}

static long encipher(void)
{
	static uint16_t text[4096];
	size_t unchanged = 0;

	for (size_t i = 0; i < COUNT(text); i++)
		text[i] = i;
	for (size_t i = 0; i < COUNT(text); i += 2)
		for (int round = 0; round < 16; round++)
			text[i + round % 2] ^= mix(text[i + !(round % 2)], round);
	for (size_t i = 0; i < COUNT(text); i += 2) {
		unchanged += text[i] == i;
		for (int round = 16; round--;)
			text[i + round % 2] ^= mix(text[i + !(round % 2)], round);
		check(text[i] == i && text[i + 1] == i + 1);
	}
	check(unchanged < 8);
	return 1;
}

static long huffman(void)
{
	enum { SYMBOLS = 32, ROOT = 2 * SYMBOLS - 2, LENGTH = 5000 };
	static unsigned char text[LENGTH], bits[LENGTH * SYMBOLS];
	int weight[ROOT + 1] = {}, parent[ROOT + 1] = {}, children[ROOT + 1][2], used = 0;

	state = 1;
	for (int i = 0; i < LENGTH; i++) {
		text[i] = draw() % SYMBOLS;
		text[i] &= draw();
		weight[text[i]]++;
	}
	for (int node = SYMBOLS; node <= ROOT; node++) {
		for (int side = 0; side < 2; side++) {
			int lightest = -1;

			for (int i = 0; i < node; i++)
				if (!parent[i] && (lightest < 0 || weight[i] < weight[lightest]))
					lightest = i;
			parent[lightest] = node;
			children[node][side] = lightest;
			weight[node] += weight[lightest];
		}
	}
	/* Codes are written from the leaf up, so they are read from the end. */
	for (int i = 0; i < LENGTH; i++)
		for (int node = text[i]; node != ROOT; node = parent[node])
			bits[used++] = children[parent[node]][1] == node;
	check(used < 5 * LENGTH);
	for (int i = LENGTH; i--;) {
		int node = ROOT;

		while (node >= SYMBOLS)
			node = children[node][bits[--used]];
		check(node == text[i]);
	}
	return 1;
}

/* Back-propagation, until a net with one hidden layer has learnt exclusive or. */
static long train(void)
{
	enum { HIDDEN = 6, EPOCHS = 150 };
	double in[HIDDEN][3], out[HIDDEN], hidden[HIDDEN];

	state = 1;
	for (int h = 0; h < HIDDEN; h++) {
		out[h] = draw() / 0x1p24 - 0.5;
		for (int i = 0; i < 3; i++)
			in[h][i] = draw() / 0x1p23 - 1;
	}
	for (int i = 0; i < 4 * EPOCHS; i++) {
		double x[3] = { i & 1 ? 1 : -1, i & 2 ? 1 : -1, 1 }, error = x[0] * x[1];

		for (int h = 0; h < HIDDEN; h++) {
			hidden[h] = tanh(in[h][0] * x[0] + in[h][1] * x[1] + in[h][2]);
			error -= out[h] * hidden[h];
		}
		check(i < 4 * (EPOCHS - 1) || fabs(error) < 0.1);
		for (int h = 0; h < HIDDEN; h++) {
			for (int k = 0; k < 3; k++)
				in[h][k] += 0.1 * error * out[h] * (1 - hidden[h] * hidden[h]) * x[k];
			out[h] += 0.1 * error * hidden[h];
		}
	}
	return 1;
}

/* Solves a system whose solution is 0, 1, 2 and so on. Its diagonal dominates, so it needs no pivot. */
static long decompose(void)
{
	enum { N = 48 };
	static double a[N][N];
	double b[N] = {};

	state = 1;
	for (int row = 0; row < N; row++) {
		for (int column = 0; column < N; column++) {
			a[row][column] = draw() / 0x1p24 + (row == column) * N;
			b[row] += a[row][column] * column;
		}
	}
	for (int k = 0; k < N; k++) {
		for (int row = k + 1; row < N; row++) {
			a[row][k] /= a[k][k];
			for (int column = k + 1; column < N; column++)
				a[row][column] -= a[row][k] * a[k][column];
			b[row] -= a[row][k] * b[k];
		}
	}
	for (int row = N; row--;) {
		for (int column = row + 1; column < N; column++)
			b[row] -= a[row][column] * b[column];
		b[row] /= a[row][row];
		check(fabs(b[row] - row) < 1e-9);
	}
	return 1;
}

const struct workload kernels[] = {
	{ "numeric-sort", .step = sort_numbers },
	{ "string-sort", .step = sort_strings },
	{ "bitfield", .step = set_bits },
	{ "soft-float", .step = emulate_floats },
	{ "fourier", .step = fourier },
	{ "assignment", .step = assign },
	{ "cipher", .step = encipher },
	{ "huffman", .step = huffman },
	{ "neural-net", .step = train },
	{ "lu", .step = decompose },
	{}
};
