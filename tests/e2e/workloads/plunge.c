/* Spins beneath one frame that is larger than any stack copy. */
#define KEEP __attribute__((noipa))

KEEP unsigned spin(unsigned n)
{
    unsigned x = n;
    while (n--)
        x = x * x + n;
    return x;
}

KEEP unsigned plunge(void)
{
    volatile char pad[128 << 10];
    for (unsigned i = 0; i < sizeof pad; i += 1024)
        pad[i] = 1;
    return spin(300000000) + pad[0];
}

int main(void)
{
    plunge();
    return 0;
}
