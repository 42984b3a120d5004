/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_MONITOR_H
#define VMPL_MONITOR_H

#include "abi.h"

/* All of these need interrupts off. */
void vmpl_switch_to(unsigned int vmpl);
int vmpl_monitor_query(u64 *features);
int vmpl_monitor_create_level(unsigned int vmpl, phys_addr_t window, phys_addr_t *proxy_table);
int vmpl_monitor_start_vcpu(unsigned int vmpl, u32 tsc_aux, u64 *slot);
int vmpl_monitor_move_pages(unsigned int call, phys_addr_t start, unsigned long count);
int vmpl_monitor_set_rights(struct vmpl_rights_list *list);

#endif
