#include "native.h"

extern const native_part __start_native_parts[], __stop_native_parts[];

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
	for (const native_part *add = __start_native_parts; add < __stop_native_parts; add++) {
		if ((*add)(module) < 0) {
			Py_DECREF(module);
			return NULL;
		}
	}
	return module;
}
