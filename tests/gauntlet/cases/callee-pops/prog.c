void spin(unsigned n);

__asm__(".text\n"
        ".type pop_two, @function\n"
        "pop_two: ret $16\n"
        ".size pop_two, . - pop_two\n"
        ".type spin, @function\n"
        "spin: push %rbp\n"
        "mov %rsp, %rbp\n"
        "push %rdi\n"
        "push %rdi\n"
        "call pop_two\n"
        "1: imul %eax, %eax\n"
        "dec %edi\n"
        "jnz 1b\n"
        "leave\n"
        "ret\n"
        ".size spin, . - spin\n");

__attribute__((noipa)) int outer(void)
{
    spin(400000000);
    return 0;
}

int main(void) { return outer() != 0; }
