/* Spins in assembly that has no CFI, and that keeps a stale return address on its stack. Labels
 * mark the two true return addresses. */
void run_outer(void);

__asm__(".text\n"
        "inner:\n"
        "    lea after_decoy(%rip), %rax\n"
        "    push %rax\n"
        "    mov $100000, %ecx\n"
        "1:  dec %ecx\n"
        "    jnz 1b\n"
        "    pop %rax\n"
        "    ret\n"
        "outer:\n"
        "    sub $24, %rsp\n"
        "    call inner\n"
        "after_inner:\n"
        "    add $24, %rsp\n"
        "    ret\n"
        "    call inner\n"
        "after_decoy:\n"
        "    ret\n"
        "run_outer:\n"
        "    .cfi_startproc\n"
        "    call outer\n"
        "after_outer:\n"
        "    ret\n"
        "    .cfi_endproc\n");

int main(void)
{
    for (int i = 0; i < 100000; i++)
        run_outer();
    return 0;
}
