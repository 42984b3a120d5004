// SPDX-License-Identifier: GPL-2.0
/*
 * Maps many pages of protected code at once: those that the sandbox has run before or, for code that
 * is new to it, a few neighbours.
 *
 * Each copy is compared with the page cache as it is mapped, so a task gets the bytes that Linux
 * would have mapped for it. Nothing here waits for a file: what is not cached is left out.
 */

#include <linux/mem_encrypt.h>
#include <linux/pagemap.h>
#include <linux/slab.h>

#include "execute-only/code.h"
#include "execute-only/copies.h"
#include "execute-only/kept.h"
#include "execute-only/private_page.h"

/* The aligned runs of pages in which a fault maps kept copies, and makes new ones. */
#define KEPT_AROUND 512
#define NEW_AROUND 4

struct vmpl_copies {
	unsigned int count;
	struct {
		unsigned long address;
		/* NULL for a readable page, which Linux maps. */
		struct page *page;
	} at[VMPL_LIST_CAPACITY];
};

struct vmpl_copies *vmpl_copies_alloc(void)
{
	struct vmpl_copies *copies = kmalloc(sizeof(*copies), GFP_KERNEL | __GFP_NOWARN);

	if (copies)
		copies->count = 0;
	return copies;
}

void vmpl_copies_free(struct vmpl_copies *copies)
{
	for (unsigned int i = 0; i < copies->count; i++) {
		if (copies->at[i].page)
			vmpl_private_page_put(copies->at[i].page);
	}
	kfree(copies);
}

/* Returns a reference to a copy of @contents, which the page cache has at @index, or NULL. */
static struct page *copy_of(struct vm_area_struct *vma, pgoff_t index, void *contents)
{
	struct xarray *kept = &vmpl_code_map_of(vma)->kept;
	struct page *copy = vmpl_kept_get(kept, index);

	if (copy) {
		if (!memcmp(page_address(copy), contents, PAGE_SIZE))
			return copy;
		vmpl_private_page_put(copy);
	}
	copy = vmpl_private_page_copy(vma->vm_file, index, contents);
	if (copy)
		vmpl_kept_add(kept, index, copy);
	return copy;
}

static struct folio *get_cached(struct address_space *file, pgoff_t index)
{
	struct folio *folio = __filemap_get_folio(file, index, FGP_ACCESSED, 0);

	if (IS_ERR(folio))
		return NULL;
	/* A large folio may reach past the end of the file. */
	if (folio_test_uptodate(folio) && PFN_PHYS(index) < i_size_read(file->host))
		return folio;
	folio_put(folio);
	return NULL;
}

static bool is_in_shadow(struct vmpl_space *space, unsigned long address)
{
	guard(raw_spinlock_irq)(&space->shadow.grants->lock);
	return vmpl_shadow_entry(&space->shadow, address);
}

static void gather(struct vmpl_copies *copies, struct vmpl_space *space, struct vm_area_struct *vma,
		   pgoff_t index)
{
	unsigned long address = vma->vm_start + PFN_PHYS(index - vma->vm_pgoff);
	struct page *copy = NULL;
	struct folio *folio;
	bool found;

	mmap_assert_locked(vma->vm_mm);
	/* What Linux maps in protected code is a page that the program has written. */
	if (copies->count == ARRAY_SIZE(copies->at) || is_in_shadow(space, address) ||
	    vmpl_linux_maps_any(address, address + 1))
		return;
	folio = get_cached(vma->vm_file->f_mapping, index);
	if (!folio)
		return;
	if (vmpl_code_map_protects(vmpl_code_map_of(vma), index)) {
		copy = copy_of(vma, index, page_address(folio_file_page(folio, index)));
		found = copy;
	} else {
		found = vmpl_can_populate(vma) && vmpl_populate(vma, address, 0);
	}
	folio_put(folio);
	if (found) {
		copies->at[copies->count].address = address;
		copies->at[copies->count++].page = copy;
	}
}

/* The first and last page of the file, in the run of @pages of @vma that has @address. */
static struct range run_around(struct vm_area_struct *vma, unsigned long address, unsigned int pages)
{
	pgoff_t first = ALIGN_DOWN(PHYS_PFN(address - vma->vm_start), pages);

	return (struct range){ vma->vm_pgoff + first,
			       vma->vm_pgoff + min(first + pages, vma_pages(vma)) - 1 };
}

/* Does nothing unless @vma is protected code. */
void vmpl_copies_gather_kept(struct vmpl_copies *copies, struct vmpl_space *space,
			     struct vm_area_struct *vma, unsigned long address)
{
	struct range run = run_around(vma, address, KEPT_AROUND);
	struct vmpl_code_map *map = vmpl_code_map_of(vma);
	unsigned long index;
	void *kept;

	if (!map || vmpl_is_being_written(vma))
		return;
	xa_for_each_range(&map->kept, index, kept, run.start, run.end)
		gather(copies, space, vma, index);
	index = run.start;
	for_each_set_bit_from(index, map->faulted, min_t(u64, run.end + 1, map->pages))
		gather(copies, space, vma, index);
}

/* For a fault at @address, in protected code. */
void vmpl_copies_gather_around(struct vmpl_copies *copies, struct vmpl_space *space,
			       struct vm_area_struct *vma, unsigned long address)
{
	bool alone = vmpl_is_being_written(vma);
	struct range run = run_around(vma, address, alone ? 1 : NEW_AROUND);

	if (!alone && xa_load(&vmpl_code_map_of(vma)->kept, linear_page_index(vma, address))) {
		vmpl_copies_gather_kept(copies, space, vma, address);
		return;
	}
	for (pgoff_t index = run.start; index <= run.end; index++)
		gather(copies, space, vma, index);
}

int vmpl_stage_copy(struct vmpl_space *space, unsigned long address, struct page *copy)
{
	unsigned int rights = VMPL_RIGHT_EXECUTE | (vmpl_rmp_execute_only ? 0 : VMPL_RIGHT_READ);
	u64 entry = PFN_PHYS(page_to_pfn(copy)) | _PAGE_ENC | _PAGE_PRESENT | _PAGE_USER | SHADOW_CODE |
		    (u64)space->code_key << _PAGE_BIT_PKEY_BIT0 | SHADOW_RIGHTS(rights);

	mmap_assert_locked(current->mm);
	if (vmpl_space_is_changing(space, address) || vmpl_shadow_entry(&space->shadow, address))
		return 0;
	return vmpl_shadow_stage(&space->shadow, address, entry);
}

/* As far as that is easy. */
void vmpl_copies_stage(const struct vmpl_copies *copies, struct vmpl_space *space)
{
	for (unsigned int i = 0; i < copies->count; i++) {
		unsigned long address = copies->at[i].address;

		if (!copies->at[i].page)
			vmpl_stage_present(space, address, address + PAGE_SIZE);
		else if (vmpl_stage_copy(space, address, copies->at[i].page))
			return;
	}
}
