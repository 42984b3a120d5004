/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef SYSTEM_SNP_MACHINE_H
#define SYSTEM_SNP_MACHINE_H

/* Whether there is an snp-machine object.  Fixed before any CPU exists. */
extern bool snp_enabled;

/* Private memory is one block that never moves, so a TLB fill needs no search. */
extern struct SnpPrivate {
    uint64_t base, size;        /* as the CPUs address it */
    uint8_t *host;
    uint64_t ram_addr;
} snp_private;

static inline bool snp_is_private(uint64_t paddr)
{
    return paddr - snp_private.base < snp_private.size;
}

#endif
