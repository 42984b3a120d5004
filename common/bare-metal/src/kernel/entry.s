.macro find_block reg
    mov \reg, rsp
    and \reg, -{BLOCK_SIZE}
.endm

.macro push_gprs
    .irp reg, rdi, rsi, rdx, rcx, rax, r8, r9, r10, r11, rbx, rbp, r12, r13, r14, r15
    push \reg
    .endr
.endm

// A section of its own, which the linker drops from an image that runs no program.
.pushsection .text.user_mode, "ax"
.global enter_program, on_syscall, exception_handlers

enter_program:
    .irp reg, rbx, rbp, r12, r13, r14, r15
    push \reg
    .endr
    mov [rdi + {KERNEL_RSP}], rsp
    lea rax, [rdi + {VECTOR}]
    mov [rdi + {GPRS_END}], rax
    lea rsp, [rdi + {FRAME}]

    // #HV ignores IF, and comes once. Were it ignored between this check and the IRETQ, the
    // program would run with no end to its slice. So its handler abandons this stretch, which
    // only reads the frame.
.Lleaving:
    cmp word ptr [rdi + {DOORBELL}], 0
    jne .Lrung
    .irp reg, r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi
    pop \reg
    .endr
    add rsp, 16
    iretq
.Lleft:

.Lrung:
    find_block rax
    mov qword ptr [rax + {VECTOR}], {HV}
.Lback_to_kernel:
    mov rsp, [rax + {KERNEL_RSP}]
    // An exception leaves DF and AC as the program had them.
    push 2
    popfq
    .irp reg, r15, r14, r13, r12, rbp, rbx
    pop \reg
    .endr
    ret

on_syscall:
    swapgs
    mov gs:[{RSP}], rsp
    mov rsp, gs:[{GPRS_END}]
    swapgs
    push_gprs
    find_block rax
    mov [rax + {RIP}], rcx
    mov [rax + {RFLAGS}], r11
    mov qword ptr [rax + {VECTOR}], {SYSCALL}
    jmp .Lback_to_kernel

    .balign {HANDLER_SIZE}
exception_handlers:
    .set .Lvector, 0
    .rept {VECTORS}
    .balign {HANDLER_SIZE}
    .if (({WITH_ERROR_CODE} >> .Lvector) & 1) == 0
    push 0
    .endif
    .byte 0x6a, .Lvector // push
    jmp .Lexception
    .set .Lvector, .Lvector + 1
    .endr

    // On a trap stack, from RSP up: RAX, vector, error code, RIP, CS, RFLAGS, RSP, SS.
.Lexception:
    push rax
    test byte ptr [rsp + 32], 3
    jz .Lin_kernel

    find_block rax
    xchg rax, rsp
    add rsp, {VECTOR}
    push_gprs
    find_block rbx
    mov rcx, [rax]
    mov [rbx + {RAX}], rcx
    mov rcx, [rax + 8]
    mov [rbx + {VECTOR}], rcx
    mov rcx, [rax + 16]
    mov [rbx + {ERROR_CODE}], rcx
    mov rcx, [rax + 24]
    mov [rbx + {RIP}], rcx
    mov rcx, [rax + 40]
    mov [rbx + {RFLAGS}], rcx
    mov rcx, [rax + 48]
    mov [rbx + {RSP}], rcx
    // CS comes last: if a second #HV has overwritten any of the above, CS is the kernel's.
    mov rcx, [rax + 32]
    mov [rbx + {CS}], rcx
    mov rax, rbx
    jmp .Lback_to_kernel

.Lin_kernel:
    cmp qword ptr [rsp + 8], {HV}
    je .Lhv_in_kernel
    cmp qword ptr [rsp + 8], {DEBUG}
    je .Ldebug_in_kernel
.Lfatal:
    mov rdi, [rsp + 8]
    mov rsi, [rsp + 16]
    cld
    // Stay on this stack. The main one may be the page that the host has replaced.
    and rsp, -16
    call {on_own_exception}

    // MOV SS delays a watchpoint past SYSCALL or INT3. Linux drops such a one too.
.Ldebug_in_kernel:
    mov eax, {DR6_CLEAR}
    mov dr6, rax
    jmp .Lignore

    // The doorbell keeps the news until we look.
.Lhv_in_kernel:
    lea rax, [rip + .Lleaving]
    cmp [rsp + 24], rax
    jb .Lignore
    lea rax, [rip + .Lleft]
    cmp [rsp + 24], rax
    jb .Lrung

    // A second #HV, in the handler of the first, has overwritten the frame that that one needs.
    // RSP alone proves nothing: just after SYSCALL it is whatever the program chose.
    lea rax, [rip + exception_handlers]
    cmp [rsp + 24], rax
    jb .Lignore
    lea rax, [rip + .Lhandlers_end]
    cmp [rsp + 24], rax
    jae .Lignore
    mov rax, [rsp + 48]
    sub rax, rsp
    cmp rax, 64
    jbe .Lfatal
.Lignore:
    pop rax
    add rsp, 16
    iretq
.Lhandlers_end:
.popsection
