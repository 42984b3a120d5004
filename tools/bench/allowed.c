/* What filter.c lets pass: all but the administration of the machine. */
#include <asm/unistd.h>

int is_allowed(int number)
{
	switch (number) {
	case __NR_acct:
	case __NR_bpf:
	case __NR_clock_settime:
	case __NR_delete_module:
	case __NR_finit_module:
	case __NR_init_module:
	case __NR_kexec_load:
	case __NR_mount:
	case __NR_pivot_root:
	case __NR_reboot:
	case __NR_setdomainname:
	case __NR_sethostname:
	case __NR_setns:
	case __NR_settimeofday:
	case __NR_swapoff:
	case __NR_swapon:
	case __NR_umount2:
		return 0;
	}
	return 1;
}
