/* Every register survives every way out of the program, and none passes from task to task. */
#include "case.h"

#include <asm/prctl.h>
#include <sys/platform/x86.h>

/* x87, SSE, AVX and PKRU. */
#define COMPONENTS 0x207
#define XSAVE_SIZE 4096
#define YMM_HIGH_OFFSET 576

struct state {
	_Alignas(64) unsigned char xsave[XSAVE_SIZE];
	/* RBX, RBP, R8 to R10 and R12 to R15. */
	uint64_t gprs[9];
	uint64_t fs_base, gs_base;
};

enum way { SPIN, SYSCALL, YIELD, FAULT, CPUID, WAYS };

/*
 * Loads *in, leaves by the given way, and saves into *out. The FS base is not the C library's
 * meanwhile, so a signal handler must not use thread-local storage.
 */
void round_trip(const struct state *in, struct state *out, long way, char *fresh_page);
__asm__(".intel_syntax noprefix\n"
	"round_trip:\n"
	"	.irp reg, rbx, rbp, r12, r13, r14, r15\n push \\reg\n .endr\n"
	"	rdfsbase rax; push rax; push rsi; push rcx; push rdx\n"
	"	mov eax, 0x207; xor edx, edx; xrstor64 [rdi]\n"
	"	.set at, 4096\n"
	"	.irp reg, rbx, rbp, r8, r9, r10, r12, r13, r14, r15\n"
	"	mov \\reg, [rdi + at]\n .set at, at + 8\n .endr\n"
	"	mov rax, [rdi + at]; wrfsbase rax; mov rax, [rdi + at + 8]; wrgsbase rax\n"
	"	pop rdx; pop rsi\n"
	"	cmp edx, 1; je 1f; cmp edx, 2; je 2f; cmp edx, 3; je 3f; cmp edx, 4; je 4f\n"
	"	mov ecx, 2000000\n"
	"0:	dec ecx; jnz 0b; jmp 5f\n"
	"1:	mov eax, 110; syscall; jmp 5f\n"
	"2:	mov eax, 24; syscall; jmp 5f\n"
	"3:	mov byte ptr [rsi], 1; jmp 5f\n"
	"4:	push rbx; xor eax, eax; cpuid; pop rbx\n"
	"5:	pop rdi\n"
	"	mov eax, 0x207; xor edx, edx; xsave64 [rdi]\n"
	"	.set at, 4096\n"
	"	.irp reg, rbx, rbp, r8, r9, r10, r12, r13, r14, r15\n"
	"	mov [rdi + at], \\reg\n .set at, at + 8\n .endr\n"
	"	rdfsbase rax; mov [rdi + at], rax; rdgsbase rax; mov [rdi + at + 8], rax\n"
	"	pop rax; wrfsbase rax; fninit; vzeroupper\n"
	"	.irp reg, r15, r14, r13, r12, rbp, rbx\n pop \\reg\n .endr\n"
	"	ret\n"
	".att_syntax");

/* Fills the real registers with noise and saves them, so that the image is one the CPU accepts. */
static void make_state(struct state *state, unsigned int *seed)
{
	unsigned int noise[16 * 8];
	unsigned int mxcsr = 0x1f80 | (rand_r(seed) & 0x6000);

	for (size_t i = 0; i < sizeof(noise) / sizeof(*noise); i++)
		noise[i] = rand_r(seed);
	memset(state, 0, sizeof(*state));
	for (int i = 0; i < 9; i++)
		state->gprs[i] = (uint64_t)rand_r(seed) << 33 ^ rand_r(seed);
	state->fs_base = (uint64_t)rand_r(seed) << 8;
	state->gs_base = (uint64_t)rand_r(seed) << 8;
	/* Key 0 stays open, and key 15, which execute-only code reserves, stays closed. */
	CHECK(!CPU_FEATURE_ACTIVE(PKU) || pkey_set(1 + rand_r(seed) % 14, rand_r(seed) % 4) == 0);

	__asm__ volatile("fninit; ldmxcsr %2\n"
			 ".irp n, 0,1,2,3,4,5,6,7\n fildl 4 * \\n(%1)\n .endr\n"
			 ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n vmovdqu 32 * \\n(%1), %%ymm\\n\n .endr\n"
			 "xsave64 (%0); fninit; vzeroall"
			 : : "r"(state->xsave), "r"(noise), "m"(mxcsr), "a"(COMPONENTS), "d"(0)
			 : "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
			   "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}

static void *check_round_trips(void *name)
{
	unsigned int seed = (uintptr_t)name;
	struct state in, out;

	for (int round = 0; round < 50; round++) {
		char *page = map(PAGE, RW, ANONYMOUS, -1);

		make_state(&in, &seed);
		memset(&out, 0, sizeof(out));
		round_trip(&in, &out, round % WAYS, page);
		/* The addresses of the last x87 instruction and operand are not always kept. */
		memcpy(out.xsave + 6, in.xsave + 6, 18);
		CHECK(memcmp(&in, &out, sizeof(in)) == 0);
		CHECK(munmap(page, PAGE) == 0);
	}
	return NULL;
}

static volatile long signals;

__attribute__((no_stack_protector)) static void clobber(int signal)
{
	__asm__ volatile("fninit; vzeroall" ::: "memory");
	signals += signal;
}

CASE(registers_survive_syscalls_faults_signals_and_preemption)
{
	pthread_t threads[4];

	signal(SIGALRM, clobber);
	signal_every(5000);
	for (uintptr_t i = 0; i < 4; i++)
		threads[i] = start_thread(check_round_trips, (void *)(i + 1));
	for (int i = 0; i < 4; i++)
		pthread_join(threads[i], NULL);
	CHECK(signals > 0);
}

/* One task keeps its vector registers in their initial state, which XSAVE marks as absent. */
CASE(no_value_passes_to_the_next_task_on_a_cpu)
{
	static struct state clean, out;
	pid_t rival;

	pin_to(0);
	rival = fork();
	while (rival == 0)
		check_round_trips((void *)9);

	*(uint32_t *)(clean.xsave + 24) = 0x1f80;
	for (int round = 0; round < 60; round++) {
		round_trip(&clean, &out, round % 2 ? YIELD : SPIN, NULL);
		for (int at = 32; at < 416; at++)
			CHECK(out.xsave[at] == 0);
		for (int at = YMM_HIGH_OFFSET; at < YMM_HIGH_OFFSET + 256; at++)
			CHECK(out.xsave[at] == 0);
		CHECK(out.gs_base == 0);
	}
	CHECK(kill(rival, SIGKILL) == 0 && status_of(rival) == SIGKILL);
}

CASE(linux_and_the_program_agree_on_the_gs_base)
{
	unsigned long base;

	CHECK(syscall(SYS_arch_prctl, ARCH_SET_GS, 0x12345000) == 0);
	__asm__ volatile("rdgsbase %0" : "=r"(base));
	CHECK(base == 0x12345000);
	__asm__ volatile("wrgsbase %0" : : "r"(0x777000UL));
	CHECK(syscall(SYS_arch_prctl, ARCH_GET_GS, &base) == 0 && base == 0x777000);
}

CASE(selectors_are_linuxs_and_survive)
{
	unsigned int cs, ss, ds, es, gs;

	__asm__ volatile("mov %0, %%ds; mov %1, %%es; mov %0, %%gs" : : "r"(0x2b), "r"(0x33));
	usleep(1000);
	__asm__ volatile("mov %%cs, %0; mov %%ss, %1; mov %%ds, %2; mov %%es, %3; mov %%gs, %4"
			 : "=r"(cs), "=r"(ss), "=r"(ds), "=r"(es), "=r"(gs));
	CHECK(cs == 0x33 && ss == 0x2b && ds == 0x2b && es == 0x33 && gs == 0x2b);
}

CASE(odd_flags_survive_a_syscall)
{
	/* Carry, direction, nested task and ID. */
	const unsigned long odd = 0x204401;
	unsigned long flags, r11;

	__asm__ volatile("sub $128, %%rsp; pushf; or %2, (%%rsp); popf\n"
			 "mov %3, %%eax; syscall; pushf; pop %0; mov %%r11, %1\n"
			 "push $2; popf; add $128, %%rsp"
			 : "=&r"(flags), "=&r"(r11) : "r"(odd), "i"(SYS_getppid) : "rax", "rcx", "r11");
	CHECK((flags & odd) == odd && flags == r11);
}

CASE(protection_keys_bind_the_program_and_linux)
{
	char *page = map(PAGE, RW, ANONYMOUS, -1);
	int key = pkey_alloc(0, 0), zero = open("/dev/zero", O_RDONLY);

	CHECK(key > 0 && pkey_mprotect(page, PAGE, RW, key) == 0 && FAULTS(POKE(page)) == 0);
	CHECK(pkey_set(key, PKEY_DISABLE_WRITE) == 0 && read(zero, page, 1) == -1 && errno == EFAULT);
	CHECK(FAULTS(PEEK(page)) == 0 && FAULTS(POKE(page)) == SIGSEGV);
	CHECK(fault.info.si_code == SEGV_PKUERR && fault.info.si_pkey == (unsigned int)key);
}
