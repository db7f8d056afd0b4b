#include <signal.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))

static char alternate[1 << 16];

KEEP unsigned spin(unsigned n)
{
    unsigned x = n;
    while (n--)
        x = x * x + n;
    return x;
}

KEEP void on_fault(int number)
{
    spin(300000000);
    _exit(number != SIGSEGV);
}

KEEP int load(int *pointer) { return *pointer; }
KEEP int outer(int *pointer) { return load(pointer) + 1; }

int main(void)
{
    sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault, .sa_flags = SA_ONSTACK}, NULL);
    outer(NULL);
    return 0;
}
