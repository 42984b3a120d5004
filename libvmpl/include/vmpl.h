/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Lets a program confine itself, inside a vmpl guest. Link with -lvmpl.
 *
 *	if (vmpl_init("policy.toml") < 0 || vmpl_enter_user() < 0)
 *		exit(125);
 *
 * Each function returns 0 or a negative errno. None is async-signal-safe.
 */
#ifndef VMPL_H
#define VMPL_H

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __GNUC__
#define VMPL_MUST_CHECK __attribute__((__warn_unused_result__))
#else
#define VMPL_MUST_CHECK
#endif

/*
 * Creates a sandbox and starts its supervisor. It confines nothing yet.
 *
 * With NULL, the policy is the file that VMPL_POLICY names or, if that is unset, the built-in one.
 * VMPL_LOG and VMPL_REPORT name files for the supervisor to write, as `vmpl run` does.
 *
 * The supervisor says on stderr what is wrong with a policy. The sandbox lasts until this process
 * and every task in the sandbox have ended. Children made by fork() can enter it too. A later call
 * replaces the sandbox that will be entered; after a call that fails there is none.
 *
 * The policy's wall_time counts from this call.
 *
 * -ENOENT, -EACCES...  the policy cannot be read, or the log or report cannot be created
 * -EINVAL              the policy is not valid, or a path in its [files] is missing
 * -ENODEV              /dev/vmpl is missing
 * -ENOEXEC             ../bin/vmpl, seen from this library, cannot be run
 * -ENOSPC              the guest has too many sandboxes
 * -EOPNOTSUPP          the policy has require_rmp or execute_only = "strict", and the hardware
 *                      cannot do that; or its [limits] cannot be enforced; or /sys, which has the
 *                      image's policy, is hidden
 * -EPERM               the caller is confined already
 */
int vmpl_init(const char *policy_path) VMPL_MUST_CHECK;

/*
 * Confines the calling thread, and every thread and process that it starts, for good. Open
 * descriptors stay open. Under a wall_time it handles SIGURG, if the program does not, in order to
 * exit with 124.
 *
 * -EBUSY       another thread or process shares the address space; nothing has changed
 * -ESRCH       no vmpl_init() has succeeded, or the sandbox has ended
 * -EOPNOTSUPP  the guards cannot be set up: no Landlock, or root without CAP_SYS_ADMIN; a path
 *              in [files] has gone; or the process has writable code, under jit = false
 * -EPERM       the caller is confined already
 */
int vmpl_enter_user(void) VMPL_MUST_CHECK;

/*
 * Enter although other threads share the address space. They stay unconfined, and the confined
 * thread can overwrite their memory: this stops mistakes, not hostile code. The policy must have
 * execute_only = "off".
 */
#define VMPL_ENTER_SHARED_MEMORY 0x1u

/*
 * vmpl_enter_user() with VMPL_ENTER_* flags.
 *
 * -EINVAL  an unknown flag, or VMPL_ENTER_SHARED_MEMORY under a policy with execute-only code
 */
int vmpl_enter_user_flags(unsigned int flags) VMPL_MUST_CHECK;

#undef VMPL_MUST_CHECK

#ifdef __cplusplus
}
#endif

#endif /* VMPL_H */
