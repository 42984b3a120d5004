/* SPDX-License-Identifier: GPL-2.0 */
#include <linux/linkage.h>
#include <linux/objtool.h>
#include <asm/nospec-branch.h>
#include <asm/unwind_hints.h>

/* sizeof(struct vmpl_reentry) */
#define REENTRY_SIZE (5 * 8)

/*
 * Linux's outermost C handler returns here with RSP at the task's pt_regs and interrupts off.
 *
 * We leave as the CPU enters: with the task's registers and its GS base. IRETQ loads RIP and RSP at
 * once, so no instruction of ours runs on the task's stack.
 */
SYM_CODE_START(vmpl_resume)
	UNWIND_HINT_REGS
	ANNOTATE_NOENDBR
	mov	%rsp, %rdi
	sub	$REENTRY_SIZE, %rsp
	mov	%rsp, %rsi
	call	vmpl_diverted

	.set	offset, REENTRY_SIZE
	.irp	reg, r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi
	mov	offset(%rsp), %\reg
	.set	offset, offset + 8
	.endr

	swapgs
	iretq
	int3
SYM_CODE_END(vmpl_resume)
