/* Drives other people's programs from inside the sandbox. */
#include "work.h"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char *algorithm;

static void keep_algorithm(char **args)
{
	check((algorithm = args[0]));
}

/*
 * OpenSSL times itself, for a second at least. The marks enclose part of that second, and the
 * sample is that part's share of the blocks.
 */
static void openssl_speed(void)
{
	char *argv[] = { "sh", "-c", "exec openssl speed -mr -elapsed -seconds 1 -bytes 16384 -evp $0 2>&1",
			 algorithm, NULL };
	double blocks = 0, seconds = 0;
	long elapsed = 0;
	char line[256];
	int ends[2];
	pid_t child;
	FILE *out;

	check(!pipe2(ends, O_CLOEXEC) && (out = fdopen(ends[0], "r")));
	child = spawn(argv, -1, ends[1]);
	close(ends[1]);
	while (fgets(line, sizeof(line), out)) {
		if (!strncmp(line, "+DT:", 4)) {
			usleep(150000);
			begin();
			usleep(600000);
			elapsed = end();
		}
		sscanf(line, "+R:%lf:%*[^:]:%lf", &blocks, &seconds);
	}
	fclose(out);
	reap(child);
	check(elapsed && blocks > 0 && seconds > 0.9);
	report(blocks / seconds * elapsed / 1e9, elapsed);
}

enum { ROWS = 5000, ROWS_EACH = 25, TRANSACTIONS = 4 };
static FILE *to_sqlite, *from_sqlite;

static long answer(void)
{
	char line[64];

	check(!fflush(to_sqlite) && fgets(line, sizeof(line), from_sqlite));
	return atol(line);
}

static void start_sqlite(char **)
{
	char *argv[] = { "sqlite3", "-bail", "-batch", "-init", "/dev/null", "db", NULL };
	int in[2], out[2];

	enter_scratch();
	check(!pipe2(in, O_CLOEXEC) && !pipe2(out, O_CLOEXEC));
	spawn(argv, in[0], out[1]);
	check(!close(in[0]) && !close(out[1]));
	check((to_sqlite = fdopen(in[1], "w")) && (from_sqlite = fdopen(out[0], "r")));
	fprintf(to_sqlite,
		"CREATE TABLE t(id INTEGER PRIMARY KEY, n, name); CREATE INDEX names ON t(name);"
		"INSERT INTO t SELECT value, 0, hex(value) FROM generate_series(0, %d);"
		"SELECT count(*) FROM t;\n", ROWS - 1);
	check(answer() == ROWS);
}

/* Each transaction renames a run of rows, under the default rollback journal. */
static long update_rows(void)
{
	static long done;
	long first = done % ROWS;

	for (int i = 0; i < TRANSACTIONS; i++, done += ROWS_EACH)
		fprintf(to_sqlite,
			"UPDATE t SET n = n + 1, name = hex((id + n) * 7919 %% %d) WHERE id BETWEEN %ld AND %ld;",
			ROWS, done % ROWS, done % ROWS + ROWS_EACH - 1);
	fprintf(to_sqlite, "SELECT sum(n) FROM t WHERE id BETWEEN %ld AND %ld;\n", first,
		(done - 1) % ROWS);
	check(answer() == TRANSACTIONS * ROWS_EACH * ((done - 1) / ROWS + 1));
	return TRANSACTIONS;
}

static char *makefile;

static void keep_makefile(char **args)
{
	check((makefile = args[0]));
	enter_scratch();
}

/* The makefile's last act is to run what it has built. */
static long build(void)
{
	char *argv[] = { "make", "--silent", "--always-make", "--jobs=2", "-rRf", makefile, NULL };

	reap(spawn(argv, -1, -1));
	return 1;
}

const struct workload programs[] = {
	{ "openssl", keep_algorithm, .sample = openssl_speed },
	{ "sqlite3", start_sqlite, .step = update_rows },
	{ "build", keep_makefile, .step = build },
	{}
};
