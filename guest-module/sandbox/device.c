// SPDX-License-Identifier: GPL-2.0
/*
 * /dev/vmpl. A descriptor's private data is the sandbox that it supervises, if any.
 *
 * Any user may open it, so each argument is copied once and checked. A confined task is refused
 * even a descriptor that it has inherited: it could answer its own queries, or read its own events
 * away.
 */

#include <linux/fs.h>
#include <linux/poll.h>
#include <linux/uaccess.h>

#include "enclave/enclave.h"
#include "observe/trace.h"
#include "sandbox/device.h"
#include "sandbox/sandbox.h"
#include "task/mark.h"

static struct vmpl_sandbox *supervised(struct file *file)
{
	return smp_load_acquire(&file->private_data);
}

static int device_open(struct inode *inode, struct file *file)
{
	if (vmpl_sandbox_id(current))
		return -EPERM;
	file->private_data = NULL;
	return stream_open(inode, file);
}

static int device_release(struct inode *inode, struct file *file)
{
	if (supervised(file))
		vmpl_sandbox_destroy(supervised(file));
	return 0;
}

static long create(struct file *file, struct vmpl_create __user *argument)
{
	struct vmpl_sandbox *sandbox;
	struct vmpl_create request;
	int err = 0;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	sandbox = vmpl_sandbox_create(&request);
	if (IS_ERR(sandbox))
		return PTR_ERR(sandbox);

	if (copy_to_user(argument, &request, sizeof(request)))
		err = -EFAULT;
	else if (cmpxchg(&file->private_data, NULL, sandbox))
		err = -EBUSY;
	if (err)
		vmpl_sandbox_destroy(sandbox);
	return err;
}

static long enter(const struct vmpl_enter __user *argument)
{
	struct vmpl_enter request;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	return vmpl_sandbox_enter(&request);
}

static long status(struct vmpl_sandbox *sandbox, struct vmpl_status __user *argument)
{
	struct vmpl_status reply = {
		.tasks = vmpl_sandbox_count_tasks(sandbox),
		.flags = READ_ONCE(sandbox->offender) ? VMPL_STATUS_KILLED :
							 READ_ONCE(sandbox->usage->reached),
		.dropped_events = READ_ONCE(sandbox->events.dropped),
		.cpu_ns = atomic64_read(&sandbox->usage->cpu_ns),
	};

	return copy_to_user(argument, &reply, sizeof(reply)) ? -EFAULT : 0;
}

static long answer(struct vmpl_sandbox *sandbox, const struct vmpl_answer __user *argument)
{
	struct vmpl_answer request;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	return vmpl_code_maps_answer(&sandbox->code_maps, &request);
}

static long add_probe(struct vmpl_sandbox *sandbox, const struct vmpl_probe __user *argument)
{
	struct vmpl_probe request;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	return vmpl_probes_add(&sandbox->probes, &request);
}

static long device_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	struct vmpl_sandbox *sandbox = supervised(file);
	void __user *argument = (void __user *)address;

	if (vmpl_sandbox_id(current))
		return -EPERM;

	switch (command) {
	case VMPL_IOC_CREATE:
		return create(file, argument);
	case VMPL_IOC_ENTER:
		return enter(argument);
	case VMPL_IOC_OPEN_ENCLAVE:
		return vmpl_enclave_open();
	case VMPL_IOC_ADD_RULE:
	case VMPL_IOC_ADD_PEER_RULE:
	case VMPL_IOC_RESTRICT:
		return vmpl_rules_ioctl(command, argument);
	case VMPL_IOC_END:
		if (sandbox)
			vmpl_sandbox_close(sandbox);
		fallthrough;
	case VMPL_IOC_STATUS:
		return sandbox ? status(sandbox, argument) : -EINVAL;
	case VMPL_IOC_TAKE_QUERY:
		return sandbox ? vmpl_code_maps_take_query(&sandbox->code_maps, argument) : -EINVAL;
	case VMPL_IOC_ANSWER:
		return sandbox ? answer(sandbox, argument) : -EINVAL;
	case VMPL_IOC_ADD_PROBE:
		return sandbox ? add_probe(sandbox, argument) : -EINVAL;
	case VMPL_IOC_WATCH:
		return sandbox ? vmpl_trace_watch(&sandbox->events, argument) : -EINVAL;
	case VMPL_IOC_RELEASE:
		if (sandbox)
			vmpl_events_release(&sandbox->events);
		return sandbox ? 0 : -EINVAL;
	}
	return -ENOTTY;
}

static ssize_t device_read(struct file *file, char __user *buffer, size_t size, loff_t *position)
{
	struct vmpl_sandbox *sandbox = supervised(file);
	struct vmpl_event event;
	size_t done = 0;

	if (vmpl_sandbox_id(current))
		return -EPERM;
	if (!sandbox || size < sizeof(event))
		return -EINVAL;

	while (!vmpl_events_take(&sandbox->events, &event)) {
		if (file->f_flags & O_NONBLOCK)
			return -EAGAIN;
		if (wait_event_interruptible(sandbox->wakeup, !kfifo_is_empty(&sandbox->events.queue)))
			return -ERESTARTSYS;
	}
	do {
		if (copy_to_user(buffer + done, &event, sizeof(event)))
			return done ?: -EFAULT;
		done += sizeof(event);
	} while (size - done >= sizeof(event) && vmpl_events_take(&sandbox->events, &event));
	return done;
}

static __poll_t device_poll(struct file *file, poll_table *table)
{
	struct vmpl_sandbox *sandbox = supervised(file);

	if (!sandbox)
		return EPOLLERR;
	poll_wait(file, &sandbox->wakeup, table);
	return (kfifo_is_empty(&sandbox->events.queue) ? 0 : EPOLLIN | EPOLLRDNORM) |
	       (READ_ONCE(sandbox->code_maps.queued) ? EPOLLPRI : 0);
}

static const struct file_operations device_ops = {
	.owner = THIS_MODULE,
	.open = device_open,
	.release = device_release,
	.unlocked_ioctl = device_ioctl,
	.read = device_read,
	.poll = device_poll,
};

/* Like seccomp, it takes rights away, so anyone may use it. The most that it gives is an idle CPU. */
struct miscdevice vmpl_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "vmpl",
	.fops = &device_ops,
	.mode = 0666,
};
