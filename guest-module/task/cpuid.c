// SPDX-License-Identifier: GPL-2.0
/* CPUID, which always traps in an SNP guest. */

#include <linux/mm.h>
#include <linux/uaccess.h>
#include <asm/debugreg.h>
#include <asm/insn.h>
#include <asm/trapnr.h>

#include "task/cpuid.h"

/* Reads through the shadow, since Linux cannot read execute-only code. Zero if it is unmapped. */
static unsigned int cpuid_length(struct vmpl_space *space, unsigned long ip)
{
	guard(raw_spinlock)(&space->shadow.grants->lock);

	for (unsigned int prefixes = 0; prefixes <= MAX_INSN_SIZE - 2; prefixes++, ip++) {
		u64 entry = vmpl_shadow_entry(&space->shadow, ip);
		u8 byte;

		/* Another thread may have put any page there since, even one that Linux cannot read. */
		if (!entry || entry & _PAGE_NX ||
		    get_kernel_nofault(byte, (u8 *)__va(entry & PTE_PFN_MASK) + offset_in_page(ip)))
			break;
		if (byte == 0x0f)
			return prefixes + 2;
	}
	return 0;
}

/* Running it here, on the same CPU, gives exactly the answer that an unconfined program gets. */
struct vmpl_trap vmpl_emulate_cpuid(struct vmpl_space *space, struct pt_regs *regs)
{
	unsigned int length = cpuid_length(space, regs->ip);
	u32 eax = regs->ax, ebx, ecx = regs->cx, edx;

	if (!length)
		return NO_TRAP;
	native_cpuid(&eax, &ebx, &ecx, &edx);
	regs->ax = eax;
	regs->bx = ebx;
	regs->cx = ecx;
	regs->dx = edx;
	regs->ip += length;
	regs->flags &= ~X86_EFLAGS_RF;
	return regs->flags & X86_EFLAGS_TF ? vmpl_trap(X86_TRAP_DB, 0, DR6_RESERVED | DR_STEP) :
					     NO_TRAP;
}
