/* SPDX-License-Identifier: GPL-2.0-only */
/* Decoding of the SNP instructions.  Part of tcg/translate.c. */

/* Whether a decoded instruction with this SVM intercept can raise #VC. */
static bool snp_may_intercept(int code)
{
    return snp_enabled &&
           (code == SVM_EXIT_INVD || code == SVM_EXIT_WBINVD ||
            code == SVM_EXIT_READ_DR0 + 7 || code == SVM_EXIT_WRITE_DR0 + 7);
}

/* Comes before QEMU's loop, which does the iterations that the helper leaves. */
static void gen_snp_fast_string(DisasContext *s, MemOp ot,
                                void (*helper)(TCGv_env, TCGv_i32))
{
    if (snp_enabled && s->aflag == MO_64 && s->override < 0 &&
        (s->prefix & PREFIX_REPZ) && !(s->flags & HF_TF_MASK) &&
        !(tb_cflags(s->base.tb) & CF_SINGLE_STEP)) {
        /* do_gen_rep() tells a fault in this instruction that CC_OP is stored. */
        gen_update_cc_op(s);
        helper(tcg_env, tcg_constant_i32(make_memop_idx(ot, s->mem_index)));
    }
}

/*
 * QEMU's own PAUSE leaves the CPU loop and takes the BQL, for which spinning
 * vCPUs contend.  Ending the block is enough: the next one looks for requests.
 */
static void gen_snp_pause(DisasContext *s)
{
    gen_helper_snp_pause(tcg_env);
    s->base.is_jmp = s->jmp_opt ? DISAS_TOO_MANY : DISAS_EOB_NEXT;
}

/* QEMU lets WRFSBASE and WRGSBASE take any value. */
static void gen_snp_check_base(DisasContext *s)
{
    if (snp_enabled) {
        gen_helper_snp_check_canonical(tcg_env, s->T0);
    }
}

/* Returns whether 0F 01 with this ModRM byte and these prefixes is one. */
static bool gen_snp(DisasContext *s, int modrm)
{
    int rep = s->prefix & (PREFIX_REPZ | PREFIX_REPNZ);
    int instruction;

    if (modrm == 0xd9) {
        gen_update_cc_op(s);
        if (rep) {
            gen_update_eip_next(s);
            gen_helper_snp_vmgexit(tcg_env);
            s->base.is_jmp = DISAS_NORETURN;
        } else {
            gen_helper_svm_check_intercept(tcg_env,
                                           tcg_constant_i32(SVM_EXIT_VMMCALL));
        }
        return true;
    }

    if (modrm == 0xff && rep == PREFIX_REPNZ) {
        instruction = SNP_PVALIDATE;
    } else if (modrm == 0xfe && rep == PREFIX_REPZ) {
        instruction = SNP_RMPADJUST;
    } else if (modrm == 0xfd && rep == PREFIX_REPZ) {
        instruction = SNP_RMPQUERY;
    } else if (modrm == 0xfe && !rep) {
        instruction = SNP_INVLPGB;
    } else if (modrm == 0xff && !rep) {
        instruction = SNP_TLBSYNC;
    } else {
        return false;
    }
    gen_update_cc_op(s);
    gen_helper_snp_execute(tcg_env, tcg_constant_i32(instruction));
    if (instruction == SNP_PVALIDATE) {
        assume_cc_op(s, CC_OP_EFLAGS);
    } else if (instruction == SNP_TLBSYNC) {
        /* The right to execute this very page may have gone. */
        s->base.is_jmp = DISAS_EOB_NEXT;
    }
    return true;
}
