/*
 * wolfSSL's benchmark, from Debian's source package. An operation is one pass of one of its
 * functions, in the sizes that it has for small machines, and its report is read only for failures.
 */
#include "work.h"
#include <stdio.h>
#include <string.h>

static int read_report(const char *format, ...)
{
	check(!strcasestr(format, "fail") && !strcasestr(format, "error"));
	return 0;
}

#define printf read_report
#define BENCH_EMBEDDED
#define BENCH_MIN_RUNTIME_SEC 0.0
#define NO_MAIN_DRIVER
/* Or it counts cycles, with two CPUIDs in every pass. The library keeps its assembly. */
#define NO_ASM
#include <wolfssl/options.h>
#include <wolfcrypt/benchmark/benchmark.c>

/* What its benchmarks_do() sets up before it runs all that was asked for. */
static void prepare(char **)
{
	static byte plain[2 * BENCH_SIZE], cipher[2 * BENCH_SIZE];

	check(!benchmark_init() && !wc_InitRng(&gRng));
	bench_plain = plain;
	bench_cipher = cipher;
	bench_key = (byte *)bench_key_buf;
	bench_iv = (byte *)bench_iv_buf;
}

static long aes_gcm(void)
{
	bench_aesgcm(0);
	return 1;
}

static long chacha_poly(void)
{
	bench_chacha20_poly1305_aead();
	return 1;
}

static long sha256(void)
{
	bench_sha256(0);
	return 1;
}

static long rsa(void)
{
	bench_rsa(0);
	return 1;
}

const struct workload wolfssl[] = {
	{ "aes-gcm", prepare, .step = aes_gcm },
	{ "chacha", prepare, .step = chacha_poly },
	{ "sha256", prepare, .step = sha256 },
	{ "rsa", prepare, .step = rsa },
	{}
};
