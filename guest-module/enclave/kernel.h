/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_ENCLAVE_KERNEL_H
#define VMPL_ENCLAVE_KERNEL_H

#include "abi.h"

int vmpl_enclave_kernel_init(void);
int vmpl_enclave_kernel_start_cpu(void);
struct vmpl_outcome vmpl_enclave_kernel_ask(struct vmpl_order order);

#endif
