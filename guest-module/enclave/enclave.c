// SPDX-License-Identifier: GPL-2.0
/*
 * An enclave's descriptor, through which its server lends it threads.
 *
 * A thread runs a carrier much as one runs a vCPU with KVM_RUN: it is scheduled, charged, stopped
 * and killed like any other. The enclave goes with the last copy of the descriptor, so every page
 * comes back however the server ends.
 */

#include <linux/anon_inodes.h>
#include <linux/file.h>
#include <linux/idr.h>
#include <linux/io.h>
#include <linux/mm.h>
#include <linux/poll.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "enclave/donation.h"
#include "enclave/enclave.h"
#include "enclave/kernel.h"
#include "levels/level.h"
#include "task/mark.h"

#define NOBODY (-1)
/* In jiffies: for another vCPU to leave an enclave that is to be destroyed. */
#define MAX_WAITS (5 * HZ)

struct enclave {
	u32 slot;
	/* Someone has asked to start it. */
	atomic_t is_claimed;
	/* Zero until it has started. */
	u32 carriers;
	struct vmpl_donations donations;
	/*
	 * The carrier that is out in Linux with the enclave kernel's lock, and how often one has gone
	 * back in. They only tell the others when to sleep.
	 */
	int holder;
	unsigned long returns;
	wait_queue_head_t holder_returned;
};

static DEFINE_IDA(slots);

static struct vmpl_outcome ask(const struct enclave *enclave, u32 work, u32 carrier, u64 value)
{
	return vmpl_enclave_kernel_ask((struct vmpl_order){
		.work = work,
		.enclave = enclave->slot,
		.carrier = carrier,
		.value = value,
	});
}

static long start(struct enclave *enclave, const u32 __user *argument)
{
	phys_addr_t first;
	u32 carriers;
	int err;

	if (get_user(carriers, argument))
		return -EFAULT;
	if (!carriers || carriers > VMPL_MAX_VCPUS || atomic_xchg(&enclave->is_claimed, 1))
		return -EINVAL;
	err = vmpl_lend_rings(&enclave->donations);
	if (err)
		return err;
	first = vmpl_donate_run(&enclave->donations);
	if (!first)
		return -ENOMEM;
	if (ask(enclave, VMPL_WORK_CREATE, carriers, first).exit != VMPL_EXIT_DONE)
		return -EIO;
	smp_store_release(&enclave->carriers, carriers);
	return 0;
}

static struct vmpl_outcome run_carrier(struct enclave *enclave, int carrier, u64 answer)
{
	struct vmpl_outcome outcome;

	if (cmpxchg(&enclave->holder, carrier, NOBODY) == carrier) {
		WRITE_ONCE(enclave->returns, enclave->returns + 1);
		if (wq_has_sleeper(&enclave->holder_returned))
			wake_up_interruptible_all(&enclave->holder_returned);
	}
	outcome = ask(enclave, VMPL_WORK_RUN_CARRIER, carrier, answer);
	if (outcome.flags & VMPL_FLAG_HOLDS_LOCK)
		WRITE_ONCE(enclave->holder, carrier);
	return outcome;
}

static void await_holder(struct enclave *enclave)
{
	unsigned long returns = READ_ONCE(enclave->returns);

	wait_event_interruptible(enclave->holder_returned,
				 READ_ONCE(enclave->holder) == NOBODY ||
				 READ_ONCE(enclave->returns) != returns);
}

/* Serves the exits that need only Linux. Returns zero when one needs the server. */
static int carry(struct enclave *enclave, u32 carrier, struct file *news, struct vmpl_outcome *last)
{
	bool is_asked = false;
	u64 answer = 0;

	/* The answer to a request for memory would not survive a return to the server. */
	while (!(is_asked ? fatal_signal_pending(current) : signal_pending(current))) {
		*last = run_carrier(enclave, carrier, answer);
		is_asked = last->exit == VMPL_EXIT_MEMORY || last->exit == VMPL_EXIT_RING;
		answer = 0;

		switch (last->exit) {
		case VMPL_EXIT_MEMORY:
			answer = vmpl_donate_run(&enclave->donations);
			break;
		case VMPL_EXIT_RING:
			answer = page_to_phys(enclave->donations.rings[last->value % VMPL_RINGS]);
			break;
		case VMPL_EXIT_RELEASED:
			vmpl_reclaim_run(&enclave->donations, last->value);
			break;
		case VMPL_EXIT_CONTENDED:
			await_holder(enclave);
			break;
		case VMPL_EXIT_TICK:
			if (last->flags & VMPL_FLAG_HOLDS_LOCK)
				break;
			if (vfs_poll(news, NULL) & EPOLLIN)
				last->flags |= VMPL_FLAG_NEWS;
			if (last->flags)
				return 0;
			break;
		default:
			return 0;
		}
		cond_resched();
	}
	return -EINTR;
}

static long lend_thread(struct enclave *enclave, struct vmpl_carry __user *argument)
{
	struct vmpl_carry request;
	struct file *news;
	int err;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (request.carrier >= smp_load_acquire(&enclave->carriers))
		return -EINVAL;
	news = fget(request.news);
	if (!news)
		return -EBADF;
	err = carry(enclave, request.carrier, news, &request.outcome);
	fput(news);
	if (err)
		return err;
	return copy_to_user(argument, &request, sizeof(request)) ? -EFAULT : 0;
}

static long enclave_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	struct enclave *enclave = file->private_data;

	/* A sandbox must not get a way out of its policy with a descriptor that it has inherited. */
	if (vmpl_confining_id(current))
		return -EPERM;
	/* Or the memory would count for one process, and serve another. */
	if (enclave->donations.mm != current->mm)
		return -EPERM;
	switch (command) {
	case VMPL_IOC_START:
		return start(enclave, (void __user *)address);
	case VMPL_IOC_CARRY:
		return lend_thread(enclave, (void __user *)address);
	}
	return -ENOTTY;
}

static int enclave_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct enclave *enclave = file->private_data;
	int err = 0;

	if (vmpl_confining_id(current))
		return -EPERM;
	if (!smp_load_acquire(&enclave->carriers) || !(vma->vm_flags & VM_SHARED) || vma->vm_pgoff ||
	    vma_pages(vma) != VMPL_RINGS * VMPL_RUN_PAGES)
		return -EINVAL;
	vm_flags_set(vma, VM_DONTCOPY | VM_DONTEXPAND);
	for (unsigned long i = 0; !err && i < vma_pages(vma); i++)
		err = vm_insert_page(vma, vma->vm_start + i * PAGE_SIZE,
				     enclave->donations.rings[i / VMPL_RUN_PAGES] + i % VMPL_RUN_PAGES);
	return err;
}

static int enclave_release(struct inode *inode, struct file *file)
{
	struct enclave *enclave = file->private_data;
	struct vmpl_outcome outcome;
	unsigned long steps = VMPL_RINGS + 1 + MAX_WAITS, index;
	struct page *run;

	/* An enclave kernel that has been taken over must not keep us here. */
	xa_for_each(&enclave->donations.runs, index, run)
		steps++;
	do {
		outcome = ask(enclave, VMPL_WORK_DESTROY, 0, 0);
		if (outcome.exit == VMPL_EXIT_RELEASED)
			vmpl_reclaim_run(&enclave->donations, outcome.value);
		else if (outcome.exit == VMPL_EXIT_BUSY)
			schedule_timeout_uninterruptible(1);
		cond_resched();
	} while (outcome.exit != VMPL_EXIT_DONE && --steps);
	vmpl_donations_free(&enclave->donations);
	ida_free(&slots, enclave->slot);
	kfree(enclave);
	return 0;
}

static const struct file_operations enclave_ops = {
	.owner = THIS_MODULE,
	.release = enclave_release,
	.unlocked_ioctl = enclave_ioctl,
	.mmap = enclave_mmap,
};

/* Returns the descriptor. */
long vmpl_enclave_open(void)
{
	struct enclave *enclave __free(kfree) = NULL;
	int slot, fd;

	if (!vmpl_has_enclaves)
		return -EOPNOTSUPP;
	enclave = kzalloc(sizeof(*enclave), GFP_KERNEL_ACCOUNT);
	if (!enclave)
		return -ENOMEM;
	slot = ida_alloc_max(&slots, VMPL_MAX_ENCLAVES - 1, GFP_KERNEL);
	if (slot < 0)
		return slot;
	enclave->slot = slot;
	/* The first carrier starts with the lock. */
	enclave->holder = 0;
	init_waitqueue_head(&enclave->holder_returned);
	vmpl_donations_init(&enclave->donations);

	fd = anon_inode_getfd("vmpl-enclave", &enclave_ops, enclave, O_RDWR | O_CLOEXEC);
	if (fd < 0) {
		vmpl_donations_free(&enclave->donations);
		ida_free(&slots, slot);
		return fd;
	}
	enclave = NULL;
	return fd;
}
