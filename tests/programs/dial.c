/*
 * Tries the host's ports 7001 and 7002, where echo servers listen, and prints what comes of it.
 * As process 1 it also brings up the network, and powers off at the end.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netpacket/packet.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/reboot.h>
#include <termios.h>
#include <unistd.h>

#define HOST "10.0.2.2"
/* As a datagram, three fragments. */
#define SIZE 4000

static void bring_up(void)
{
	struct sockaddr_in own = { .sin_family = AF_INET, .sin_addr = { inet_addr("10.0.2.15") } };
	struct ifreq address = { .ifr_name = "eth0" }, up = { .ifr_name = "eth0", .ifr_flags = IFF_UP };
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	memcpy(&address.ifr_addr, &own, sizeof(own));
	if (ioctl(fd, SIOCSIFADDR, &address) || ioctl(fd, SIOCSIFFLAGS, &up))
		err(1, "eth0");
}

/* Linux would keep a packet for 127.0.0.1 in the guest, so this writes the frame itself. */
static void send_frame(const char *to, int port)
{
	struct sockaddr_ll link = {
		.sll_family = AF_PACKET, .sll_protocol = htons(ETHERTYPE_IP),
		.sll_ifindex = if_nametoindex("eth0"), .sll_halen = 6, .sll_addr = { 0x52, 0x55, 10, 0, 2, 2 },
	};
	uint32_t address = ntohl(inet_addr(to)), sum = 0;
	uint16_t words[] = { 0x4500, 30, 0, 0, 0x4011, 0, 0x0a00, 0x020f, address >> 16, address,
			     999, port, 10, 0, 0x2121 };

	for (int i = 0; i < 10; i++)
		sum += words[i];
	words[5] = ~(sum % 0xffff);
	for (size_t i = 0; i < sizeof(words) / sizeof(*words); i++)
		words[i] = htons(words[i]);
	if (sendto(socket(AF_PACKET, SOCK_DGRAM, 0), words, sizeof(words), 0, (void *)&link,
		   sizeof(link)) < 0)
		err(1, "a frame");
}

static const char *echo(int type, int port)
{
	struct sockaddr_in to = { AF_INET, htons(port), { inet_addr(HOST) }, {} };
	char sent[SIZE], received[SIZE] = {};
	int fd = socket(AF_INET, type, 0);

	memset(sent, '!', SIZE);
	if (connect(fd, (void *)&to, sizeof(to)) || send(fd, sent, SIZE, 0) < 0 ||
	    recv(fd, received, SIZE, MSG_WAITALL) < 0)
		return strerrorname_np(errno);
	close(fd);
	return memcmp(sent, received, SIZE) ? "garbled" : "echoed";
}

int main(void)
{
	if (getpid() == 1)
		bring_up();
	printf("tcp 7001 %s\n", echo(SOCK_STREAM, 7001));
	printf("tcp 7002 %s\n", echo(SOCK_STREAM, 7002));
	printf("udp 7002 %s\n", echo(SOCK_DGRAM, 7002));
	send_frame("127.0.0.1", 7002);
	send_frame(HOST, 7001);
	/* Its answer shows that the host has had all that came before. */
	printf("udp 7001 %s\n", echo(SOCK_DGRAM, 7001));
	if (getpid() == 1) {
		fflush(stdout);
		tcdrain(STDOUT_FILENO);
		reboot(RB_POWER_OFF);
	}
	return 0;
}
