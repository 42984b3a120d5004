// SPDX-License-Identifier: GPL-2.0
/*
 * Lets libgcc unwind through execute-only code.
 *
 * At a return address for which it knows no unwind entry, libgcc reads the code there, to see
 * whether it is the return from a signal handler:
 *
 *	cmpb	$0x48, (%rax)
 *	jne	end_of_stack
 *	movabs	$0x050f0000000fc0c7, %rdx
 *	cmp	%rdx, 1(%rax)
 *
 * That can be at _start, in a start-up stub or a PLT, or at the bottom of a coroutine, so leaving
 * such pages readable would open most small programs. Instead we complete the two comparisons for
 * it. Each says "equal" only if all nine bytes are those of that return, so a program which
 * imitates them learns where such returns are, and not one other byte of the code.
 */

#include <linux/ptrace.h>
#include <linux/sched/task_stack.h>
#include <linux/uaccess.h>

#include "execute-only/code.h"
#include "execute-only/unwinder.h"
#include "task/trap.h"

/* mov $__NR_rt_sigreturn, %rax; syscall */
static const u8 sigreturn[] = { 0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05 };

/* How far from a comparison the compiler may have put the last eight of them. */
#define REACH 32
/* REX, opcode, ModRM, SIB, displacement and immediate. */
#define LONGEST_COMPARISON 6

#define REX_B 1
#define REX_W 8
#define CMP_BYTE_WITH_IMMEDIATE 0x80
#define CMP_WITH_REGISTER 0x39
#define SIB_BASE_ONLY 0x24

struct comparison {
	/* Zero for any other instruction. */
	unsigned int length;
	/* The number of the register that holds the return address. */
	unsigned int base;
};

static struct comparison decode(const u8 *code)
{
	const u8 *at = code;
	u8 rex = (*at & 0xf0) == 0x40 ? *at++ : 0;
	u8 opcode = *at++, modrm = *at++, displacement = 0;
	u8 mod = modrm >> 6, reg = modrm >> 3 & 7, rm = modrm & 7;
	bool matches;

	/* Only (%base) and a short displacement from it. */
	if (mod > 1 || (mod == 0 && rm == 5) || (rm == 4 && *at++ != SIB_BASE_ONLY))
		return (struct comparison){};
	if (mod == 1)
		displacement = *at++;
	if (opcode == CMP_BYTE_WITH_IMMEDIATE)
		matches = reg == 7 && displacement == 0 && *at++ == sigreturn[0];
	else
		matches = opcode == CMP_WITH_REGISTER && rex & REX_W && displacement == 1;
	return (struct comparison){ matches ? at - code : 0, rm + (rex & REX_B ? 8 : 0) };
}

static unsigned long register_value(const struct pt_regs *r, unsigned int number)
{
	return (unsigned long[]){ r->ax, r->cx, r->dx,  r->bx,  r->sp,  r->bp,  r->si,  r->di,
				  r->r8, r->r9, r->r10, r->r11, r->r12, r->r13, r->r14, r->r15 }[number];
}

/* Spares ordinary page faults the mmap lock. */
static bool is_other_instruction(struct vmpl_space *space, unsigned long ip)
{
	u8 code[LONGEST_COMPARISON];
	u64 entry;

	guard(raw_spinlock)(&space->shadow.grants->lock);
	entry = vmpl_shadow_entry(&space->shadow, ip);
	return entry && !(entry & _PAGE_NX) && offset_in_page(ip) <= PAGE_SIZE - sizeof(code) &&
	       !copy_from_kernel_nofault(code, __va(entry & PTE_PFN_MASK) + offset_in_page(ip),
					 sizeof(code)) &&
	       !decode(code).length;
}

static bool complete_comparison(struct pt_regs *regs, unsigned long address)
{
	u8 around[2 * REACH], found[sizeof(sigreturn)];
	struct comparison comparison;
	bool is_unwinder = false;
	unsigned long start;

	if (!vmpl_code_is_protected(address))
		return false;
	vmpl_code_read(around, regs->ip - REACH, sizeof(around));
	comparison = decode(around + REACH);
	for (unsigned int at = 0; at <= sizeof(around) - sizeof(u64); at++)
		is_unwinder |= !memcmp(around + at, sigreturn + 1, sizeof(u64));
	/* Any other reader must get its SIGSEGV, and not a wrong answer. */
	if (!comparison.length || !is_unwinder)
		return false;

	start = register_value(regs, comparison.base);
	vmpl_code_read(found, start, sizeof(found));
	regs->flags &= ~(X86_EFLAGS_ZF | X86_EFLAGS_RF);
	/* With a page of its own beside the code, a program could supply all the bytes but one. */
	if (!memcmp(found, sigreturn, sizeof(found)) && vmpl_code_is_protected(start) &&
	    vmpl_code_is_protected(start + sizeof(found) - 1))
		regs->flags |= X86_EFLAGS_ZF;
	regs->ip += comparison.length;
	return true;
}

/* Follows a read of @address that Linux's tables do not map. Returns whether the task can go on. */
bool vmpl_answer_unwinder(struct vmpl_space *space, unsigned long address)
{
	struct pt_regs *regs = current_pt_regs();

	lockdep_assert_irqs_disabled();
	if (!user_64bit_mode(regs) || is_other_instruction(space, regs->ip))
		return false;
	return with_interrupts(complete_comparison(regs, address));
}
