#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))

void tiny(void);

KEEP void finish(int number) { _exit(number != SIGVTALRM); }

/* The stub ends in "jmp *slot(%rip)". Once the slot points back at it, the CPU stays there. */
KEEP void loop_the_stub(void)
{
    char *stub, *jump;
    int offset;
    __asm__("lea tiny@PLT(%%rip), %0" : "=r"(stub));
    for (jump = stub; jump[0] != '\xff' || jump[1] != '\x25'; jump++)
        if (jump == stub + 10)
            _exit(1);
    __builtin_memcpy(&offset, jump + 2, sizeof offset);
    *(char **)(jump + 6 + offset) = stub;
}

KEEP int caller(void) { tiny(); return 1; }
KEEP int outer(void) { return caller() + 1; }

int main(void)
{
    struct itimerval timer = {.it_value.tv_usec = 400000};
    loop_the_stub();
    signal(SIGVTALRM, finish);
    setitimer(ITIMER_VIRTUAL, &timer, NULL);
    outer();
    return 0;
}
