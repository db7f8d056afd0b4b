int relay(int (*callback)(void))
{
    return callback() + 1;
}
