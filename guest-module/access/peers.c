// SPDX-License-Identifier: GPL-2.0
/*
 * A sandbox's rules about addresses, and about UDP's ports. Landlock judges neither.
 *
 * Each verdict is on the copy of the address that Linux goes on to use. Where Linux would put
 * another in its place, we write that into the copy first, so the two cannot differ.
 */

#include <linux/slab.h>
#include <net/inet_sock.h>
#include <net/ipv6.h>

#include "access/rules.h"

#define DNS_PORT 53
#define IPV4_PREFIX 96
/* A sender is noted again once it is in the older half, so the newer half is never lost. */
#define RING (2 * VMPL_MAX_SENDERS)

struct rule {
	struct hlist_node node;
	struct in6_addr network;
	u16 first_port, last_port;
	u8 prefix, kind;
	u32 layer;
};

/* An IPv4 address is mapped into IPv6. */
struct peer {
	struct in6_addr address;
	u16 port;
};

/* Who has sent datagrams lately. A server may answer them, and nobody else. */
struct vmpl_senders {
	spinlock_t lock;
	unsigned int count;
	struct sender {
		struct peer peer;
		u16 our_port;
		/* In a network namespace of its own, the sandbox can send from any address. */
		u64 network;
	} latest[RING];
};

int vmpl_peers_add(struct vmpl_peers *peers, const struct vmpl_peer_rule *request)
{
	struct rule *rule;

	if (request->prefix > 128 || request->kind > VMPL_PEER_NAME_SERVER ||
	    request->layer & ~VMPL_RESTRICT_ANY_PEERS)
		return -EINVAL;
	if (peers->count == VMPL_MAX_PEER_RULES)
		return -ENOSPC;
	if (request->kind == VMPL_PEER_UDP_BIND && !peers->senders) {
		struct vmpl_senders *senders = kvzalloc(sizeof(*senders), GFP_KERNEL_ACCOUNT);

		if (!senders)
			return -ENOMEM;
		spin_lock_init(&senders->lock);
		smp_store_release(&peers->senders, senders);
	}
	rule = kmalloc(sizeof(*rule), GFP_KERNEL_ACCOUNT);
	if (!rule)
		return -ENOMEM;
	*rule = (struct rule){
		.first_port = request->first_port,
		.last_port = request->last_port,
		.prefix = request->prefix,
		.kind = request->kind,
		.layer = request->layer,
	};
	memcpy(&rule->network, request->address, sizeof(rule->network));
	hlist_add_head_rcu(&rule->node, &peers->rules);
	peers->count++;
	return 0;
}

/* No task may be able to find the sandbox. */
void vmpl_peers_free(struct vmpl_peers *peers)
{
	struct hlist_node *next;
	struct rule *rule;

	hlist_for_each_entry_safe(rule, next, &peers->rules, node)
		kfree(rule);
	kvfree(peers->senders);
}

#define for_each_rule(peers, rule, wanted) \
	hlist_for_each_entry_rcu(rule, &(peers)->rules, node) \
		if (rule->kind == (wanted))

static int read_peer(const struct sockaddr *address, int size, struct peer *peer)
{
	const struct sockaddr_in *four = (const void *)address;
	const struct sockaddr_in6 *six = (const void *)address;

	if (size < (int)sizeof(*four) || (address->sa_family == AF_INET6 && size < SIN6_LEN_RFC2133))
		return -EINVAL;
	if (address->sa_family == AF_INET)
		ipv6_addr_set_v4mapped(four->sin_addr.s_addr, &peer->address);
	else if (address->sa_family == AF_INET6)
		peer->address = six->sin6_addr;
	else
		return -EAFNOSUPPORT;
	/* Both have it in the same place. */
	peer->port = ntohs(four->sin_port);
	return 0;
}

/* @peer is of the IP version that @address has now. */
static void write_peer(struct sockaddr *address, const struct peer *peer)
{
	struct sockaddr_in *four = (void *)address;

	if (address->sa_family == AF_INET)
		four->sin_addr.s_addr = peer->address.s6_addr32[3];
	else
		((struct sockaddr_in6 *)address)->sin6_addr = peer->address;
	four->sin_port = htons(peer->port);
}

static struct in6_addr loopback_for(const struct in6_addr *address)
{
	struct in6_addr loopback = IN6ADDR_LOOPBACK_INIT;

	if (ipv6_addr_v4mapped(address))
		ipv6_addr_set_v4mapped(htonl(INADDR_LOOPBACK), &loopback);
	return loopback;
}

static bool is_unspecified(const struct in6_addr *address)
{
	return ipv6_addr_any(address) || (ipv6_addr_v4mapped(address) && !address->s6_addr32[3]);
}

static bool is_same(const struct peer *a, const struct peer *b)
{
	return a->port == b->port && ipv6_addr_equal(&a->address, &b->address);
}

/* A network of IPv6, even ::/0, holds no address of IPv4. */
static bool holds(const struct rule *rule, const struct in6_addr *address)
{
	return ipv6_prefix_equal(&rule->network, address, rule->prefix) &&
	       (rule->prefix >= IPV4_PREFIX || !ipv6_addr_v4mapped(address));
}

/* The layers that have no rule of this @kind for @port and, if it is given, @address. */
static u32 lacking(const struct vmpl_rules *rules, u8 kind, const struct in6_addr *address, u16 port)
{
	u32 layers = READ_ONCE(rules->restricted) & VMPL_RESTRICT_ANY_PEERS;
	const struct rule *rule;

	for_each_rule(&rules->peers, rule, kind) {
		if (port >= rule->first_port && port <= rule->last_port &&
		    (!address || holds(rule, address)))
			layers &= ~rule->layer;
	}
	return layers;
}

/* If @peer is a name server, makes it the supervisor's stand-in for that, or the reverse. */
static bool redirect(const struct vmpl_peers *peers, struct peer *peer, bool is_reply)
{
	const struct rule *rule;

	for_each_rule(peers, rule, VMPL_PEER_NAME_SERVER) {
		struct peer real = { rule->network, DNS_PORT };
		struct peer ours = { loopback_for(&rule->network), rule->first_port };

		if (is_same(peer, is_reply ? &ours : &real)) {
			*peer = is_reply ? real : ours;
			return true;
		}
	}
	return false;
}

static struct sender sender_at(const struct sock *sk, const struct peer *peer)
{
	return (struct sender){ *peer, READ_ONCE(sk->sk_num), sock_net(sk)->net_cookie };
}

static bool is_among_last(struct vmpl_senders *senders, unsigned int count, struct sender wanted)
{
	lockdep_assert_held(&senders->lock);
	for (unsigned int back = 1; back <= count; back++) {
		const struct sender *it = &senders->latest[(senders->count - back) % RING];

		if (it->our_port == wanted.our_port && it->network == wanted.network &&
		    is_same(&it->peer, &wanted.peer))
			return true;
	}
	return false;
}

static bool may_send(const struct vmpl_rules *rules, const struct sock *sk, struct peer *peer)
{
	struct vmpl_senders *senders = smp_load_acquire(&rules->peers.senders);
	/* In a rule, 0 stands for a port that Linux has picked. */
	u16 bound = sk->sk_userlocks & SOCK_BINDPORT_LOCK ? READ_ONCE(sk->sk_num) : 0;
	u32 layers;

	if (redirect(&rules->peers, peer, false))
		return true;
	layers = lacking(rules, VMPL_PEER_UDP, &peer->address, peer->port);
	if (!layers)
		return true;
	if (!senders || layers & lacking(rules, VMPL_PEER_UDP_BIND, NULL, bound))
		return false;
	guard(spinlock)(&senders->lock);
	return is_among_last(senders, RING, sender_at(sk, peer));
}

int vmpl_peers_reach(const struct vmpl_rules *rules, const struct sock *sk,
		     struct sockaddr *address, int size)
{
	struct peer peer;
	int err = read_peer(address, size, &peer);

	if (err)
		return err;
	if (is_unspecified(&peer.address))
		peer.address = loopback_for(&peer.address);
	if (sk_is_tcp(sk) ? lacking(rules, VMPL_PEER_TCP, &peer.address, peer.port) :
			    !may_send(rules, sk, &peer))
		return -EACCES;
	write_peer(address, &peer);
	return 0;
}

/* Resolvers drop a reply that does not come from the server that they asked. */
void vmpl_peers_heard(const struct vmpl_rules *rules, const struct sock *sk,
		      struct sockaddr *address, int size)
{
	struct vmpl_senders *senders = smp_load_acquire(&rules->peers.senders);
	struct peer peer;

	if (read_peer(address, size, &peer))
		return;
	if (redirect(&rules->peers, &peer, true)) {
		write_peer(address, &peer);
	} else if (senders) {
		guard(spinlock)(&senders->lock);
		if (!is_among_last(senders, VMPL_MAX_SENDERS, sender_at(sk, &peer)))
			senders->latest[senders->count++ % RING] = sender_at(sk, &peer);
	}
}

/* Any socket that sends gets a port that Linux picks, so asking for one is no more. */
int vmpl_peers_bind_udp(const struct vmpl_rules *rules, const struct sockaddr *address, int size)
{
	const struct sockaddr_in *any = (const void *)address;
	struct peer ours;

	if (size < (int)sizeof(*any))
		return -EINVAL;
	/* That would tie the socket to an interface, which even datagrams for loopback would then take. */
	if (!read_peer(address, size, &ours) &&
	    __ipv6_addr_needs_scope_id(__ipv6_addr_type(&ours.address)))
		return -EPERM;
	return any->sin_port && lacking(rules, VMPL_PEER_UDP_BIND, NULL, ntohs(any->sin_port)) ?
		       -EACCES : 0;
}
