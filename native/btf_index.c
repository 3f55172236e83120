/* Finds where each BTF type starts. The kernel has about 150,000 of them. */
#include "native.h"
#include <stdint.h>
#include <string.h>

#define TYPE_HEADER 12
#define KINDS 128
#define VLEN_MASK 0xffffff

/*
 * btf_index(types, layout) -> (offsets, names, end)
 *
 * layout holds two bytes for each kind: the size of its fixed tail (255 for an unknown kind) and
 * of each of its vlen items. offsets and names are arrays of u32, and end is where the walk stopped.
 */
static PyObject *btf_index(PyObject *self, PyObject *args)
{
	const uint8_t *types, *layout;
	Py_ssize_t size, layout_size, at = 0, count = 0;

	if (!PyArg_ParseTuple(args, "y#y#", &types, &size, &layout, &layout_size))
		return NULL;
	if (layout_size != 2 * KINDS || size > UINT32_MAX)
		return PyErr_Format(PyExc_ValueError, "bad layout table or size");

	Py_ssize_t most = size / TYPE_HEADER + 1;
	uint32_t *offsets = PyMem_Malloc(2 * most * sizeof(uint32_t));

	if (!offsets)
		return PyErr_NoMemory();
	uint32_t *names = offsets + most;

	while (size - at >= TYPE_HEADER) {
		uint32_t head[2];

		memcpy(head, types + at, sizeof(head));
		const uint8_t *shape = layout + 2 * (head[1] >> 24 & (KINDS - 1));
		Py_ssize_t length = TYPE_HEADER + shape[0] + (Py_ssize_t)shape[1] * (head[1] & VLEN_MASK);

		if (shape[0] == 255 || length > size - at)
			break;
		offsets[count] = at;
		names[count++] = head[0];
		at += length;
	}
	PyObject *result = Py_BuildValue("y#y#n", offsets, count * 4, names, count * 4, at);

	PyMem_Free(offsets);
	return result;
}

NATIVE_FUNCTIONS({"btf_index", btf_index, METH_VARARGS, "Find where each BTF type starts."});
