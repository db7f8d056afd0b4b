/* Embeds Python. `outer` in the main interpreter calls C, which runs `inner` in a subinterpreter,
 * where it computes under the thread name `burn`. */
#include <Python.h>
#include <sys/prctl.h>

static PyObject *burn(PyObject *self, PyObject *argument)
{
    /* Referring to these makes the linker move them into the program. */
    if (Py_TYPE(argument) == &PyCode_Type || Py_TYPE(argument) == &PyUnicode_Type ||
        Py_TYPE(argument) == &PyBytes_Type)
        abort();
    prctl(PR_SET_NAME, "burn");
    for (volatile long i = 0; i < 100000000; i++)
        ;
    prctl(PR_SET_NAME, "rest");
    Py_RETURN_NONE;
}

static void run_with(PyMethodDef *method, const char *source)
{
    PyModule_AddObject(PyImport_AddModule("__main__"), method->ml_name,
                       PyCFunction_New(method, NULL));
    if (PyRun_SimpleString(source) != 0)
        exit(1);
}

static PyObject *enter(PyObject *self, PyObject *argument)
{
    static PyMethodDef method = {"burn", burn, METH_O};
    PyThreadState *outer = PyThreadState_Get(), *inner = Py_NewInterpreter();
    run_with(&method, "def inner():\n    burn(0)\ninner()");
    Py_EndInterpreter(inner);
    PyThreadState_Swap(outer);
    Py_RETURN_NONE;
}

int main(void)
{
    static PyMethodDef method = {"enter", enter, METH_O};
    Py_NoSiteFlag = 1;
    Py_Initialize();
    run_with(&method, "def outer():\n    enter(0)\nouter()");
    return 0;
}
