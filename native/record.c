/* Makes Records (bpfload/btf/records.py), and reads their integers, without running Python code. */
#include "native.h"
#include <stdint.h>
#include <string.h>

typedef struct {
	PyObject_HEAD
	PyObject *data;
} Record;

typedef struct {
	PyObject_HEAD
	PyObject *owner;
	Py_ssize_t offset;
	int code;
} Field;

/* A class qualifies if its instances are one slot, and that slot is _data. */
static int check_layout(PyObject *class)
{
	PyObject *size = PyType_Check(class) ? PyObject_GetAttrString(class, "__basicsize__") : NULL;
	int fits = size && PyLong_AsSize_t(size) == sizeof(Record) &&
		   PyObject_HasAttrString(class, "_data");

	Py_XDECREF(size);
	if (!fits)
		PyErr_SetString(PyExc_TypeError, "not a Record class");
	return fits;
}

/* Field(Record, offset, code): a descriptor for the integer that struct would call `code`. */
static PyObject *field_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	PyObject *owner;
	Py_ssize_t offset;
	int code;

	if (!PyArg_ParseTuple(args, "OnC", &owner, &offset, &code) || !check_layout(owner))
		return NULL;
	if (offset < 0)
		return PyErr_Format(PyExc_ValueError, "negative offset");
	Field *field = (Field *)PyType_GenericAlloc(type, 0);

	if (field) {
		field->owner = Py_NewRef(owner);
		field->offset = offset;
		field->code = code;
	}
	return (PyObject *)field;
}

static void field_free(Field *field)
{
	PyTypeObject *type = Py_TYPE((PyObject *)field);

	Py_DECREF(field->owner);
	PyObject_Free(field);
	Py_DECREF(type);
}

#define READ(code, type, convert)                                     \
	case code:                                                    \
		if (size - field->offset >= (Py_ssize_t)sizeof(type)) { \
			type number;                                  \
			memcpy(&number, data + field->offset, sizeof(type)); \
			return convert(number);                       \
		}                                                     \
		break

static PyObject *field_get(Field *field, PyObject *record, PyObject *class)
{
	char *data;
	Py_ssize_t size;

	if (!record)
		return Py_NewRef((PyObject *)field);
	if (!PyObject_TypeCheck(record, (PyTypeObject *)field->owner) || !((Record *)record)->data)
		return PyErr_Format(PyExc_TypeError, "not a Record");
	if (PyBytes_AsStringAndSize(((Record *)record)->data, &data, &size) < 0)
		return NULL;
	switch (field->code) {
		READ('b', int8_t, PyLong_FromLong);
		READ('B', uint8_t, PyLong_FromLong);
		READ('h', int16_t, PyLong_FromLong);
		READ('H', uint16_t, PyLong_FromLong);
		READ('i', int32_t, PyLong_FromLong);
		READ('I', uint32_t, PyLong_FromLongLong);
		READ('q', int64_t, PyLong_FromLongLong);
		READ('Q', uint64_t, PyLong_FromUnsignedLongLong);
	}
	return PyErr_Format(PyExc_ValueError, "the record has no such field");
}

/* records(class, items) -> [class(item) for item in items] */
static PyObject *records(PyObject *self, PyObject *args)
{
	PyObject *class, *items;

	if (!PyArg_ParseTuple(args, "OO!", &class, &PyList_Type, &items) || !check_layout(class))
		return NULL;
	Py_ssize_t count = PyList_Size(items);
	PyObject *result = PyList_New(count);
	/* Records hold only bytes, so the collector has nothing to find in them. */
	int collecting = PyGC_Disable();

	for (Py_ssize_t i = 0; result && i < count; i++) {
		Record *record = (Record *)PyType_GenericAlloc((PyTypeObject *)class, 0);

		if (!record) {
			Py_CLEAR(result);
			break;
		}
		if (PyType_IS_GC((PyTypeObject *)class))
			PyObject_GC_UnTrack(record);
		record->data = Py_NewRef(PyList_GetItem(items, i));
		PyList_SetItem(result, i, (PyObject *)record);
	}
	if (collecting)
		PyGC_Enable();
	return result;
}

static PyType_Slot field_slots[] = {
	{Py_tp_new, field_new},
	{Py_tp_dealloc, field_free},
	{Py_tp_descr_get, field_get},
	{0},
};
static PyType_Spec field_spec = {"bpfload._native.Field", sizeof(Field), 0, Py_TPFLAGS_DEFAULT,
				 field_slots};

static PyMethodDef functions[] = {
	{"records", records, METH_VARARGS, "Wrap each bytes object in a Record."},
	{0},
};

static int add_records(PyObject *module)
{
	PyObject *type = PyType_FromSpec(&field_spec);
	int status = type ? PyModule_AddObjectRef(module, "Field", type) : -1;

	Py_XDECREF(type);
	return status < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
NATIVE_PART(add_records);
