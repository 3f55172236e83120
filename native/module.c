#include "native.h"

static native_part parts[32];
static size_t part_count;

void register_part(native_part add)
{
	if (part_count == sizeof(parts) / sizeof(parts[0]))
		abort();
	parts[part_count++] = add;
}

static struct PyModuleDef definition = {
	PyModuleDef_HEAD_INIT,
	.m_name = "bpfload._native",
	.m_doc = "bpfload's hot loops.",
	.m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void)
{
	PyObject *module = PyModule_Create(&definition);

	if (!module)
		return NULL;
	for (size_t i = 0; i < part_count; i++) {
		if (parts[i](module) < 0) {
			Py_DECREF(module);
			return NULL;
		}
	}
	return module;
}
