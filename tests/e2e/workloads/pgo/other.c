static __attribute__((noinline)) unsigned helper(unsigned value)
{
    for (unsigned i = value % 8; i < 12; i++)
        value = value % 100003 * 31 + i;
    return value;
}

unsigned other(unsigned value)
{
    return helper(value) + 1;
}
