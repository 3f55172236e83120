/* The extension holds hot loops only. Python decides what they do. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Each part adds its functions and types to the module, and returns 0 or -1. */
typedef int (*native_part)(PyObject *module);

/* Parts register through a linker section, so that a part is one self-contained file. */
#define NATIVE_PART(add) \
	static const native_part part_##add __attribute__((used, section("native_parts"))) = add
