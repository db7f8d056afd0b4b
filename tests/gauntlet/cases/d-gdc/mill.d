module shop.mill;

__gshared uint rounds = 300_000_000;

struct Stone
{
    uint seed;

    pragma(inline, false) uint grind(uint n) const
    {
        pragma(inline, true) uint mix(uint x)
        {
            while (n > 0)
                x = x * x + n--;
            return x;
        }

        return mix(seed) ^ 1;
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
