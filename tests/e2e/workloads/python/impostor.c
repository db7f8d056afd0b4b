/* Exports the symbols by which the agent knows a version of Python, and computes. Macros choose
 * them: FIRST_EXPORT with VERSION_TEXT, VERSION_NUMBER, or DESCRIBED_VERSION. */
#include <stdio.h>

void PyEval_EvalFrameEx(void)
{
    for (volatile long i = 0; i < 50000000; i++)
        ;
}

#ifdef DESCRIBED_VERSION
struct {
    char cookie[8];
    unsigned long version, offsets[200];
} _PyRuntime = {"xdebugpy", DESCRIBED_VERSION};
#else
unsigned long _PyRuntime[200];
#endif
unsigned long PyCode_Type[50] = {1};

#ifdef VERSION_NUMBER
const unsigned long Py_Version = VERSION_NUMBER;
#endif

#ifdef FIRST_EXPORT
void FIRST_EXPORT(void)
{
    puts(VERSION_TEXT);
}
#endif

int main(void)
{
    PyEval_EvalFrameEx();
    return 0;
}
