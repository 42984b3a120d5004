/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The per-CPU cache from a virtual address to its translation block.
 *
 * It takes the place of QEMU's, which is wiped whenever the TLB is, and so at
 * every switch of level.  Here a flush only starts a new generation.  An entry
 * of an older one is a guess, which tb_lookup() checks against the TLB.
 */
#ifndef ACCEL_TCG_TB_JMP_CACHE_H
#define ACCEL_TCG_TB_JMP_CACHE_H

#include "qemu/madvise.h"
#include "qemu/memalign.h"
#include "qemu/rcu.h"
#include "exec/cpu-common.h"

#define TB_JMP_CACHE_BITS 15
#define TB_JMP_CACHE_SIZE (1 << TB_JMP_CACHE_BITS)
#define TB_JMP_PAGE_BITS 12

typedef struct CPUJumpEntry {
    vaddr pc;
    uint64_t generation;
    TranslationBlock *tb;
    /* Copies, so that a jump need not touch the block's descriptor. */
    uint32_t flags;
    uint32_t code;      /* offset from tb; 0 if cs_base or cflags are unusual */
} QEMU_ALIGNED(32) CPUJumpEntry;

/* Any thread may advance the generation.  The rest is its CPU's alone. */
typedef struct CPUJumpCache {
    struct rcu_head rcu;
    uint64_t generation;
    CPUJumpEntry array[TB_JMP_CACHE_SIZE];
    /* By hash of a virtual page: the last generation with code from there. */
    uint64_t pages[1 << TB_JMP_PAGE_BITS];
} CPUJumpCache;

/* In one huge page of the host, whose own TLB would otherwise miss often. */
static inline CPUJumpCache *tb_jmp_cache_new(void)
{
    size_t size = ROUND_UP(sizeof(CPUJumpCache), QEMU_VMALLOC_ALIGN);
    CPUJumpCache *jc = qemu_memalign(QEMU_VMALLOC_ALIGN, size);

    qemu_madvise(jc, size, QEMU_MADV_HUGEPAGE);
    return memset(jc, 0, sizeof(*jc));
}

static inline CPUJumpEntry *tb_jmp_cache_entry(CPUJumpCache *jc, vaddr pc)
{
    return &jc->array[(pc ^ pc >> TB_JMP_CACHE_BITS) % TB_JMP_CACHE_SIZE];
}

static inline uint64_t *tb_jmp_cache_page(CPUJumpCache *jc, vaddr addr)
{
    uint64_t hash = (addr >> TARGET_PAGE_BITS) * 0x9e3779b97f4a7c15ull;

    return &jc->pages[hash >> (64 - TB_JMP_PAGE_BITS)];
}

/* Read it before a lookup, so that a flush meanwhile outdates the result. */
static inline uint64_t tb_jmp_cache_generation(CPUJumpCache *jc)
{
    return qatomic_load_acquire(&jc->generation);
}

#endif
