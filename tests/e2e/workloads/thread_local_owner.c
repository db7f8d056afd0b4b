/* Has a thread-local variable, for thread_local_reader.c to find. */
__thread long before = 1, variable;

long get_variable(void)
{
    return variable;
}

void set_variable(long value)
{
    variable = value;
}
