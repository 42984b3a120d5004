/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Has another thread fault in the host memory that a vCPU is moving towards.
 *
 * A boot touches some 300 MiB for the first time, mostly in order, and the
 * host clears each huge page while the vCPU waits.  No contents change.
 */
#include "qemu/osdep.h"
#include "qemu/bitmap.h"
#include "qemu/madvise.h"
#include "qemu/units.h"
#include "tcg/tcg.h"
#include "snp.h"

#define BLOCK (2 * MiB)
#define AHEAD 2

static GThreadPool *pool;
static size_t blocks;
static unsigned long *touched;

static void populate(void *block, void *unused)
{
    qemu_madvise(block, BLOCK, QEMU_MADV_POPULATE_WRITE);
}

void snp_prefault_init(void)
{
    sigset_t all, old;

    blocks = snp_private.size / BLOCK;
    touched = bitmap_new(blocks);

    /* Signals are for QEMU's main loop. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    pool = g_thread_pool_new(populate, NULL, 1, true, NULL);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
}

static bool is_touched(size_t block)
{
    return block < blocks && (qatomic_read(&touched[BIT_WORD(block)]) &
                              BIT_MASK(block));
}

void snp_prefault_private(hwaddr gpa)
{
    size_t block = gpa / BLOCK;

    if (block >= blocks || is_touched(block)) {
        return;
    }
    set_bit_atomic(block, touched);
    for (int step = -1; step <= 1; step += 2) {
        for (int i = 1; i <= AHEAD && is_touched(block - step); i++) {
            size_t next = block + i * step;

            if (next < blocks && !is_touched(next)) {
                g_thread_pool_push(pool, snp_private.host + next * BLOCK, NULL);
            }
        }
    }
}

/* A vCPU fills its part of the code buffer upwards. */
void snp_prefault_code(SnpCpu *snp, const void *code)
{
    uintptr_t next = ROUND_DOWN((uintptr_t)code, BLOCK) + BLOCK;

    if (next != snp->next_code && in_code_gen_buffer((void *)next + BLOCK)) {
        snp->next_code = next;
        g_thread_pool_push(pool, (void *)next, NULL);
    }
}
