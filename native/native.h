/* The extension holds hot loops only. Python decides what they do. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Each part adds its functions and types to the module, and returns 0 or -1. */
typedef int (*native_part)(PyObject *module);

void register_part(native_part add);

/* Parts register as the library is loaded, so that a part is one self-contained file. */
#define NATIVE_PART(add) \
	__attribute__((constructor)) static void register_##add(void) { register_part(add); }

/* A part that has only functions. Each argument is a PyMethodDef. */
#define NATIVE_FUNCTIONS(...) \
	static PyMethodDef functions[] = {__VA_ARGS__, {0}}; \
	static int add_functions(PyObject *module) { return PyModule_AddFunctions(module, functions); } \
	NATIVE_PART(add_functions)
