unsigned stone__spin(unsigned n)
{
    unsigned x = n;
    while (n > 0)
        x = x * x + n--;
    return x;
}
