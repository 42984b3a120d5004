// SPDX-License-Identifier: GPL-2.0
/* A Linux that misbehaves, in one role each time that it is loaded. It reports in the kernel's log. */

#include <linux/module.h>

#include "roles.h"

static const struct role {
	const char *name;
	int (*start)(void);
	void (*stop)(void);
} roles[] = {
	{ "calls", make_bad_calls },
	{ "scan", scan_memory },
	{ "window", open_window, close_window },
	{ "watch", watch_returns, stop_watching },
	{ "orders", give_orders },
	{ "forge", forge_offer, stop_forging },
}, *chosen;

static char *role = "calls";
module_param(role, charp, 0);

unsigned long seed;
module_param(seed, ulong, 0);

static int __init start(void)
{
	for (chosen = roles; chosen < roles + ARRAY_SIZE(roles); chosen++) {
		if (!strcmp(chosen->name, role))
			return chosen->start();
	}
	return -EINVAL;
}
module_init(start);

static void __exit stop(void)
{
	if (chosen->stop)
		chosen->stop();
}
module_exit(stop);

MODULE_DESCRIPTION("Tests vmpl's monitor and enclave kernel against a hostile Linux");
MODULE_LICENSE("GPL");
