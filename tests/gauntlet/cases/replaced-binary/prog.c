#include <stdio.h>
#include <sys/prctl.h>

#define KEEP __attribute__((noipa))

KEEP unsigned spin(unsigned n)
{
    unsigned x = n;
    while (n--)
        x = x * x + n;
    return x;
}

KEEP unsigned outer(unsigned n) { return spin(n) + 1; }

int main(void)
{
    if (rename("next", "prog"))
        remove("prog");
    prctl(PR_SET_NAME, NAME);
    outer(150000000);
    prctl(PR_SET_NAME, "done");
    return 0;
}
