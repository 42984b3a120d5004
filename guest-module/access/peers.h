/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_PEERS_H
#define VMPL_PEERS_H

#include <linux/net.h>

#include "abi.h"

struct vmpl_rules;

#define VMPL_RESTRICT_ANY_PEERS (VMPL_RESTRICT_PEERS | VMPL_RESTRICT_IMAGE_PEERS)

/* With whom a sandbox may talk over TCP and UDP. */
struct vmpl_peers {
	/* Rules are only added, and read under RCU. */
	struct hlist_head rules;
	unsigned int count;
	/* NULL unless the sandbox may serve a UDP port. */
	struct vmpl_senders *senders;
};

/* Such an argument of connect ends the socket's association, and reaches nobody. */
static inline bool vmpl_is_disconnect(const struct sockaddr *address, int size)
{
	return size >= (int)sizeof(address->sa_family) && address->sa_family == AF_UNSPEC;
}

/* These may sleep. Additions must come one at a time. */
int vmpl_peers_add(struct vmpl_peers *peers, const struct vmpl_peer_rule *request);
void vmpl_peers_free(struct vmpl_peers *peers);

/* These need rcu_read_lock(). The first two may rewrite @address, which is Linux's own copy. */
int vmpl_peers_reach(const struct vmpl_rules *rules, const struct sock *sk,
		     struct sockaddr *address, int size);
void vmpl_peers_heard(const struct vmpl_rules *rules, const struct sock *sk,
		      struct sockaddr *address, int size);
int vmpl_peers_bind_udp(const struct vmpl_rules *rules, const struct sockaddr *address, int size);

#endif
