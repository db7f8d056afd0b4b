#include <time.h>

unsigned spin(unsigned rounds);

__asm__(".text\n"
        ".globl spin\n"
        ".type spin, @function\n"
        "spin: .cfi_startproc\n"
        "    sub $4, %rsp\n"
        "    .cfi_adjust_cfa_offset 4\n"
        "1:  imul %edi, %eax\n"
        "    dec %edi\n"
        "    jnz 1b\n"
        "    add $4, %rsp\n"
        "    .cfi_adjust_cfa_offset -4\n"
        "    ret\n"
        "    .cfi_endproc\n"
        ".size spin, . - spin\n");

__attribute__((noipa)) static unsigned outer(void)
{
    return spin(10000000) | 1;
}

int main(void)
{
    unsigned result = 0;
    while (clock() < CLOCKS_PER_SEC * 2 / 5)
        result = outer();
    return !result;
}
