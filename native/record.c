/* Makes Records (bpfload/lang/values.py), and reads their integers, without running Python code. */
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

typedef struct {
	PyObject_HEAD
	PyObject *class, *items, *recent[2];
	Py_ssize_t next;
} Records;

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

/* Records(class, items): as map(class, items), for a list of bytes. */
static PyObject *records_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	PyObject *class, *items;

	if (!PyArg_ParseTuple(args, "OO!", &class, &PyList_Type, &items) || !check_layout(class))
		return NULL;
	Records *records = (Records *)PyType_GenericAlloc(type, 0);

	if (records) {
		records->class = Py_NewRef(class);
		records->items = Py_NewRef(items);
	}
	return (PyObject *)records;
}

/*
 * As zip does with its tuples, use a Record again once nobody else refers to it. That takes two,
 * since a loop's variable still holds the previous one.
 */
static PyObject *records_next(Records *records)
{
	if (records->next >= PyList_Size(records->items))
		return NULL;
	PyObject **recent = &records->recent[records->next & 1];

	if (!*recent || Py_REFCNT(*recent) > 1) {
		PyObject *fresh = PyType_GenericAlloc((PyTypeObject *)records->class, 0);

		if (!fresh)
			return NULL;
		/* It holds only bytes, so the collector has nothing to find in it. */
		if (PyType_IS_GC((PyTypeObject *)records->class))
			PyObject_GC_UnTrack(fresh);
		Py_XDECREF(*recent);
		*recent = fresh;
	}
	Record *record = (Record *)*recent;

	Py_XDECREF(record->data);
	record->data = Py_XNewRef(PyList_GetItem(records->items, records->next++));
	return record->data ? Py_NewRef(*recent) : NULL;
}

static void records_free(Records *records)
{
	PyTypeObject *type = Py_TYPE((PyObject *)records);

	Py_XDECREF(records->recent[0]);
	Py_XDECREF(records->recent[1]);
	Py_DECREF(records->items);
	Py_DECREF(records->class);
	PyObject_Free(records);
	Py_DECREF(type);
}

static PyType_Slot field_slots[] = {
	{Py_tp_new, field_new},
	{Py_tp_dealloc, field_free},
	{Py_tp_descr_get, field_get},
	{0},
};
static PyType_Slot records_slots[] = {
	{Py_tp_new, records_new},
	{Py_tp_dealloc, records_free},
	{Py_tp_iter, PyObject_SelfIter},
	{Py_tp_iternext, records_next},
	{0},
};
static PyType_Spec specs[] = {
	{"bpfload._native.Field", sizeof(Field), 0, Py_TPFLAGS_DEFAULT, field_slots},
	{"bpfload._native.Records", sizeof(Records), 0, Py_TPFLAGS_DEFAULT, records_slots},
};

static int add_records(PyObject *module)
{
	for (size_t i = 0; i < sizeof(specs) / sizeof(*specs); i++) {
		PyObject *type = PyType_FromSpec(&specs[i]);
		int status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;

		Py_XDECREF(type);
		if (status < 0)
			return -1;
	}
	return 0;
}
NATIVE_PART(add_records);
