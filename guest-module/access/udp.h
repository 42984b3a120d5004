/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_UDP_H
#define VMPL_UDP_H

#include <linux/net.h>

/* For a socket that has just been made. */
void vmpl_udp_mute(struct socket *socket);
/* Its inode's i_private has the id of the sandbox whose rules apply. */
void vmpl_udp_judge(struct socket *socket);

#endif
