/* Python has no atomic addition, and programs add to a shared number at any time. */
#include "native.h"

#include <stdint.h>

static PyObject *add_atomically(PyObject *Py_UNUSED(module), PyObject *args)
{
	unsigned long long address, amount;

	if (!PyArg_ParseTuple(args, "KK", &address, &amount))
		return NULL;
	__atomic_fetch_add((uint64_t *)(uintptr_t)address, amount, __ATOMIC_SEQ_CST);
	Py_RETURN_NONE;
}

NATIVE_FUNCTIONS({"add_atomically", add_atomically, METH_VARARGS, "Add to the word at an address."});
