/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * REP MOVS and REP STOS a page at a time, as the processor's fast strings.
 *
 * The registers are up to date before each access, so a fault is that of the
 * first element to meet it.  Whatever is unusual is left to QEMU's own loop.
 */
#include "qemu/osdep.h"
#include "snp.h"
#include "exec/cpu-common.h"
#include "exec/cpu_ldst.h"
#include "exec/exec-all.h"
#include "exec/helper-proto.h"

/* For fewer elements, the loop is faster. */
#define FEW 8

static bool may_go_on(CPUX86State *env)
{
    CPUState *cs = env_cpu(env);

    return env->regs[R_ECX] >= FEW && QTAILQ_EMPTY(&cs->watchpoints) &&
           !cpu_loop_exit_requested(cs);
}

/* How many bytes of whole elements, from the one at addr on, its page holds. */
static size_t room(CPUX86State *env, vaddr addr, MemOp ot)
{
    size_t offset = addr & ~TARGET_PAGE_MASK, size = memop_size(ot);

    if (offset + size > TARGET_PAGE_SIZE) {
        return 0;
    }
    return MIN((env->df > 0 ? TARGET_PAGE_SIZE - offset : offset + size) >> ot,
               env->regs[R_ECX]) << ot;
}

/* The host's address of the lowest of len bytes, or NULL if they are not RAM. */
static uint8_t *reach(CPUX86State *env, vaddr addr, size_t len,
                      MMUAccessType type, MemOpIdx oi, uintptr_t ra)
{
    if (env->df < 0) {
        /* A fault must name the first element, which is the highest. */
        probe_access(env, addr, 0, type, get_mmuidx(oi), ra);
        addr -= len - memop_size(get_memop(oi));
    }
    return probe_access(env, addr, len, type, get_mmuidx(oi), ra);
}

void helper_snp_rep_movs(CPUX86State *env, MemOpIdx oi)
{
    uintptr_t ra = GETPC();
    target_ulong *regs = env->regs;
    MemOp ot = get_memop(oi);

    while (may_go_on(env)) {
        size_t len = MIN(room(env, regs[R_ESI], ot), room(env, regs[R_EDI], ot));

        if (len) {
            uint8_t *from = reach(env, regs[R_ESI], len, MMU_DATA_LOAD, oi, ra);
            uint8_t *to = from ? reach(env, regs[R_EDI], len, MMU_DATA_STORE,
                                       oi, ra) : NULL;

            /* A copy that reads what it has written repeats a pattern. */
            if (!to || (size_t)((to - from) * env->df) < len) {
                return;
            }
            memmove(to, from, len);
        } else if (ot == MO_64) {
            /* This element lies across two pages. */
            cpu_stq_mmu(env, regs[R_EDI], cpu_ldq_mmu(env, regs[R_ESI], oi, ra),
                        oi, ra);
            len = 8;
        } else {
            return;
        }
        regs[R_ESI] += len * env->df;
        regs[R_EDI] += len * env->df;
        regs[R_ECX] -= len >> ot;
    }
}

/* Zeroes the page at RDI without touching it, if it has never been touched. */
static bool zero_untouched(CPUX86State *env)
{
    int exception, error_code;
    hwaddr paddr;

    return x86_cpu_translate_operand(env, env->regs[R_EDI], MMU_DATA_STORE,
                                     &paddr, &exception, &error_code) &&
           snp_zero_untouched(snp_cpu(env)->handle, paddr);
}

void helper_snp_rep_stos(CPUX86State *env, MemOpIdx oi)
{
    uintptr_t ra = GETPC();
    target_ulong *regs = env->regs;
    MemOp ot = get_memop(oi);
    uint8_t byte = regs[R_EAX];
    bool clears = !byte && ot == MO_64 && !(env->hflags & HF_CPL_MASK);

    if (extract64(regs[R_EAX] ^ byte * 0x0101010101010101ull, 0, 8 << ot) ||
        env->df < 0 || !QTAILQ_EMPTY(&env_cpu(env)->watchpoints)) {
        return;
    }
    /* No request ends this: the loop would touch the pages. */
    while (clears && room(env, regs[R_EDI], ot) == TARGET_PAGE_SIZE &&
           zero_untouched(env)) {
        regs[R_EDI] += TARGET_PAGE_SIZE;
        regs[R_ECX] -= TARGET_PAGE_SIZE >> ot;
    }
    while (may_go_on(env)) {
        size_t len = room(env, regs[R_EDI], ot);
        uint8_t *to = len ? reach(env, regs[R_EDI], len, MMU_DATA_STORE, oi, ra)
                          : NULL;

        if (!to) {
            return;
        }
        memset(to, byte, len);
        regs[R_EDI] += len;
        regs[R_ECX] -= len >> ot;
    }
}
