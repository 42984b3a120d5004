/* Load for a server on the loopback interface. It runs outside the sandbox, and checks each reply. */
#include "work.h"
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* As in servers.sh. */
#define BODY 4096

static int connections[16];
static char reply[2 * BODY];

/* Waits for the server to start. The host has the time limit. */
static void connect_all(char **args)
{
	struct sockaddr_in server = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };

	check(args[0]);
	server.sin_port = htons(atoi(args[0]));
	for (size_t i = 0; i < COUNT(connections);) {
		check((connections[i] = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
		if (!connect(connections[i], (struct sockaddr *)&server, sizeof(server))) {
			i++;
			continue;
		}
		check(errno == ECONNREFUSED && !close(connections[i]));
		usleep(20000);
	}
}

static void send_text(int connection, const char *text)
{
	check(write(connection, text, strlen(text)) == (ssize_t)strlen(text));
}

/* Adds to the @have bytes of the reply, and returns how many there are then. */
static size_t receive(int connection, size_t have)
{
	ssize_t more = read(connection, reply + have, sizeof(reply) - 1 - have);

	check(more > 0);
	reply[have + more] = 0;
	return have + more;
}

/* Each connection counts up a key of its own, with one request in flight. */
static long increment(void)
{
	static long rounds;

	for (size_t i = 0; i < COUNT(connections); i++) {
		char request[] = "*2\r\n$4\r\nINCR\r\n$1\r\n?\r\n";

		*strchr(request, '?') = 'a' + i;
		send_text(connections[i], request);
	}
	rounds++;
	for (size_t i = 0; i < COUNT(connections); i++) {
		for (size_t have = 0; !have || reply[have - 1] != '\n';)
			have = receive(connections[i], have);
		check(reply[0] == ':' && atol(reply + 1) == rounds);
	}
	return COUNT(connections);
}

static long fetch(void)
{
	for (size_t i = 0; i < COUNT(connections); i++)
		send_text(connections[i], "GET /page HTTP/1.1\r\nHost: localhost\r\n\r\n");
	for (size_t i = 0; i < COUNT(connections); i++) {
		size_t have = 0;
		char *gap;

		do {
			have = receive(connections[i], have);
			gap = strstr(reply, "\r\n\r\n");
		} while (!gap || reply + have < gap + 4 + BODY);
		check(!strncmp(reply, "HTTP/1.1 200 ", 13) && reply + have == gap + 4 + BODY);
		check(!strcmp(reply + have - 4, " end"));
	}
	return COUNT(connections);
}

const struct workload clients[] = {
	{ "redis", connect_all, .step = increment },
	{ "nginx", connect_all, .step = fetch },
	{}
};
