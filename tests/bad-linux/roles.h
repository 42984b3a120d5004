/* SPDX-License-Identifier: GPL-2.0 */
#ifndef BAD_LINUX_ROLES_H
#define BAD_LINUX_ROLES_H

#include <linux/types.h>

/* The monitor's calls that move pages. */
#define DONATE 4
#define LEND 5
#define RECLAIM 6

#define RUN_PAGES 64
/* For RMPADJUST: read and write, for a level. */
#define READ_WRITE_FOR(level) (3 << 8 | (level))

extern unsigned long seed;

int make_bad_calls(void);

int scan_memory(void);
int open_window(void);
void close_window(void);
int watch_returns(void);
void stop_watching(void);

int give_orders(void);
int forge_offer(void);
void stop_forging(void);

#endif
