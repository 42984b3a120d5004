/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VMPL_DEVICE_H
#define VMPL_DEVICE_H

#include <linux/miscdevice.h>

extern struct miscdevice vmpl_device;

#endif
