/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_GUESS_H
#define VMPL_GUESS_H

#include <linux/mm_types.h>

#define VMPL_MAX_GUESSES 128

struct vmpl_space;

/* The pages of a space that were allocated on a guess, and may still be untouched. */
struct vmpl_guesses {
	/* Held by the one thread that is guessing. The others go without. */
	unsigned long busy;
	unsigned int hand;
	unsigned long pages[VMPL_MAX_GUESSES];
};

bool vmpl_can_populate(struct vm_area_struct *vma);
bool vmpl_populate(struct vm_area_struct *vma, unsigned long address, unsigned int flags);
void vmpl_guess(struct vmpl_space *space, struct vm_area_struct *vma, unsigned long start,
		unsigned long end);
bool vmpl_populate_constants(struct vm_area_struct *vma);
bool vmpl_is_program_header(struct vm_area_struct *vma);
bool vmpl_is_being_written(const struct vm_area_struct *vma);
bool vmpl_is_program_data(struct vm_area_struct *vma);

#endif
