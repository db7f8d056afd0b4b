module shop.mill;

__gshared uint rounds = 300_000_000;

struct Stone
{
    uint seed;

    pragma(inline, false) uint grind(uint n) const
    {
        uint x = seed;
        while (n > 0)
            x = x * x + n--;
        return x;
    }
}

pragma(inline, false) T turn(T)(T n)
{
    return Stone(n).grind(n) ^ 2;
}

int main()
{
    rounds = turn(rounds);
    return 0;
}
