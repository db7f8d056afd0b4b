/* The library of callbacks.py. It declares what it needs, so as to load into any CPython. */
#include <stddef.h>

/* NOLINTBEGIN(readability-identifier-naming) */
void *PyObject_CallFunctionObjArgs(void *callable, ...);
void Py_DecRef(void *object);
/* NOLINTEND(readability-identifier-naming) */

#define CALLER(name, times)                                                    \
    void name(void *callable, void *argument);                                 \
    void name(void *callable, void *argument)                                  \
    {                                                                          \
        for (volatile int i = 0; i < (times); i++)                             \
            Py_DecRef(PyObject_CallFunctionObjArgs(callable, argument, NULL)); \
    }

CALLER(call_red, 1)
CALLER(call_blue, 1)
CALLER(call_often, 20000)
