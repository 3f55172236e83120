/* Follows a form's steps over records, which hold a traced program's bytes: trust none of them. */
#include "form.h"

#define COUNT_SIZE 2 /* of the number in front of a counted string */
#define IS_CUT 0x8000 /* a bit in that number */
#define USUAL_ROW 256 /* bytes, at most */

/* As in bpfload/lang/forms.py, which says what each does. */
enum {
	LITERAL, NUMBER, FLOAT, DURATION, SECONDS, C_STRING, CAPTURED_STRING, COUNTED_STRING, ASK,
	IF_MISSING, IF_SAME, CUT_NAMES, END_CELL, TRIM, KINDS,
};
enum { IS_SIGNED = 1, IN_HEX = 2, HIGH_IN_HEX = 4 }; /* the detail of a NUMBER */

typedef struct {
	u32 kind, skip;
	size_t offset, size;
	u64 detail;
	Bytes text, name;
	PyObject *show;
} Step;

typedef struct {
	PyObject_HEAD
	PyObject *source; /* the tuple that owns the steps' texts and functions */
	Step *steps;
	size_t count;
} Form;

typedef struct {
	Out out, cut_names, key;
	PyObject *answers; /* of `show`, by step and bytes */
	PyObject *record, *make;
	Bytes data;
	size_t cell; /* where the current one starts */
} Rows;

typedef enum { RAISED, WRITTEN, DECLINED } Outcome;

static PyObject *form_type;

static bool put_object(Out *out, PyObject *text)
{
	Py_ssize_t size;
	const char *data = PyUnicode_AsUTF8AndSize(text, &size);

	if (data)
		put(out, data, size);
	return data;
}

/* Give a function the current record, as an object. */
static PyObject *call_with_record(const Rows *rows, PyObject *function)
{
	bool is_bare = PyBytes_CheckExact(rows->record);
	PyObject *record = is_bare ? PyObject_CallFunctionObjArgs(rows->make, rows->record, NULL)
				   : Py_NewRef(rows->record);
	PyObject *result = record ? PyObject_CallFunctionObjArgs(function, record, NULL) : NULL;

	Py_XDECREF(record);
	return result;
}

static void note_cut(Rows *rows, const Step *step)
{
	if (rows->cut_names.size && step->name.size)
		PUT(&rows->cut_names, ", ");
	put(&rows->cut_names, step->name.data, step->name.size);
}

/* Python shows the value, once in a batch for the same bytes. */
static Outcome ask(Rows *rows, const Step *step, Bytes value)
{
	Bytes context = slice(rows->data, step->detail, step->kind == ASK && step->detail ? 4 : 0);
	PyObject *key, *answer;

	rows->key.size = 0;
	put(&rows->key, &step->show, sizeof(step->show));
	put(&rows->key, context.data, context.size);
	put(&rows->key, value.data, value.size);
	if (rows->key.failed)
		return PyErr_NoMemory(), RAISED;
	if (!(key = PyBytes_FromStringAndSize(rows->key.data, rows->key.size)))
		return RAISED;
	if (!(answer = PyDict_GetItem(rows->answers, key))) {
		PyObject *fresh = call_with_record(rows, step->show);
		/* It keeps the function alive, so that no other comes to have its address. */
		PyObject *kept = fresh ? PyTuple_Pack(2, fresh, step->show) : NULL;

		answer = kept && !PyDict_SetItem(rows->answers, key, kept) ? kept : NULL;
		Py_XDECREF(fresh);
		Py_XDECREF(kept);
	}
	Py_DECREF(key);
	PyObject *pair = answer ? PyTuple_GetItem(answer, 0) : NULL;
	PyObject *is_cut = pair ? PyTuple_GetItem(pair, 1) : NULL;

	if (!is_cut || !put_object(&rows->out, PyTuple_GetItem(pair, 0)))
		return RAISED;
	if (is_cut == Py_True)
		note_cut(rows, step);
	return WRITTEN;
}

static s64 sign_extended(u64 number, size_t size)
{
	int spare = size && size < 8 ? 64 - 8 * size : 0;

	return (s64)(number << spare) >> spare;
}

static void write_integer(Out *out, Bytes value, u64 detail)
{
	u64 number = number_at(value, 0, value.size);

	if (detail & IS_SIGNED && sign_extended(number, value.size) < 0) {
		PUT(out, "-");
		number = -(u64)sign_extended(number, value.size);
		detail &= ~HIGH_IN_HEX;
	}
	if (!(detail & IN_HEX || (detail & HIGH_IN_HEX && number >> 63)))
		put_unsigned(out, number);
	else if (number)
		put_hex(out, number);
	else
		PUT(out, "0x0");
}

static Outcome write_float(Rows *rows, const Step *step, Bytes value)
{
	float single = 0;
	double number = 0;

	if (value.size == sizeof(number))
		memcpy(&number, value.data, sizeof(number));
	else if (value.size == sizeof(single))
		memcpy(&single, value.data, sizeof(single)), number = single;
	return __builtin_isfinite(number) ? put_float(&rows->out, number) : ask(rows, step, value);
}

static Outcome write_text(Rows *rows, const Step *step, Bytes room)
{
	Bytes text = until_nul(room);
	bool is_cut = false;

	if (step->kind == COUNTED_STRING) {
		u64 count = number_at(room, 0, COUNT_SIZE);

		text = slice(room, COUNT_SIZE, count % IS_CUT);
		is_cut = count & IS_CUT;
	} else if (step->kind == CAPTURED_STRING && text.size + 1 >= room.size) {
		text = slice(room, 0, room.size < 2 ? 0 : room.size - 2);
		is_cut = true;
	}
	if (step->detail != BARE)
		PUT(&rows->out, "\"");
	if (!put_string(&rows->out, text, step->detail))
		return RAISED;
	if (step->detail != BARE)
		PUT(&rows->out, "\"");
	if (is_cut && step->detail != IN_JSON)
		PUT(&rows->out, "...");
	if (is_cut)
		note_cut(rows, step);
	return WRITTEN;
}

/* Only Python knows the width of what is not ASCII, and widens a column. */
static Outcome end_cell(Rows *rows, size_t width, Bytes gap)
{
	Out *out = &rows->out;

	for (size_t at = rows->cell; at < out->size; at++)
		if (out->data[at] & 0x80)
			return DECLINED;
	if (out->size - rows->cell > width)
		return DECLINED;
	put_spaces(out, width - (out->size - rows->cell));
	put(out, gap.data, gap.size);
	rows->cell = out->size;
	return WRITTEN;
}

static Outcome write_row(Rows *rows, const Form *form)
{
	Out *out = &rows->out;
	size_t start = rows->cell = out->size;
	Outcome outcome = WRITTEN;

	rows->cut_names.size = 0;
	for (size_t at = 0; at < form->count && outcome == WRITTEN; at++) {
		const Step *step = &form->steps[at];

		if (step->kind == LITERAL) {
			put(out, step->text.data, step->text.size);
			continue;
		}
		Bytes value = slice(rows->data, step->offset, step->size);
		s64 ns;

		if (value.size < step->size && step->kind != ASK)
			return DECLINED;
		switch (step->kind) {
		case NUMBER:
			write_integer(out, value, step->detail);
			break;
		case FLOAT:
			outcome = write_float(rows, step, value);
			break;
		case DURATION:
			ns = sign_extended(number_at(value, 0, value.size), value.size);
			outcome = ns >= 0 && ns < EXACT_NS ? put_duration(out, ns) : ask(rows, step, value);
			break;
		case SECONDS:
			if (__builtin_sub_overflow(number_at(value, 0, 8), step->detail, &ns))
				return DECLINED;
			outcome = put_seconds(out, ns);
			break;
		case C_STRING:
		case CAPTURED_STRING:
		case COUNTED_STRING:
			outcome = write_text(rows, step, value);
			break;
		case ASK:
			outcome = ask(rows, step, value);
			break;
		case IF_MISSING:
			if (number_at(value, 0, value.size) & step->detail) {
				put(out, step->text.data, step->text.size);
				at += step->skip;
			}
			break;
		case IF_SAME:
			if (number_at(value, 0, value.size) == number_at(rows->data, step->detail, value.size))
				at += step->skip;
			break;
		case CUT_NAMES:
			if (!rows->cut_names.size) {
				at += step->skip;
				break;
			}
			put(out, step->text.data, step->text.size);
			put(out, rows->cut_names.data, rows->cut_names.size);
			break;
		case END_CELL:
			outcome = end_cell(rows, step->detail, step->text);
			break;
		case TRIM:
			while (out->size > start && out->data[out->size - 1] == ' ')
				out->size--;
			rows->cell = out->size;
		}
	}
	return outcome;
}

static Outcome write_record(Rows *rows, PyObject *forms, Py_ssize_t number_offset)
{
	u64 number = number_offset < 0 ? 0 : number_at(rows->data, number_offset, 4);
	PyObject *key = PyLong_FromUnsignedLongLong(number);

	if (!key)
		return RAISED;
	PyObject *form = Py_XNewRef(PyDict_GetItem(forms, key));
	size_t start = rows->out.size;
	bool is_form = form && Py_TYPE(form) == (PyTypeObject *)form_type;
	Outcome outcome = is_form ? write_row(rows, (Form *)form) : DECLINED;

	Py_DECREF(key);
	Py_XDECREF(form);
	if (outcome == DECLINED)
		rows->out.size = start;
	return outcome;
}

/*
 * write_rows(records, forms, number_offset, otherwise[, make]) -> text. Each record is Packed, or
 * bytes that `make` turns into that. The u32 at the offset is its form's key, which without an
 * offset is 0. `otherwise(record)` gives the row of one that has no form, or that its form
 * declines. It may change `forms`.
 */
static PyObject *write_rows(PyObject *module, PyObject *args)
{
	PyObject *records, *forms, *otherwise, *make = Py_None, *result = NULL;
	Py_ssize_t number_offset;

	if (!PyArg_ParseTuple(args, "O!O!nO|O", &PyList_Type, &records, &PyDict_Type, &forms,
			      &number_offset, &otherwise, &make))
		return NULL;
	Rows rows = {.answers = PyDict_New(), .make = make};
	PyObject *attribute = rows.answers ? PyUnicode_InternFromString("_data") : NULL;
	Outcome outcome = attribute ? WRITTEN : RAISED;

	out_grow(&rows.out, USUAL_ROW * PyList_Size(records));
	for (Py_ssize_t at = 0; outcome != RAISED && at < PyList_Size(records); at++) {
		rows.record = Py_NewRef(PyList_GetItem(records, at));
		PyObject *data = PyBytes_CheckExact(rows.record) ? Py_NewRef(rows.record)
								 : PyObject_GetAttr(rows.record, attribute);

		outcome = data ? DECLINED : RAISED;
		if (data && PyBytes_CheckExact(data)) {
			rows.data = bytes_of(data);
			outcome = write_record(&rows, forms, number_offset);
		}
		if (outcome == DECLINED) {
			PyObject *row = call_with_record(&rows, otherwise);

			outcome = row && put_object(&rows.out, row);
			Py_XDECREF(row);
		}
		Py_XDECREF(data);
		Py_DECREF(rows.record);
	}
	if (outcome != RAISED && (rows.out.failed || rows.cut_names.failed))
		PyErr_NoMemory();
	else if (outcome != RAISED)
		result = PyUnicode_DecodeUTF8(rows.out.size ? rows.out.data : "", rows.out.size, NULL);
	PyMem_Free(rows.out.data);
	PyMem_Free(rows.cut_names.data);
	PyMem_Free(rows.key.data);
	Py_XDECREF(rows.answers);
	Py_XDECREF(attribute);
	return result;
}

static bool read_step(Step *step, PyObject *tuple)
{
	Py_ssize_t offset, size, text_size, name_size;

	if (!PyTuple_Check(tuple))
		return PyErr_Format(PyExc_TypeError, "a step is a tuple");
	if (!PyArg_ParseTuple(tuple, "InnKs#s#IO", &step->kind, &offset, &size, &step->detail,
			      &step->text.data, &text_size, &step->name.data, &name_size, &step->skip,
			      &step->show))
		return false;
	if (step->kind >= KINDS || offset < 0 || size < 0)
		return PyErr_Format(PyExc_ValueError, "there is no such step");
	step->offset = offset;
	step->size = size;
	step->text.size = text_size;
	step->name.size = name_size;
	return true;
}

/* Form(steps), where steps is a tuple of FormStep */
static PyObject *form_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	PyObject *source;

	if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &source))
		return NULL;
	Form *form = (Form *)PyType_GenericAlloc(type, 0);

	if (!form)
		return NULL;
	form->source = Py_NewRef(source);
	form->count = PyTuple_Size(source);
	bool is_sound = (form->steps = PyMem_Calloc(form->count + 1, sizeof(Step))) || PyErr_NoMemory();

	for (size_t at = 0; at < form->count && is_sound; at++)
		is_sound = read_step(&form->steps[at], PyTuple_GetItem(source, at));
	if (!is_sound)
		Py_CLEAR(form);
	return (PyObject *)form;
}

static void form_free(Form *form)
{
	PyTypeObject *type = Py_TYPE((PyObject *)form);

	Py_DECREF(form->source);
	PyMem_Free(form->steps);
	PyObject_Free(form);
	Py_DECREF(type);
}

static PyType_Slot form_slots[] = {{Py_tp_new, form_new}, {Py_tp_dealloc, form_free}, {0}};
static PyType_Spec form_spec = {"bpfload._native.Form", sizeof(Form), 0, Py_TPFLAGS_DEFAULT,
				form_slots};

static int add_form(PyObject *module)
{
	form_type = PyType_FromSpec(&form_spec);
	return form_type ? PyModule_AddType(module, (PyTypeObject *)form_type) : -1;
}
NATIVE_PART(add_form);
NATIVE_FUNCTIONS({"write_rows", write_rows, METH_VARARGS, "Write a row for each record."});
