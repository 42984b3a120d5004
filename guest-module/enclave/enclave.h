/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_ENCLAVE_H
#define VMPL_ENCLAVE_H

long vmpl_enclave_open(void);

#endif
