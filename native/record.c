/* Makes Records (bpfload/lang/values.py), and reads their numbers and text, without Python code. */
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
	Py_ssize_t offset, size;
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

/*
 * Field(Packed, offset, size, code) reads the integer that struct would call `code`, or with 's' the
 * text before a NUL. It is both a descriptor and a function of the bytes.
 */
static PyObject *field_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	PyObject *owner;
	Py_ssize_t offset, size;
	int code;

	if (!PyArg_ParseTuple(args, "OnnC", &owner, &offset, &size, &code) || !check_layout(owner))
		return NULL;
	if (offset < 0 || size < 0)
		return PyErr_Format(PyExc_ValueError, "negative offset or size");
	Field *field = (Field *)PyType_GenericAlloc(type, 0);

	if (field) {
		field->owner = Py_NewRef(owner);
		field->offset = offset;
		field->size = size;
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

static PyObject *field_read(Field *field, PyObject *bytes)
{
	char *data;
	Py_ssize_t size;

	if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0)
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
	case 's':
		if (size - field->offset >= field->size) {
			data += field->offset;
			return PyUnicode_DecodeFSDefaultAndSize(data, strnlen(data, field->size));
		}
	}
	return PyErr_Format(PyExc_ValueError, "the record has no such field");
}

static PyObject *field_get(Field *field, PyObject *record, PyObject *class)
{
	if (!record)
		return Py_NewRef((PyObject *)field);
	if (!PyObject_TypeCheck(record, (PyTypeObject *)field->owner) || !((Record *)record)->data)
		return PyErr_Format(PyExc_TypeError, "not a Record");
	return field_read(field, ((Record *)record)->data);
}

static PyObject *field_call(Field *field, PyObject *args, PyObject *keywords)
{
	PyObject *bytes = PyTuple_GetItem(args, 0);

	return bytes ? field_read(field, bytes) : NULL;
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
	{Py_tp_call, field_call},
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
